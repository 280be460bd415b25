"""Serves the pages that span many runs: the list, the failures, the approvals, the limits and the metrics."""

from flask import Blueprint, Response, render_template, request

from celery_ckpt.dashboard.context import celery
from celery_ckpt.dashboard.filters import AGES, asked_for, filter_of
from celery_ckpt.dashboard.paging import PAGE, Page, page_number, paged
from celery_ckpt.model.states import RUN_STATES
from celery_ckpt.ops import bulk, details, metrics
from celery_ckpt.ops.failures import failures, latest_failures
from celery_ckpt.ops.limits import list_limits
from celery_ckpt.ops.queries import counts, list_runs
from celery_ckpt.ops.waits import waiting_links

routes = Blueprint("lists", __name__)
_ATTENTION, _CAUSES, _LIMITS = 10, 3, 200
# So that a page costs no more on the worst of nights.
MAX_FAILURES = 500


@routes.get("/")
def runs() -> str:
    """List the runs that match the query, after what needs attention."""
    asked, after = asked_for(), request.args.get("after")
    found = list_runs(celery(), filter_of(asked), limit=PAGE + 1, after=after)
    is_home = not (asked or after)
    causes, is_cut = latest_failures(celery(), MAX_FAILURES) if is_home else ([], False)
    return render_template(
        "runs.html",
        attention=details.needing_attention(celery(), _ATTENTION) if is_home else None,
        causes=causes[:_CAUSES],
        more_causes=len(causes[_CAUSES:]),
        is_cut=is_cut,
        going=[one for one in bulk.list_actions(celery()) if one.state == "going"],
        runs=found[:PAGE],
        more=found[PAGE - 1].cursor if len(found) > PAGE else None,
        asked=asked,
        counts=counts(celery()),
        states=RUN_STATES,
        ages=AGES,
    )


@routes.get("/failures")
def causes() -> str:
    """Group the failed links of the runs that match the query by their causes."""
    asked = asked_for()
    if asked or "all" in request.args:
        found, is_cut = failures(celery(), filter_of(asked)), False
    else:
        found, is_cut = latest_failures(celery(), MAX_FAILURES)
    return render_template(
        "failures.html",
        page=paged("page", lambda offset, size: found[offset : offset + size]),
        is_cut=is_cut,
        most=MAX_FAILURES,
        asked=asked,
    )


@routes.get("/inbox")
def inbox() -> str:
    """List the links that wait for a signal."""
    number = page_number("page")
    waiting, has_next = waiting_links(celery(), (number - 1) * PAGE, PAGE)
    return render_template("inbox.html", page=Page("page", waiting, number, has_next))


@routes.get("/limits")
def limits() -> str:
    """List the limits, groups and exclusive texts in use, or those with one label."""
    label = request.args.get("label")
    found = list_limits(celery(), _LIMITS, label)
    return render_template("limits.html", limits=found, label=label, is_cut=len(found) >= _LIMITS)


@routes.get("/metrics")
def figures() -> Response:
    """Serve the Prometheus metrics."""
    return Response(metrics.exposition(celery()), content_type="text/plain; version=0.0.4; charset=utf-8")

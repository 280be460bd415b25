"""Serves the pages that only read. An id goes in the query, where slashes and dots are only text."""

from collections import Counter
from typing import cast

from celery import Celery
from flask import Blueprint, Response, abort, current_app, render_template, request

from celery_ckpt.dashboard import charts
from celery_ckpt.model.states import RUN_STATES, RunState
from celery_ckpt.ops import details, metrics, restores, text
from celery_ckpt.ops.queries import Filter, counts, list_runs
from celery_ckpt.ops.text import next_steps

routes = Blueprint("pages", __name__)
PAGE = 50
_ATTENTION = 10
_AGES = {"hour": 3600, "day": 86_400, "week": 604_800}
_KINDS = {"lone": True, "not lone": False}


def celery() -> Celery:
    """Return the Celery app that this dashboard shows."""
    return current_app.config["CELERY"]


@routes.context_processor
def _restored() -> dict[str, object]:
    """Give these pages their banner for a restored store. An error's page has none, as the store may be down."""
    return {"restored_at": lambda: restores.restored_at(celery()), "restored_means": restores.EXPLANATION}


def _page_number(name: str) -> int:
    return max(1, request.args.get(name, 1, int))


@routes.get("/")
def runs() -> str:
    """List the runs that match the query, after those that need attention."""
    asked = {
        name: value
        for name in ("state", "prefix", "tag", "task", "link", "age", "stuck", "kind")
        if (value := request.args.get(name))
    }
    if asked.get("state", "SUCCESS") not in RUN_STATES or asked.get("age", "day") not in _AGES:
        abort(400, "There is no such state or age.")
    try:
        tags = text.parse_tags(asked["tag"]) if "tag" in asked else {}
    except ValueError as error:
        abort(400, str(error))
    wanted = Filter(
        tags=tuple(tags.items()),
        states=(cast(RunState, asked["state"]),) if "state" in asked else (),
        prefix=asked.get("prefix"),
        task=asked.get("task"),
        link=asked.get("link"),
        newer_than=_AGES.get(asked.get("age", "")),
        stuck="stuck" in asked,
        lone=_KINDS.get(asked.get("kind", "")),
    )
    after = request.args.get("after")
    found = list_runs(celery(), wanted, limit=PAGE + 1, after=after)
    return render_template(
        "runs.html",
        attention=None if asked or after else details.needing_attention(celery(), _ATTENTION),
        runs=found[:PAGE],
        more=found[PAGE - 1].cursor if len(found) > PAGE else None,
        asked=asked,
        counts=counts(celery()),
        states=RUN_STATES,
        ages=_AGES,
    )


@routes.get("/run")
def run() -> str:
    """Show one run: its graph, links, effects and history."""
    found = details.run_details(celery(), request.args.get("id", ""))
    status, state = found.status, request.args.get("state")
    links = text.by_urgency(status.links) if len(status.links) > PAGE else list(status.links)
    links = [link for link in links if state in (None, link.state) and request.args.get("find", "") in link.name]
    page, events = _page_number("page"), _page_number("events")
    shown = links[(page - 1) * PAGE : page * PAGE]
    return render_template(
        "run.html",
        run=status,
        details=found,
        tally=Counter(link.state for link in status.links),
        advice=next_steps(found, current_app.config["APP_NAME"]),
        graph=charts.graph(found),
        timeline=charts.timeline(found, shown),
        links=shown,
        page=(page, -(-len(links) // PAGE)),
        troubled=[link for link in status.links if link.error and link.state != "PARKED"][:5],
        effects=details.effects_of(celery(), status.id)[:PAGE],
        history=found.history[::-1][(events - 1) * PAGE : events * PAGE],
        events=(events, -(-len(found.history) // PAGE)),
    )


@routes.get("/link")
def link() -> str:
    """Show one link: its values, boundaries and history."""
    run_id, name = request.args.get("id", ""), request.args.get("link", "")
    more, found = details.link_details(celery(), run_id, name), details.run_details(celery(), run_id)
    shown = next((link for link in found.status.links if link.name == name), None) or abort(404)
    history = [entry for entry in reversed(found.history) if entry.link == name][: 4 * PAGE]
    return render_template("link.html", run=found.status, details=found, link=shown, more=more, history=history)


@routes.get("/inbox")
def inbox() -> str:
    """List the links that wait for a signal."""
    waiting, more = details.waiting_links(celery(), PAGE, request.args.get("after"))
    return render_template("inbox.html", waiting=waiting, more=more)


@routes.get("/metrics")
def figures() -> Response:
    """Serve the Prometheus metrics."""
    return Response(metrics.exposition(celery()), content_type="text/plain; version=0.0.4; charset=utf-8")

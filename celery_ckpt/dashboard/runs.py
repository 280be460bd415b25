"""Serves the pages of one run. An id goes in the query, where slashes and dots are only text."""

from functools import partial
from typing import cast

from flask import Blueprint, abort, current_app, render_template, request

from celery_ckpt.dashboard import charts
from celery_ckpt.dashboard.actions import TITLES
from celery_ckpt.dashboard.context import celery
from celery_ckpt.dashboard.paging import PAGE, Page, paged
from celery_ckpt.errors import InvalidAction
from celery_ckpt.model.states import LINK_LISTINGS, LinkListing
from celery_ckpt.ops import details
from celery_ckpt.ops.link_details import link_details, page_of_boundaries
from celery_ckpt.ops.text import next_steps
from celery_ckpt.ops.views import LinkStatus

routes = Blueprint("runs", __name__)
_EFFECTS, _ERRORS = 20, 3


@routes.get("/run")
def run() -> str:
    """Show one run: its graph, links, effects and history."""
    found = details.run_details(celery(), request.args.get("id", ""), sampled=True, decrypts=False)
    status, links = found.status, _links(found)
    return render_template(
        "run.html",
        run=status,
        details=found,
        done=TITLES.get(request.args.get("done", "")),
        advice=next_steps(found, current_app.config["APP_NAME"]),
        graph=charts.graph(found) if found.is_whole else None,
        timeline=charts.timeline(found, links.items),
        links=links,
        pages=-(-found.summary.links // PAGE),
        children=details.child_runs(celery(), links.items),
        troubled=[link for link in status.links if link.error and link.state != "PARKED"][:_ERRORS],
        effects=paged("effects", partial(page_of_boundaries, celery(), status.id, None, writes=True), _EFFECTS),
        history=paged("events", partial(details.page_of_history, celery(), status.id, None)),
    )


def _links(found: details.RunDetails) -> Page[LinkStatus]:
    """Return a small run's links in reading order, or else a page of those asked for, the most urgent first."""
    listing, containing = request.args.get("state") or None, request.args.get("find", "")
    if listing not in (None, *LINK_LISTINGS):
        abort(400, "There is no such state.")
    if found.is_whole and len(found.status.links) <= PAGE and not (listing or containing):
        return Page("page", list(found.status.links), 1, False)
    return paged(
        "page", partial(details.page_of_links, celery(), found.status.id, cast(LinkListing, listing), containing)
    )


@routes.get("/graph")
def graph() -> str:
    """Draw the graph of a run of any size, for which all its links are read."""
    found = details.run_details(celery(), request.args.get("id", ""))
    return render_template("graph.html", run=found.status, graph=charts.graph(found))


@routes.get("/link")
def link() -> str:
    """Show one link: its values, effects, other boundaries and history."""
    run_id, name = request.args.get("id", ""), request.args.get("link", "")
    try:
        found = link_details(celery(), run_id, name)
    except InvalidAction as error:
        abort(404, str(error))
    boundaries = partial(page_of_boundaries, celery(), run_id, name)
    return render_template(
        "link.html",
        run=found.run,
        link=found.link,
        details=found,
        children=details.child_runs(celery(), [found.link]),
        effects=paged("effects", partial(boundaries, writes=True)),
        boundaries=paged("boundaries", partial(boundaries, writes=False)),
        history=paged("events", partial(details.page_of_history, celery(), run_id, name)),
    )

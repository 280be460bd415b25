"""Serves bulk actions: proposing one, its preview, starting and stopping it, and its progress and report."""

import threading
from dataclasses import dataclass
from functools import partial
from typing import cast, get_args

from flask import Blueprint, abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from celery_ckpt.dashboard.context import celery, operator
from celery_ckpt.dashboard.filters import asked_for, filter_of
from celery_ckpt.dashboard.paging import paged
from celery_ckpt.model.bulk import BulkAction, Note, Verb
from celery_ckpt.ops import bulk
from celery_ckpt.ops.failures import failures
from celery_ckpt.ops.link_details import BoundaryStatus, page_of_boundaries
from celery_ckpt.ops.listed_runs import DEFAULT_LIMIT, DEFAULT_RATE, RunOutcome, act_on, matching_runs
from celery_ckpt.ops.queries import Filter
from celery_ckpt.ops.text import format_names

routes = Blueprint("bulk", __name__)
_PREVIEWED, _EFFECTS = 20, 5
# Seconds, after which nobody seems to be carrying an action out.
_STALLED_AFTER = 15


@dataclass(frozen=True)
class Plan:
    """What a bulk action would do to one run, and the first of the run's effects."""

    outcome: RunOutcome
    note: Note | None
    effects: list[BoundaryStatus]
    is_cancelled: bool
    has_children: bool


@routes.post("/bulk")
def propose() -> ResponseReturnValue:
    """Fix the runs of a bulk action, which are those ticked or those that match the query, and go to its preview."""
    name, _, scope = request.form.get("do", "").partition(" ")
    if name not in get_args(Verb) or scope not in ("selected", "matching"):
        abort(400, "A bulk action is a resume or a cancel, of the runs that are selected or that match.")
    verb, asked = cast(Verb, name), asked_for()
    wanted = filter_of(asked)
    if scope == "selected":
        runs, about = bulk.as_listed(celery(), _selected()), "selected by hand"
    elif asked:
        runs, has_more = matching_runs(celery(), verb, wanted, DEFAULT_LIMIT)
        about = _describe(asked, wanted)
        about += f"; more match, and these are the newest {DEFAULT_LIMIT:,}" if has_more else ""
    else:
        abort(400, "Set a filter first. No bulk action takes every run.")
    if not runs:
        abort(400, f"No run is selected, or none that matches is in a state to {verb}. Go back and pick some.")
    action = bulk.propose(celery(), verb, runs, about=about, who=operator(), tolerated=wanted.tolerated)
    return _page_of(action.id)


@routes.get("/bulk")
def show() -> str:
    """Show one bulk action, or list those that have been started."""
    if "id" not in request.args:
        found = bulk.list_actions(celery())
        return render_template("bulk_list.html", page=paged("page", lambda offset, size: found[offset : offset + size]))
    action, now = bulk.read_action(celery(), request.args["id"])
    if action.state == "proposed":
        plans = paged("page", partial(_plans, action), _PREVIEWED)
        return render_template("bulk_preview.html", action=action, plans=plans, rate=DEFAULT_RATE)
    return render_template(
        "bulk.html",
        action=action,
        is_stalled=action.state == "going" and now - action.due_at > _STALLED_AFTER,
        notes=paged("page", partial(bulk.notes_of, celery(), action)),
    )


@routes.post("/bulk/start")
def start() -> ResponseReturnValue:
    """Start a bulk action, and carry it out in a thread. Workers help, and finish it if this process ends."""
    bulk_id, form = request.args.get("id", ""), request.form
    rate, stops = form.get("rate", 0.0, float), form.get("stops", 0, int)
    if bulk.start(celery(), bulk_id, who=operator(), reason=form.get("reason"), rate=rate, stops=stops):
        threading.Thread(target=bulk.carry_out, args=(celery(), bulk_id), name="celery_ckpt-bulk", daemon=True).start()
    return _page_of(bulk_id)


@routes.post("/bulk/stop")
def stop() -> ResponseReturnValue:
    """Stop a bulk action before its next run."""
    bulk.stop(celery(), bulk_id := request.args.get("id", ""), who=operator())
    return _page_of(bulk_id)


def _describe(asked: dict[str, str], wanted: Filter) -> str:
    """Word a filter. An error is named without its text, which may be encrypted."""
    words = {key: key if key in ("stuck", "tolerated") else f"{key} {value}" for key, value in asked.items()}
    if wanted.error:
        groups = failures(celery(), Filter(states=wanted.states, error=wanted.error))
        words["error"] = format_names([f"{group.exception} in the link {group.link}" for group in groups], 3)
    return "picked by " + ", ".join(words.values())


def _selected() -> dict[str, int]:
    """Return the ids of the runs that are ticked, each with the revision that its row has shown."""
    try:
        pairs = (one.split(":") for one in request.form.getlist("run"))
        return {bytes.fromhex(run_id).decode(): int(revision) for run_id, revision in pairs}
    except ValueError:
        abort(400, "That is no selection of runs. Load the list again.")


def _plans(action: BulkAction, offset: int, limit: int) -> list[Plan]:
    plans, targets = [], bulk.targets_of(celery(), action, offset, limit)
    records = bulk.records_of(celery(), [target.run for target in targets])
    cancelled, parents = {run.id for run in records if run.cancelled}, {run.id for run in records if run.has_children}
    for target in targets:
        outcome = act_on(celery(), bulk.order_of(action), target, dry_run=True)
        effects = [] if outcome.error else page_of_boundaries(celery(), target.run, None, 0, _EFFECTS + 1, writes=True)
        plans.append(Plan(outcome, bulk.note_on(outcome), effects, target.run in cancelled, target.run in parents))
    return plans


def _page_of(bulk_id: str) -> ResponseReturnValue:
    return redirect(url_for("bulk.show", id=bulk_id), 303)

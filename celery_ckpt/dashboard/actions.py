"""Serves an action's page, which shows what it would reuse and run, and then carries it out."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any

from flask import Blueprint, abort, current_app, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue
from kombu.utils import json

from celery_ckpt.dashboard.context import celery, operator
from celery_ckpt.errors import InvalidAction
from celery_ckpt.model.boundaries import ANSWER_TYPES
from celery_ckpt.ops import operators
from celery_ckpt.ops.details import summary_of_run
from celery_ckpt.ops.link_details import find_link, page_of_boundaries
from celery_ckpt.ops.run import Request, Run, points_of_no_return
from celery_ckpt.ops.views import ActionResult, Awaited, LinkStatus, RunSummary

routes = Blueprint("actions", __name__)

TITLES = {
    "resume": "Resume",
    "resume-tolerated": "Run the tolerated members again",
    "cancel": "Cancel the run",
    "undo": "Undo",
    "redo": "Redo",
    "rewind": "Rewind",
    "rerun": "Run it",
    "skip": "Skip",
    "accept-inputs": "Keep the old result",
    "happened": "It happened",
    "not-happened": "It did not happen",
    "approve": "Approve",
    "reject": "Reject",
    "send": "Send a value",
}
_SIGNALS = ("approve", "reject", "send")
_RESUMES = ("resume", "resume-tolerated")
_WITH_VALUE = ("skip", "happened", "send")
_ANSWERS = ("rerun", "skip", "accept-inputs", "happened", "not-happened", *_SIGNALS)
_EFFECTS = 20

Action = Callable[..., ActionResult]


@routes.route("/act", methods=["GET", "POST"])
def act() -> ResponseReturnValue:
    """Show an action's plan for a GET, and do it for a POST. A form that comes twice is done once."""
    current_app.config["ACCESS"].require_actions()
    # The id and the link come in the query even with a form, which would change their line endings.
    given = request.values
    name, revision = given.get("action", ""), given.get("revision", type=int)
    if name not in TITLES or revision is None:
        abort(400, "An action needs its name, and the revision of the page that offered it.")
    summary = summary_of_run(celery(), given.get("id", ""))
    order = Request(_request_id(), revision)
    run = operators.acting_as(celery(), summary.id, operator(), order)
    try:
        link = find_link(celery(), run.id, given["link"]) if "link" in given else None
        action = _action(run, name, link) if _is_current(run, summary, name, link, revision) else None
        if action is None:
            raise InvalidAction("It has moved on since that page was made. Look at it again.", run_id=run.id)
        if request.method == "GET":
            return _preview(run, summary, name, link, action, revision)
        if name in _RESUMES:
            operators.lift_child_cancels_until(run, given.get("seen_until", 0.0, float))
        if not action(reason=given.get("reason") or None).changed:
            raise InvalidAction("There was nothing left to do.", run_id=run.id)
    except InvalidAction as error:
        if not operators.stands(run, order) or (name in _ANSWERS and _asks_again(run)):
            return _refusal(run, order, error), 409
    return redirect(url_for("runs.run", id=run.id, done=name), 303)


def _request_id() -> str:
    """Return what one browser's form has in common with its repeats. Any later form has another revision."""
    fields = (g.user, request.query_string.decode("latin-1"), sorted(request.form.items()))
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:32]


def _is_current(run: Run, summary: RunSummary, name: str, link: LinkStatus | None, revision: int) -> bool:
    """Return whether the page that offered an action may still hold, and have the run refuse it once it does not."""
    if name == "cancel":  # it is safe whatever has happened, and cannot wait for the run to stand still
        return True
    is_same_attempt = link is not None and link.attempts == request.values.get("attempt", type=int)
    if name in _SIGNALS and link and not (link.awaits and (is_same_attempt or summary.revision == revision)):
        has_expired = any(
            (one.action, one.link) == ("woke", link.name) for one in operators.events_since(run, revision)
        )
        why = "Its wait has expired, so no answer counts." if has_expired else "It no longer waits for this answer."
        raise InvalidAction(why, run_id=run.id, link=link.name)
    # An answer names its attempt, so only its own link need stand still. A sibling may keep the run moving.
    if name in _ANSWERS and is_same_attempt and summary.cancelled == ("cancelled" in request.values):
        return True
    operators.hold_to(run, revision)
    return name not in _ANSWERS or summary.revision == revision


def _action(run: Run, name: str, link: LinkStatus | None) -> Action | None:
    """Return the call that does an action, or None if it does not fit the link."""
    if name in ("resume", "cancel", "undo", "redo"):
        return partial(getattr(run, name))
    if name == "resume-tolerated":
        return partial(run.resume, tolerated=True)
    if link is None:
        return None
    if name == "rewind":
        return partial(run.rewind, link.name)
    attempt = request.values.get("attempt", link.attempts, int)
    if name in ("rerun", "accept-inputs"):
        return partial(getattr(run, name.replace("-", "_")), link.name, attempt=attempt)
    if name == "skip":
        return partial(run.skip, link.name, value=_value(), attempt=attempt)
    if name in _SIGNALS and (wait := link.awaits):
        return partial(
            run.signal, wait.signal, _answer(name, wait), subject=wait.subject, link=link.name, attempt=attempt
        )
    if name in ("happened", "not-happened") and link.doubt:
        result = _value() if name == "happened" else ...
        return partial(
            run.resolve, link.name, link.doubt.effect, happened=name == "happened", value=result, attempt=attempt
        )
    return None


def _answer(name: str, wait: Awaited) -> Any:
    """Return the value of a signal, which must have the type that its wait expects."""
    value = _value() if name == "send" else name == "approve"
    kind = ANSWER_TYPES.get(wait.expects or "", type(value))
    is_given = name != "send" or request.method == "POST"
    if is_given and type(value) is not kind and (kind, type(value)) != (float, int):
        abort(400, f"The link expects a {wait.expects}, and this is a {type(value).__name__}. Go back and correct it.")
    return value


def _value() -> Any:
    try:
        return json.loads(request.values.get("value", "null") if request.method == "POST" else "null")
    except Exception:
        abort(400, 'The value is not JSON. Text needs its quotes, as in "paid". Go back and correct it.')


def _preview(run: Run, summary: RunSummary, name: str, link: LinkStatus | None, action: Action, revision: int) -> str:
    page = partial(render_template, "act.html", run=summary, link=link, action=name, title=TITLES[name])
    # A cancel's plan would wait for every link to be read.
    plan = None if name == "cancel" else action(dry_run=True)
    if not (plan.changed if plan else not summary.cancelled and summary.state not in ("SUCCESS", "UNDONE")):
        return page(changes=False, since=operators.what_came_between(run, revision, link.name if link else None))
    if plan is None:
        return page(changes=True)
    accounted_for = {*plan.reuses, *plan.runs, *([link.name] if link and name == "skip" else [])}
    unfinished = (one for one in run.status().links if not (one.state == "SUCCESS" or one.tolerated or one.bypassed))
    is_undo = summary.undoing or name == "undo"
    held = [one.name for one in unfinished if one.name not in accounted_for and bool(one.undoes) == is_undo]
    effects = page_of_boundaries(celery(), run.id, None, 0, _EFFECTS + 1, writes=True)
    return page(
        changes=True,
        plan=plan,
        child_cancels=operators.child_cancels(run) if name in _RESUMES else {},
        held=[] if name == "redo" else held,
        left=points_of_no_return(run) if name == "undo" else [],
        effects=effects[:_EFFECTS],
        more_effects=len(effects) > _EFFECTS,
        with_value=name in _WITH_VALUE,
    )


def _asks_again(run: Run) -> bool:
    """Return whether the answered link has a new question, which a repeated form must not seem to have answered."""
    link = find_link(celery(), run.id, request.values.get("link", ""))
    is_later = link.attempts != request.values.get("attempt", type=int)
    return is_later and bool(link.state == "PARKED" or link.doubt or link.awaits)


def _refusal(run: Run, order: Request, error: InvalidAction) -> str:
    was_done = operators.has_been_done(run, order)
    return render_template(
        "error.html",
        title="Done earlier" if was_done else "Refused",
        message="This was done when the form first came, and the run has moved on since." if was_done else error,
        was_done=was_done,
        run_id=run.id,
        since=operators.what_came_between(run, order.revision, request.values.get("link")),
    )

"""Serves an action's page, which shows what it would reuse and run, and then carries it out."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flask import Blueprint, abort, current_app, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue
from kombu.utils import json

from celery_ckpt.dashboard.pages import celery
from celery_ckpt.errors import InvalidAction
from celery_ckpt.ops.details import acting_as, hold_to
from celery_ckpt.ops.run import Run, points_of_no_return
from celery_ckpt.ops.views import ActionResult, LinkStatus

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
}
_WITH_VALUE = ("skip", "happened")
_SIGNALS = ("approve", "reject")
_ANSWERS = ("rerun", "skip", "accept-inputs", "happened", "not-happened", *_SIGNALS)


@routes.route("/act", methods=["GET", "POST"])
def act() -> ResponseReturnValue:
    """Show an action's plan for a GET, and do it for a POST. Refuse it if its links have moved since it was offered."""
    current_app.config["ACCESS"].require_actions()
    # The id and the link come in the query even with a form, which would change their line endings.
    given = request.values
    name, revision = given.get("action", ""), given.get("revision", type=int)
    if name not in TITLES or revision is None:
        abort(400, "An action needs its name, and the revision of the page that offered it.")
    run = acting_as(celery(), given.get("id", ""), f"{g.user} (dashboard)")
    status = run.status()
    link = next((link for link in status.links if link.name == given.get("link")), None)
    # An answer names its attempt, so only its own link need stand still. A sibling may keep the run moving.
    attempt = given.get("attempt", type=int)
    is_current = link is not None and link.attempts == attempt and status.cancelled == ("cancelled" in given)
    if not (is_current and name in _ANSWERS):
        if name in _ANSWERS and status.revision != revision:
            raise InvalidAction("It has moved on since that page was made. Look at it again.", run_id=run.id)
        hold_to(run, revision)
    action = _action(run, name, link, given.get("value", "null"))
    if name in _ANSWERS:
        action = partial(action, attempt=attempt)
    if request.method == "POST":
        action(reason=given.get("reason") or None)
        return redirect(url_for("pages.run", id=run.id), 303)
    plan = action(dry_run=True)
    left = points_of_no_return(run) if name == "undo" and plan.changed else []
    return render_template(
        "act.html",
        run=status,
        link=link,
        action=name,
        title=TITLES[name],
        plan=plan,
        left=left,
        with_value=name in _WITH_VALUE,
    )


def _action(run: Run, name: str, link: LinkStatus | None, value: str) -> Callable[..., ActionResult]:
    if name in ("resume", "cancel", "undo", "redo"):
        return partial(getattr(run, name))
    if name == "resume-tolerated":
        return partial(run.resume, tolerated=True)
    if link is not None:
        if name in ("rewind", "rerun", "accept-inputs"):
            return partial(getattr(run, name.replace("-", "_")), link.name)
        if name == "skip":
            return partial(run.skip, link.name, value=_parsed(value))
        if name in ("happened", "not-happened") and link.doubt:
            result = _parsed(value) if name == "happened" else ...
            return partial(run.resolve, link.name, link.doubt.effect, happened=name == "happened", value=result)
        if name in _SIGNALS and link.awaits:
            return partial(
                run.signal, link.awaits.signal, name == "approve", subject=link.awaits.subject, link=link.name
            )
    raise InvalidAction("It has no link that this applies to.", run_id=run.id)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except Exception:
        abort(400, 'The value is not JSON. Text needs its quotes, as in "paid". Go back and correct it.')

"""Lets a front end act for a person: under their name, on what they were shown, and once for each request."""

import uuid
from typing import NamedTuple

from celery_ckpt.adapter.protocols import App
from celery_ckpt.errors import InvalidAction
from celery_ckpt.model.names import clean_text
from celery_ckpt.model.records import Event
from celery_ckpt.ops.families import cancels_below
from celery_ckpt.ops.run import Request, Run
from celery_ckpt.ops.status import entry_of
from celery_ckpt.ops.text import printable
from celery_ckpt.ops.views import HistoryEntry

# The events that say what a person has ordered.
ORDERS = ("resume", "cancel", "rewind", "rerun", "skip", "resolve", "signal", "accept_inputs", "replan", "undo", "redo")


class ChildCancel(NamedTuple):
    """A child run's own cancel: the store's exact time of it, and its line of history."""

    at: float
    entry: HistoryEntry


def acting_as(app: App, run_id: str, who: str | None, request: Request | None = None) -> Run:
    """Return a `Run` whose actions go into history under this name. They are refused once `request` has been done."""
    run = Run(run_id, app)
    run._actor, run._request = who and clean_text(who), request
    return run


def hold_to(run: Run, revision: int) -> None:
    """Refuse the run's actions from here on if, since this revision, anything has happened to a link that they change.

    An action on the whole run counts too, such as a cancel. What other links have done does not.
    """
    run._shown = revision


def lift_no_later_cancel(run: Run, revision: int) -> None:
    """Refuse the run's actions from here on if they would lift a cancel that came after this revision."""
    run._request = Request(uuid.uuid4().hex, revision)


def child_cancels(run: Run) -> dict[str, ChildCancel]:
    """Return by run id the cancels that a resume of this run would lift in its descendants."""
    store = run._engine.store
    found = cancels_below(store, store.read(run.id, ()).run)
    return {child: ChildCancel(event.at, entry_of(run._engine, event)) for child, event in found}


def lift_child_cancels_until(run: Run, seen_until: float) -> None:
    """Have a resume lift no descendant's cancel that came after this time, and refuse it now if there is one."""
    run._cancels_seen_until = seen_until
    for child, (at, entry) in child_cancels(run).items():
        if at > seen_until:
            raise InvalidAction(
                f"Its child run {child!r} was cancelled by {entry.who} at {printable(entry.when)}. Look at it again.",
                run_id=run.id,
            )


def events_since(run: Run, revision: int) -> list[Event]:
    """Return what has happened to a run since a revision, oldest first."""
    store = run._engine.store
    revisions = range(max(0, revision) + 1, store.read(run.id, ()).run.revision + 1)
    return store.history(run.id, revisions) if revisions else []


def has_been_done(run: Run, request: Request) -> bool:
    """Return whether a request has been carried out."""
    return any(event.request_id == request.id for event in events_since(run, request.revision))


def stands(run: Run, request: Request) -> bool:
    """Return whether a request has been carried out, and nobody has given its link or the run another order since."""
    own = None
    for event in events_since(run, request.revision):
        if event.request_id == request.id:
            own = event
        elif own and event.action in ORDERS and event.action != "signal" and event.link in (None, own.link):
            return False
    return own is not None


def what_came_between(run: Run, revision: int, link: str | None) -> list[HistoryEntry]:
    """Return the orders since a revision that bear on a link or on its run, and its last event, newest first."""
    since = [event for event in events_since(run, revision) if link is None or event.link in (None, link)]
    shown = [event for event in since if event.action in ORDERS or (link is not None and event is since[-1])]
    return [entry_of(run._engine, event) for event in shown[::-1][:10]]

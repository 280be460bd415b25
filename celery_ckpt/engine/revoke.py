"""Turns Celery's `revoke`, and a message's expiry, into a cancel of the run."""

from collections.abc import Callable

from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import InvalidAction
from celery_ckpt.model import actions
from celery_ckpt.model.records import Event, Snapshot
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.model.transitions import Moment

_BY_RUN_ID = "its run id was revoked"


def cancel_revoked_task(engine: Engine, ticket: Ticket, worker: str, *, terminated: bool = False) -> None:
    """Cancel a run because one link's task was revoked or expired, unless that link has moved on."""

    def is_current(snapshot: Snapshot) -> bool:
        if terminated and ticket.fuse:  # whichever of its links was running, it may have ended since
            return True
        links = [link for link in snapshot.links if link.task_id == ticket.task_id and link.state != "SUCCESS"]
        # A copy that expires says nothing of a link that started in time.
        return any(terminated or (link.state, link.epoch) == ("QUEUED", ticket.epoch) for link in links)

    _cancel(engine, ticket, Event("cancel", worker, "its task was revoked or expired", link=ticket.link), is_current)


def cancel_revoked_run(engine: Engine, ticket: Ticket, worker: str) -> None:
    """Cancel a run whose own id was revoked, unless that has been done once before."""

    # Workers remember the id for hours, and must not undo a resume.
    def is_first(snapshot: Snapshot) -> bool:
        # A lone task's run id is its first task id, whose revoking may have been dealt with as that.
        lone = snapshot.run.delivery is not None
        history = engine.store.history(ticket.run)
        return not any(event.why == _BY_RUN_ID or (lone and event.action in ("cancel", "resume")) for event in history)

    _cancel(engine, ticket, Event("cancel", worker, _BY_RUN_ID), is_first)


def _cancel(engine: Engine, ticket: Ticket, event: Event, applies: Callable[[Snapshot], bool]) -> None:
    while applies(snapshot := engine.store.read(ticket.run, [ticket.link])):
        try:
            update = actions.cancel(snapshot, Moment(snapshot.now, 0.0), event)
        except InvalidAction:
            return
        if update is None or engine.store.update_run(update, 0.0):
            return

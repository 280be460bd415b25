"""Celery's `revoke`, as a cancel of the run."""

from collections.abc import Callable

from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import InvalidAction
from celery_ckpt.model import actions
from celery_ckpt.model.records import Event, Snapshot
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.model.transitions import Moment

_BY_RUN_ID = "its run id was revoked"


def task_revoked(engine: Engine, ticket: Ticket, worker: str, *, terminated: bool = False) -> None:
    def is_current(seen: Snapshot) -> bool:
        if terminated and ticket.fuse:  # whichever of its links was running, it may have ended since
            return True
        links = [link for link in seen.links if link.task_id == ticket.task_id and link.state != "SUCCESS"]
        # A copy that expires says nothing of a link that started in time.
        return any(terminated or (link.state, link.epoch) == ("QUEUED", ticket.epoch) for link in links)

    _cancel(engine, ticket, Event("cancel", worker, "its task was revoked or expired", link=ticket.link), is_current)


def run_id_revoked(engine: Engine, ticket: Ticket, worker: str) -> None:
    # Workers remember the id for hours, and must not undo a resume.
    def is_first(seen: Snapshot) -> bool:
        # A lone task's run id is its first task id, whose revoking may have been dealt with as that.
        lone = seen.run.delivery is not None
        history = engine.store.history(ticket.run)
        return not any(event.why == _BY_RUN_ID or (lone and event.action in ("cancel", "resume")) for event in history)

    _cancel(engine, ticket, Event("cancel", worker, _BY_RUN_ID), is_first)


def _cancel(engine: Engine, ticket: Ticket, event: Event, applies: Callable[[Snapshot], bool]) -> None:
    while applies(seen := engine.store.read(ticket.run, [ticket.link])):
        try:
            amendment = actions.cancel(seen, Moment(seen.now, 0.0), event)
        except InvalidAction:
            return
        if amendment is None or engine.store.amend(amendment, 0.0):
            return

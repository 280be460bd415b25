"""Passes news between a parent's link and its child run: a cancel goes down, and an outcome comes up.

Each side stores its change with a notice, and the notice reads both. So whichever comes second sees the other.
"""

from celery_ckpt.engine import rest
from celery_ckpt.engine.core import Engine, current_user
from celery_ckpt.model.commands import Change, RunUpdate
from celery_ckpt.model.records import CHILD, Event, RunRecord


def wake_links(engine: Engine, run_id: str, name: str | None) -> list[Change]:
    """Queue the named link, or every link, that waits for a child run which has its outcome."""
    store = engine.store
    while True:
        snapshot = store.read(run_id, None if name is None else [name])
        waiting = [link for link in snapshot.links if link.blocked_by == CHILD]
        children = store.backend.records({link.plan.child or "" for link in waiting})
        going = {child.id for child in children if not rest.has_outcome(store, child)}
        if not (woken := [link for link in waiting if link.plan.child not in going]):
            return []
        if change := store.unblock(snapshot, woken, engine.settings.grace):
            return [change]


def cancel_children(engine: Engine, run_id: str, name: str | None) -> list[Change]:
    """Cancel the child run of the named link, or of every link, if their parent has halted."""
    store = engine.store
    snapshot = store.read(run_id, None if name is None else [name])
    if not snapshot.run.halted:
        return []
    # A running link leaves a notice of its own when it ends.
    children = rest.children_of(store, run_id, [link for link in snapshot.links if link.state != "STARTED"])
    # After they were read. A resume from here on gives each another `parent_task`, which refuses the cancel.
    if not store.read(run_id, ()).run.halted:
        return []
    return [change for child in children if (change := _cancel(engine, child))]


def _cancel(engine: Engine, seen: RunRecord) -> Change | None:
    child, event = seen, Event("cancel", current_user(), f"its parent {seen.parent_run!r} was cancelled or has ended")
    while child.parent_task == seen.parent_task and not (child.cancelled or rest.has_outcome(engine.store, child)):
        expect = {"parent_task": child.parent_task}
        update = RunUpdate(expected=child, event=event, cancelled=True, if_not_ended=True, expect=expect)
        if change := engine.store.update_run(update, engine.settings.grace):
            return change
        child = engine.store.run_record(child.id)
    return None

"""Passes news between a parent's link and its child run: a cancel goes down, and an outcome comes up.

Each side stores its change with a notice, and the notice reads both. So whichever comes second sees the other.
"""

from celery_ckpt.engine import rest
from celery_ckpt.engine.core import Engine, current_user
from celery_ckpt.engine.deadlines import is_cancel
from celery_ckpt.errors import UnknownRun
from celery_ckpt.model.boundaries import CHILD_SENT
from celery_ckpt.model.commands import Change, RunUpdate
from celery_ckpt.model.records import CHILD, Event, RunRecord
from celery_ckpt.payload.digest import digest
from celery_ckpt.store.store import Store

# The detail of an event that a run's parent has brought about.
BY_PARENT = "by its parent"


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
    """Cancel the child run of the named link, or of every link, if their parent has halted or the link was skipped."""
    store = engine.store
    snapshot = store.read(run_id, None if name is None else [name])
    if not snapshot.run.halted:
        skipped = store.backend.records(
            {link.plan.child for link in snapshot.links if link.plan.child and link.skipped}
        )
        return [change for child in skipped if child.parent_run == run_id for change in cancel_orphan(engine, child.id)]
    # A running link leaves a notice of its own when it ends.
    children = rest.children_of(store, run_id, [link for link in snapshot.links if link.state != "STARTED"])
    # A child that has failed takes no cancel, and so would pass none on to its own, which may have been resumed alone.
    for child in children:
        if child.has_children and child.state == "FAILURE":
            failed = [link for link in store.read(child.id).links if link.state == "FAILURE"]
            children += rest.children_of(store, child.id, failed)
    # After they were read. A resume from here on gives each another `parent_task`, which refuses the cancel.
    if not store.read(run_id, ()).run.halted:
        return []
    return [change for child in children if (change := _cancel(engine, child))]


def cancel_orphan(engine: Engine, run_id: str) -> list[Change]:
    """Cancel a child that a stalled worker has stored after its link was skipped, rewound or stopped by an undo."""
    child = engine.store.run_record(run_id)
    try:
        parent = engine.store.read(child.parent_run or "", [child.parent_link or ""])
    except UnknownRun:
        return []
    for link in parent.links:
        is_counted = (link.plan.undoes is None) == (parent.run.undo is None)
        if is_counted and link.plan.child == run_id and link.state != "PENDING" and not link.skipped:
            return []
    return [change] if (change := _cancel(engine, child)) else []


def has_sent(store: Store, run_id: str, link: str, child_id: str, stored: RunRecord | None) -> bool:
    """Return whether a link has sent its child. The run that is `stored` under that id may be another's."""
    if stored and stored.parent_link and stored.parent_run == run_id:  # a stalled or killed worker has made no note
        return True
    found = store.boundaries(run_id, [(link, CHILD_SENT)]).values()
    return any(sent.digest.startswith(sent_digest(child_id, "")) for sent in found)


def sent_digest(child_id: str, identity: str) -> str:
    """Return how a link notes the id of its child, and the `identity` of the plan that it sent."""
    return digest(child_id)[:32] + identity[:32]


def may_lift_cancel(store: Store, child: RunRecord, parent: RunRecord) -> bool:
    """Return whether a child's cancel came from its parent, or a person has resumed that since."""
    cancels = filter(is_cancel, store.history(child.id))
    return any(last.detail == BY_PARENT or last.at <= (parent.resumed_at or 0.0) for last in [*cancels][-1:])


def _cancel(engine: Engine, seen: RunRecord) -> Change | None:
    why = f"its parent {seen.parent_run!r} was cancelled, or no longer waits for it"
    child, event = seen, Event("cancel", current_user(), why, detail=BY_PARENT)
    while child.parent_task == seen.parent_task and not (child.cancelled or rest.has_outcome(engine.store, child)):
        expect = {"parent_task": child.parent_task}
        update = RunUpdate(expected=child, event=event, cancelled=True, if_not_ended=True, expect=expect)
        if change := engine.store.update_run(update, engine.settings.grace):
            return change
        child = engine.store.run_record(child.id)
    return None

"""Says whether a run is at rest: no link of it is running, or can still start without a person's repair."""

from collections.abc import Iterable

from celery_ckpt.model.records import CHILD, Link, RunRecord
from celery_ckpt.store.store import Store


def is_at_rest(store: Store, run: RunRecord) -> bool:
    """Return whether a run is at rest. One that sleeps or awaits a signal is not, unless it has halted."""
    tally = run.tally
    if run.is_busy:
        return False
    if not (tally["WAITING"] or tally["QUEUED"]):
        return True
    if not (run.halted or run.checks) and (run.blocked or not (tally["FAILURE"] or tally["PARKED"])):
        return False
    snapshot = store.read(run.id)
    if snapshot.run.is_busy or any(_can_go_on(snapshot.run, link) for link in snapshot.links):
        return False
    return all(is_at_rest(store, child) for child in children_of(store, run.id, snapshot.links))


def has_doubt(store: Store, run: RunRecord) -> bool:
    """Return whether an effect is in doubt in a run, or in a child run that it has yet to get a result from."""
    if run.doubts or not run.has_children or run.state in ("SUCCESS", "UNDONE"):
        return bool(run.doubts)
    return any(has_doubt(store, child) for child in children_of(store, run.id, store.read(run.id).links))


def needs_its_text(store: Store, run: RunRecord) -> bool:
    """Return whether a run must keep its exclusive text."""
    is_unsettled = run.state == "PARKED" or run.wants_undo or (run.undo is not None and run.state != "UNDONE")
    return (is_unsettled and not run.cancelled) or not is_at_rest(store, run) or has_doubt(store, run)


def has_outcome(store: Store, child: RunRecord) -> bool:
    """Return whether a child run has come to where its parent's link succeeds or fails."""
    if child.pruned or child.damage or child.state in ("SUCCESS", "UNDONE"):
        return True
    is_undecided = child.is_live or (child.state == "PARKED" and not child.cancelled)
    return not is_undecided and is_at_rest(store, child)


def children_of(store: Store, run_id: str, links: Iterable[Link]) -> list[RunRecord]:
    """Return the child runs of those of a run's links that have yet to commit."""
    ids = {link.plan.child for link in links if link.plan.child and link.attempts and not link.committed}
    return [one for one in store.backend.records(ids) if one.parent_run == run_id and not (one.pruned or one.damage)]


def _can_go_on(run: RunRecord, link: Link) -> bool:
    if link.state == "QUEUED":  # no cancel reaches a plain task
        return link.plan.kind == "plain" and link.outbox.sends > 0
    if link.state != "WAITING" or run.halted:
        return False
    # One that needs a check or a renewal waits for a link that has stopped, and whatever wakes would join it.
    return link.blocked_by == CHILD or not (link.needs or run.checks)

"""Reads what an action on one run means for its ancestors and its child runs."""

from collections.abc import Iterator

from celery_ckpt.engine import rest
from celery_ckpt.engine.children import BY_PARENT
from celery_ckpt.engine.deadlines import is_cancel
from celery_ckpt.errors import UnknownRun
from celery_ckpt.model.records import Event, Link, RunRecord
from celery_ckpt.store.store import Store


def why_unwanted(store: Store, run: RunRecord) -> str | None:
    """Say why a child run must not go on by itself: an ancestor is cancelled, or has gone on without it."""
    while run.parent_run and run.parent_link:
        try:
            parent = store.read(run.parent_run, [run.parent_link])
        except UnknownRun:
            return f"Its parent {run.parent_run!r} is gone. If it is still wanted, resume it by its id."
        link = next((link for link in parent.links if link.plan.child == run.id), None)
        if why := _why_not_awaited(parent.run, link):
            return f"It is part of the run {parent.run.id!r}, {why}."
        run = parent.run
    return None


def _why_not_awaited(parent: RunRecord, link: Link | None) -> str | None:
    if link and link.is_tolerated:
        return "which has tolerated its failure. Resume that run's tolerated members instead"
    if link and link.skipped:
        return "in which its link was skipped, so its work may have been done by hand"
    if parent.cancelled:
        return "which is cancelled. It goes on when that is resumed"
    is_left = link is None or link.state == "PENDING" or (link.plan.undoes is None) != (parent.undo is None)
    return "which no longer waits for it" if is_left or parent.has_ended else None


def has_failed_parent(store: Store, run: RunRecord) -> bool:
    """Return whether the link that stands for a child run has failed, and so will not see the child go on."""
    parents = store.backend.read_links(
        [(run.parent_run, run.parent_link)] if run.parent_run and run.parent_link else []
    )
    return any(link.state == "FAILURE" for link in parents.values())


def cancels_below(store: Store, run: RunRecord) -> Iterator[tuple[str, Event]]:
    """Yield each unfinished descendant that has a cancel of its own, and the event of that."""
    for child in rest.children_of(store, run.id, store.read(run.id).links) if run.has_children else ():
        if child.cancelled:
            last = [*filter(is_cancel, store.history(child.id))][-1:]
            yield from ((child.id, event) for event in last if event.detail != BY_PARENT)
        if not child.has_ended:
            yield from cancels_below(store, child)

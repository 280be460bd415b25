"""Gives the notices that move runs on, and returns the changes that they make, to be passed on."""

from collections.abc import Iterator
from contextlib import suppress

from celery_ckpt.engine import children, deadlines, rest, slots
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import UnknownRun
from celery_ckpt.model.commands import Change
from celery_ckpt.model.records import Notice, NoticeKind
from celery_ckpt.model.semaphores import requests_of

KINDS: tuple[NoticeKind, ...] = ("idle", "child", "parent")


def follow_up(engine: Engine, run_id: str, notice: Notice) -> Iterator[list[Change]]:
    """Yield the changes of each step. Every step reads the store afresh, so a notice may be given late, or twice."""
    if notice.kind == "child":
        yield children.cancel_children(engine, run_id, notice.subject or None)
        yield children.wake_links(engine, run_id, notice.subject or None)
        return
    run = engine.store.read(run_id, ()).run
    if notice.kind == "parent":
        yield children.cancel_orphan(engine, run_id)
        with suppress(UnknownRun):
            yield children.cancel_children(engine, run.parent_run or "", run.parent_link)
        return
    if run.wants_undo and rest.is_at_rest(engine.store, run):
        engine.publisher.undo_failed_run(run_id)
    if run.deadline is not None and run.has_ended:
        yield deadlines.enforce(engine, run_id)
    if run.parent_link and run.state != "STARTED":
        with suppress(UnknownRun):
            yield children.wake_links(engine, run.parent_run or "", run.parent_link)
    for request in requests_of(run, None):
        # A run that waits for its children is idle each time that one of them starts.
        if request.rule.kind == "group" or run.halted or not run.blocked:
            yield slots.release(engine, request.rule.key, request.entry.owner)

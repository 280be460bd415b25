"""Applies an operator's action to a run that others may be changing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from celery_ckpt.engine import outbox
from celery_ckpt.engine.core import Engine, current_user, log
from celery_ckpt.errors import InvalidAction, RunDamaged
from celery_ckpt.model.commands import RunUpdate
from celery_ckpt.model.records import Event, Snapshot
from celery_ckpt.model.transitions import Moment
from celery_ckpt.store.backend import newer_release_advice

Decision = Callable[[Snapshot, Moment, Event], RunUpdate | None]
# What a decision needs: all links, only those that are unfinished, or none.
Reads = Literal["links", "outline", "record"]

MAX_TRIES = 100


def apply_action(
    engine: Engine,
    run_id: str,
    decide: Decision,
    event: Event,
    *,
    dry_run: bool = False,
    if_revision: int | None = None,
    reads: Reads = "links",
) -> tuple[Snapshot, RunUpdate | None]:
    """Work out an action on a snapshot, and store it if the links that it touches have not moved, or start again.

    Return the snapshot and the update, which is None if nothing was to be done.
    """
    grace = engine.settings.grace
    for _ in range(MAX_TRIES):
        snapshot = (
            engine.store.outline(run_id)
            if reads == "outline"
            else engine.store.read(run_id, () if reads == "record" else None)
        )
        if snapshot.run.needs_newer_release:
            raise InvalidAction(newer_release_advice(snapshot.run), run_id=run_id)
        if if_revision is not None and snapshot.run.revision != if_revision:
            raise InvalidAction(
                f"It has moved on to revision {snapshot.run.revision} since {if_revision}. Look at it again.",
                run_id=run_id,
            )
        update = decide(snapshot, Moment(snapshot.now, grace), event)
        if update is None or dry_run:
            return snapshot, update
        exact = update if if_revision is None else replace(update, whole_run=True)
        if change := engine.store.update_run(exact, grace):
            outbox.deliver(engine, change)
            return snapshot, update
    raise InvalidAction("It keeps changing. Cancel it first, then try again.", run_id=run_id)


def cancel_damaged(engine: Engine, run_id: str, error: RunDamaged, *, dry_run: bool) -> bool:
    """Cancel a damaged run for good. Return False if that has been done."""
    run = engine.store.run_record(run_id)
    if run.damage and run.cancelled:
        return False
    if not dry_run:
        engine.store.give_up(run_id, "some of its records cannot be read")
        log.warning("%s has cancelled a damaged run for good: %s", current_user(), error)
    return True

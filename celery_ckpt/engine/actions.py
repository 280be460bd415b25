"""Applies an operator's action to a run that others may be changing."""

from collections.abc import Callable
from dataclasses import replace

from celery_ckpt.engine import outbox
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import InvalidAction
from celery_ckpt.model.commands import RunUpdate
from celery_ckpt.model.records import Event, Snapshot
from celery_ckpt.model.transitions import Moment
from celery_ckpt.store.backend import newer_release_advice

Decision = Callable[[Snapshot, Moment, Event], RunUpdate | None]

MAX_TRIES = 100


def apply_action(
    engine: Engine,
    run_id: str,
    decide: Decision,
    event: Event,
    *,
    dry_run: bool = False,
    if_revision: int | None = None,
    outline: bool = False,
) -> tuple[Snapshot, RunUpdate | None]:
    """Work out an action on a snapshot, and store it if the run has not moved. Otherwise start again.

    Return the snapshot and the update, which is None if nothing was to be done.
    With `outline`, the decision needs only the links that are unfinished.
    """
    grace = engine.settings.grace
    for _ in range(MAX_TRIES):
        snapshot = engine.store.outline(run_id) if outline else engine.store.read(run_id)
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
        exact = update if if_revision is None else replace(update, any_revision=False, depends_on=())
        if change := engine.store.update_run(exact, grace):
            outbox.deliver(engine, change)
            return snapshot, update
    raise InvalidAction("It keeps changing. Cancel it first, then try again.", run_id=run_id)

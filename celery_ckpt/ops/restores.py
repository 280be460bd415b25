"""Sets, reads and clears the mark of a store that has gone back."""

from dataclasses import replace
from datetime import datetime

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.protocols import App
from celery_ckpt.engine.actions import apply_action
from celery_ckpt.engine.core import current_user
from celery_ckpt.model.commands import RunUpdate
from celery_ckpt.model.names import validate_run_id
from celery_ckpt.model.records import Event, Snapshot
from celery_ckpt.model.transitions import Moment
from celery_ckpt.ops.status import time_of

EXPLANATION = (
    "Effects ask their lookup first, and runs that were unfinished then park before any payment that cannot be "
    "looked up or repeated."
)


def restored_at(app: App) -> datetime | None:
    """Return when the store was marked, or None if it has no mark."""
    mark = engine_of(app).store.backend.restore_mark()
    return time_of(mark.at) if mark.is_set else None


def set_mark(app: App) -> None:
    """Mark the store as restored, as of now."""
    engine_of(app).store.mark_restored(current_user())


def clear_mark(app: App, seen_at: datetime | None) -> bool:
    """Clear the mark that was set at `seen_at`, and not one that has been set since."""
    return engine_of(app).store.backend.change_restore_mark(
        lambda found, _: replace(found, is_set=False) if found.is_set and time_of(found.at) == seen_at else None
    )


def clear_run(app: App, run_id: str) -> bool:
    """Record that the store has lost nothing of this run. Return False if the mark does not cover it."""
    engine = engine_of(app)
    found = engine.store.backend.restore_mark()

    def decide(snapshot: Snapshot, _at: Moment, event: Event) -> RunUpdate | None:
        run = snapshot.run
        if not found.covers(run) or run.state == "SUCCESS":
            return None
        # Just after this mark, so that a later one covers the run again.
        return RunUpdate(
            expected=run,
            event=event,
            cancelled=run.cancelled,
            ended_by=run.ended_by,
            trusted_since=found.at + 1e-6,
        )

    event = Event("cleared", current_user(), detail="the mark of a restored store")
    return apply_action(engine, validate_run_id(run_id), decide, event)[1] is not None

"""Asks the app's database what became of an atomic block that was cut short, and keeps it from committing later."""

from contextlib import suppress
from dataclasses import replace

from celery_ckpt.adapter.protocols import App
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import InvalidAction, UnreadableValue
from celery_ckpt.model.boundaries import (
    TOMBSTONE,
    AppDatabase,
    AtomicRecord,
    Boundary,
)
from celery_ckpt.model.names import idempotency_key, run_key
from celery_ckpt.payload.failures import Failure


def settle_block(app: App, engine: Engine, run_id: str, atomic: Boundary, *, dry_run: bool) -> Boundary:
    """Return the block as done if it has committed, and otherwise as void, under its next key."""
    found = find_record(app, engine, run_id, atomic, fence=not dry_run)
    if found is None:
        return replace(atomic, state="void", generation=atomic.generation + 1)
    if found.result is None:
        message = f"The function of {atomic.name!r} committed its own transaction. Check its rows, and resolve it."
        raise InvalidAction(message, run_id=run_id, link=atomic.link)
    return replace(atomic, state="done", digest=found.digest, data=found.result)


def fence_block(app: App, engine: Engine, run_id: str, atomic: Boundary, *, dry_run: bool) -> Boundary:
    """Return the block as void, under its next key. Raise `InvalidAction` if it has committed, or may have."""
    if found := find_record(app, engine, run_id, atomic, fence=not dry_run):
        shown = "a result that cannot be read here"
        with suppress(UnreadableValue):
            shown = f"the result {engine.codec.for_display.decode(found.result or b'')!r:.500}"
        raise InvalidAction(
            f"The block {atomic.name!r} has committed, under the key {found.key}, with {shown}. Let the link run again "
            f"and find it, or call resolve({atomic.link!r}, {atomic.name!r}, happened=True, value=...).",
            run_id=run_id,
            link=atomic.link,
        )
    return replace(atomic, state="void", generation=atomic.generation + 1)


def find_record(app: App, engine: Engine, run_id: str, atomic: Boundary, *, fence: bool) -> AtomicRecord | None:
    """Return the block's record if it has committed. With `fence`, one that has not never will."""
    namespace = engine.settings.namespace
    key = idempotency_key(namespace, run_id, atomic.link, atomic.name, atomic.generation)
    tombstone = AtomicRecord(key, run_key(namespace, run_id), TOMBSTONE)
    try:
        app.loader.import_default_modules()
        databases = [one for one in engine.databases.find(atomic.database or "") if one.has_table()]
        if not databases:
            raise LookupError(f"{atomic.database} has no table of records here")
        records = [_insert_tombstone(database, tombstone) if fence else database.find(key) for database in databases]
    except Exception as error:
        message = f"The block {atomic.name!r} may have committed, and its database cannot be asked: "
        raise InvalidAction(message + Failure.of(error).summary, run_id=run_id, link=atomic.link) from None
    return next((record for record in records if record and not record.is_tombstone), None)


def _insert_tombstone(database: AppDatabase, tombstone: AtomicRecord) -> AtomicRecord:
    try:
        database.evict(tombstone.key)
        with database.transaction(tombstone):
            return tombstone
    except Exception:
        if found := database.find(tombstone.key):
            return found
        raise

"""Bars an unfinished atomic block, whose attempt may be frozen and not dead, from ever committing."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from celery_ckpt.appdb.opening import find_database
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import InvalidAction, UnreadableValue
from celery_ckpt.model.blocks import TOMBSTONE, AppDatabase, BlockRecord
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.names import idempotency_key, run_key
from celery_ckpt.payload.failures import Failure


def bar(app: Any, engine: Engine, run_id: str, block: Boundary, *, dry_run: bool) -> Boundary:
    """The block as void, under its next key. Raises `InvalidAction` if it has committed, or if nobody can tell."""
    namespace = engine.settings.namespace
    key = idempotency_key(namespace, run_id, block.link, block.name, block.generation)
    try:
        app.loader.import_default_modules()
        database = find_database(block.database or "", engine.settings.lease)
        database.prepare()
        found = (
            database.find(key) if dry_run else _first(database, BlockRecord(key, run_key(namespace, run_id), TOMBSTONE))
        )
    except Exception as error:
        message = f"The block {block.name!r} may have committed, and its database cannot be asked: "
        raise InvalidAction(message + Failure.of(error).summary, run_id=run_id, link=block.link) from None
    if found is not None and not found.is_tombstone:
        shown = "a result that cannot be read here"
        with suppress(UnreadableValue):
            shown = f"the result {engine.codec.decode(found.result or b'')!r:.500}"
        raise InvalidAction(
            f"The block {block.name!r} has committed, under the key {key}, with {shown}. Let the link run again and "
            f"find it, or call resolve({block.link!r}, {block.name!r}, happened=True, value=...).",
            run_id=run_id,
            link=block.link,
        )
    return replace(block, state="void", generation=block.generation + 1)


def _first(database: AppDatabase, tombstone: BlockRecord) -> BlockRecord:
    try:
        database.evict(tombstone.key)
        with database.transaction(tombstone):
            return tombstone
    except Exception:
        if found := database.find(tombstone.key):
            return found
        raise

"""Finds the runs that a transaction has committed in the app's databases, and that the store has yet to get."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from celery_ckpt.appdb.locks import refuse_own_lock
from celery_ckpt.engine import relay
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import RunConflict, StoreUnavailable, UnknownRun

T = TypeVar("T")


def once_stored(engine: Engine, run_id: str, read: Callable[[], T]) -> T:
    """Return what `read` gives. If the store lacks the run and a named database has it, store it first."""
    try:
        return read()
    except UnknownRun as error:
        if type(error) is not UnknownRun or not engine.settings.databases:
            raise
    outage = None
    for table in engine.databases.pending_tables():
        try:
            rows = relay.rows_of(engine, table, run_id)
        except StoreUnavailable as error:
            rows, outage = [], error
        # A worker deletes the row, and deals with any repeats. This thread may hold a lock that the delete needs.
        if rows:
            refuse_own_lock(engine.settings.store_url)
            with suppress(RunConflict):  # another run has just taken the id
                relay.relay(engine, rows[0])
            break
    try:
        return read()  # even with no row, which someone may have relayed since the first read
    except UnknownRun as error:
        if outage or type(error) is not UnknownRun:
            raise outage or error from None
        error.args = (f"{error} One that is sent `within` a transaction is found from the commit on.",)
        raise

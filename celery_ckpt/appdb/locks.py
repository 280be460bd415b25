"""Notices that the calling thread holds the write lock of the SQLite file that the store is in.

A write to the store would wait for that transaction, which cannot end until the write returns.
"""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from weakref import WeakKeyDictionary

import sqlalchemy as sa
from sqlalchemy.pool import ConnectionPoolEntry

from celery_ckpt.appdb.lookup import django_connections
from celery_ckpt.errors import StoreUnavailable

# Time for another process's write to end, in case this thread has only read.
_PATIENCE = 1.0
# The thread that last took each of SQLAlchemy's SQLite connections from its pool.
_threads: "WeakKeyDictionary[ConnectionPoolEntry, int]" = WeakKeyDictionary()


def refuse_own_lock(store_url: str) -> None:
    """Raise `StoreUnavailable` if the store's file is locked, and this thread has a transaction open on it."""
    if has_transaction_on(store_url) and _is_locked(sa.make_url(store_url).database or ""):
        raise StoreUnavailable(
            "This thread has a transaction open on the store's SQLite file, and holds its one write lock. "
            "Nothing was stored. Commit first, or send with within= or apply_async_on_commit. "
            "Or give ckpt_store_url a file of its own."
        )


def has_transaction_on(store_url: str) -> bool:
    """Return whether the store is a SQLite file on which this thread has a transaction open."""
    for connection in _in_transaction() if store_url.startswith("sqlite") else ():
        with suppress(OSError, sqlite3.ProgrammingError):
            path = connection.execute("PRAGMA database_list").fetchone()[2]
            if os.path.samefile(path, sa.make_url(store_url).database or ""):
                return True
    return False


def _in_transaction() -> Iterator[sqlite3.Connection]:
    entries = (entry for reference in _threads.keyrefs() if (entry := reference()))
    mine = [entry.dbapi_connection for entry in entries if _threads[entry] == threading.get_ident()]
    mine += [wrapper.connection for wrapper in django_connections()]
    for connection in mine:
        with suppress(sqlite3.ProgrammingError):  # it is closed
            if isinstance(connection, sqlite3.Connection) and connection.in_transaction:
                yield connection


def _is_locked(path: str) -> bool:
    with closing(sqlite3.connect(path, timeout=_PATIENCE, isolation_level=None)) as probe:
        try:
            probe.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            return "locked" in str(error)
    return False


@sa.event.listens_for(sa.pool.Pool, "checkout")
def _note_thread(connection: object, entry: ConnectionPoolEntry, _proxy: object) -> None:
    if isinstance(connection, sqlite3.Connection):
        _threads[entry] = threading.get_ident()

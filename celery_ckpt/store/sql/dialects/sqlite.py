"""Adapts the store to SQLite."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import sqlalchemy as sa
from sqlalchemy.dialects.sqlite import insert
from typing_extensions import override

from celery_ckpt.errors import InvalidSetting, StoreRefused, StoreUnavailable
from celery_ckpt.settings import IN_MEMORY, Settings
from celery_ckpt.store.sql.dialects.base import Access, Database

_BUSY_TIMEOUT = 30.0
# By their text, since Python 3.10 gives no error codes.
_REFUSALS = ("readonly database", "disk is full", "no such", "malformed", "not a database", "too big")
# The first release of each branch that is free of the WAL-reset bug.
_WAL_RESET_FIXES = {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7), (3, 51): (3, 51, 3)}

# SQLite tracks its file locks in process memory. A child that inherits an open connection believes that
# it holds locks which it does not, even on new connections. So a fork waits here, and finds none open.
_gate = threading.RLock()
_files: "WeakSet[Sqlite]" = WeakSet()


class Sqlite(Database):
    """One SQLite file, shared by the processes of one machine, or eager mode's database in memory."""

    server_clock = sa.literal_column("(julianday('now') - 2440587.5) * 86400.0", sa.Double)
    install_hint = "Use a plain sqlite:/// URL."

    def __init__(self, url: sa.URL, settings: Settings) -> None:
        if settings.store_url == IN_MEMORY:
            options = {
                "connect_args": {"check_same_thread": False, "isolation_level": None},
                "poolclass": sa.StaticPool,
            }
            super().__init__(sa.make_url("sqlite://"), settings, options)
            self.label = "eager mode's memory"
            self.discards_connections = False
            return
        path = url.database
        if not path or path == ":memory:" or path.startswith("file:"):
            raise InvalidSetting(
                "ckpt_store_url must give the path of a SQLite file, such as 'sqlite:///ckpt.db'. "
                "A database in memory would not survive a crash."
            )
        # A task may change the working directory.
        url = url.set(database=os.path.abspath(path))
        super().__init__(url, settings, {"connect_args": {"timeout": _BUSY_TIMEOUT, "check_same_thread": False}})
        sa.event.listen(self.engine, "connect", _configure)
        with _gate:
            _files.add(self)

    @override
    @contextmanager
    def transaction(self, access: Access) -> Iterator[sa.Connection]:
        with _gate, super().transaction(access) as connection:
            yield connection

    @override
    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        # A transaction that reads first cannot wait for the write lock later.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")

    @override
    def classify(self, error: BaseException | None) -> type[StoreUnavailable]:
        is_refusal = isinstance(error, sqlite3.IntegrityError) or any(words in str(error) for words in _REFUSALS)
        return StoreRefused if is_refusal else StoreUnavailable

    @override
    def lock_schema(self, connection: sa.Connection) -> None:
        """Do nothing: a write transaction already excludes all others."""

    @override
    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        return insert(table).on_conflict_do_nothing()

    @override
    def known_bugs(self) -> list[str]:
        version = sqlite3.sqlite_version_info
        if not self.discards_connections or version >= _WAL_RESET_FIXES.get(version[:2], _WAL_RESET_FIXES[3, 51]):
            return []
        return [
            f"SQLite {'.'.join(map(str, version))} has a rare race that can corrupt a file which several processes "
            "write: see sqlite.org/wal.html#walresetbug. Use a Python with SQLite 3.51.3 or later, or another store."
        ]

    @override
    def advice(self, error: str, kind: type[StoreUnavailable]) -> str:
        if "locked" in error:
            return "Another process holds SQLite's one write lock. If it is frozen, continue it or end it."
        return "Check that the folder exists, is writable and has room, and that ckpt_store_url is right."


def _configure(connection: sqlite3.Connection, _record: object) -> None:
    connection.isolation_level = None
    deadline = time.monotonic() + _BUSY_TIMEOUT
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            # The switch to WAL does not wait for other processes that are making it too.
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    connection.execute("PRAGMA synchronous = FULL")


def _close_before_fork() -> None:
    _gate.acquire()
    for file in _files:
        file.close()


def _open_gate_in_child() -> None:
    global _gate
    _gate = threading.RLock()


os.register_at_fork(
    before=_close_before_fork, after_in_parent=lambda: _gate.release(), after_in_child=_open_gate_in_child
)

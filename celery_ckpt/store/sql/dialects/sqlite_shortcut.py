"""Implements the fast path on sqlite3's own connection. SQLAlchemy would cost more than the flush."""

import json
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import TypeVar, cast

import sqlalchemy as sa
from typing_extensions import override

from celery_ckpt.model.commands import INLINE_LIMIT
from celery_ckpt.model.formats import Row
from celery_ckpt.model.graph import JOIN_PREFIX
from celery_ckpt.store.backend import Shortcut
from celery_ckpt.store.draft import MAX_CLOCK_ERROR, RUN, Draft, Sight
from celery_ckpt.store.sql import shortcut, tables
from celery_ckpt.store.sql.dialects.base import Database

T = TypeVar("T")


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


_RUN = f"SELECT {_quoted(tables.runs.c.keys())} FROM ckpt_runs WHERE namespace = ? AND id = ?"
_LINK = f"SELECT {_quoted(tables.links.c.keys())} FROM ckpt_links WHERE run_pk = ? AND name = ?"
_VALUE = (
    f"SELECT CASE WHEN length(data) <= {INLINE_LIMIT} THEN data ELSE x'' END FROM ckpt_values"
    " WHERE run_pk = ? AND link = ? AND kind = ? AND part = 0"
)
# By id too: SQLite gives the key of a deleted row to the next.
_UNCHANGED = "SELECT 1 FROM ckpt_runs WHERE pk = ? AND version = ? AND id = ? AND created_at = ?"
_DROP_BOUNDARY = "DELETE FROM ckpt_boundaries WHERE run_pk = :run_pk AND link = :link AND name = :name"


class SqliteShortcut(Shortcut):
    """The fast path's calls on SQLite, each in one short transaction."""

    def __init__(self, database: Database, namespace: str, gate: Callable[[], AbstractContextManager[object]]) -> None:
        self._database = database
        self._namespace = namespace
        self._gate = gate

    @override
    def glance(self, run_id: str, link: str, ahead: int) -> Sight | None:
        return self._within("BEGIN", partial(self._glance, run_id, link, ahead))

    @override
    def apply(self, draft: Draft) -> float | None:
        return self._within("BEGIN IMMEDIATE", partial(self._apply, draft))

    def _glance(self, run_id: str, name: str, ahead: int, connection: sqlite3.Connection) -> Sight | None:
        def value(link: str, kind: str) -> bytes | None:
            return next((data for (data,) in connection.execute(_VALUE, (pk, link, kind)).fetchall()), None)

        run = _row(tables.runs, connection.execute(_RUN, (self._namespace, run_id)))
        if run is None:
            return None
        sight, pk = shortcut.sight_of(run, self._now(connection)), run["pk"]
        for depth in range(ahead + 1):
            if row := _row(tables.links, connection.execute(_LINK, (pk, name))):
                shortcut.add_link(sight, row, value(name, "call"), None)
                link = sight.links[name]
                if not depth and link.plan.after and (result := value(link.plan.after[0], "result")) is not None:
                    sight.values[link.plan.after[0], "result"] = result or None
            if (
                row is None
                or len(link.plan.successors) != 1
                or (name := link.plan.successors[0]).startswith(JOIN_PREFIX)
            ):
                break
        return sight

    def _apply(self, draft: Draft, connection: sqlite3.Connection) -> float | None:
        now, run, updates = self._now(connection), draft.sight.record, shortcut.updates_of(draft)
        unchanged = connection.execute(_UNCHANGED, (*draft.sight.versions[RUN], run.id, run.created_at)).fetchone()
        if not unchanged or abs(now - draft.now()) >= MAX_CLOCK_ERROR:
            return None
        for table, pk, version, changes in updates if updates[0].changes else updates[1:]:
            if not connection.execute(_update(table, tuple(changes)), (*changes.values(), pk, version)).rowcount:
                return None
        for table, row in shortcut.inserts_of(draft, self._namespace):
            if table is tables.boundaries:
                connection.execute(_DROP_BOUNDARY, row)
            connection.execute(_insert(table, tuple(row)), tuple(row.values()))
        connection.commit()
        shortcut.note_versions(draft, updates)
        return now

    def _now(self, connection: sqlite3.Connection) -> float:
        return float(connection.execute(self._database.clock.text).fetchone()[0]) + self._database.skew

    def _within(self, begin: str, work: Callable[[sqlite3.Connection], T]) -> T | None:
        with self._gate():
            try:
                pooled = self._database.engine.raw_connection()
            except (sqlite3.Error, sa.exc.SQLAlchemyError, TypeError):
                return None
            try:
                connection = cast(sqlite3.Connection, pooled.driver_connection)
                connection.execute(begin)
                return work(connection)
            except sqlite3.Error:
                return None
            finally:
                pooled.close()  # which rolls back


def _row(table: sa.Table, cursor: sqlite3.Cursor) -> Row | None:
    for values in cursor.fetchall():
        row = dict(zip(shortcut.columns_of(table, object), values, strict=True))
        for kind, read in ((sa.Boolean, bool), (sa.JSON, json.loads)):
            row.update([(name, read(row[name])) for name in shortcut.columns_of(table, kind) if row[name] is not None])
        return row
    return None


@cache
def _update(table: sa.Table, names: tuple[str, ...]) -> str:
    changes = "".join(f', "{name}" = ?' for name in names)
    return f"UPDATE {table.name} SET version = version + 1{changes} WHERE pk = ? AND version = ?"


@cache
def _insert(table: sa.Table, names: tuple[str, ...]) -> str:
    return f"INSERT INTO {table.name} ({_quoted(names)}) VALUES ({', '.join('?' * len(names))})"

"""One autocommit statement for each read or write, on psycopg's own cursor. It holds no lock between round trips."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import count
from typing import Any

import psycopg
import sqlalchemy as sa

from celery_ckpt.model.graph import JOIN_PREFIX
from celery_ckpt.model.requests import INLINE_LIMIT
from celery_ckpt.store.draft import MAX_CLOCK_ERROR, Draft, Sight
from celery_ckpt.store.sql import shortcut, tables
from celery_ckpt.store.sql.database import Database
from celery_ckpt.store.sql.shortcut import LINK_COLUMNS, RUN_COLUMNS

_CLOCK = "date_part('epoch', clock_timestamp())"
# A table, and the columns that are written.
_Shape = tuple[sa.Table, tuple[str, ...]]


class PostgresShortcut:
    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace
        schema = database.engine.get_execution_options().get("schema_translate_map", {}).get(None)
        prefix = "" if schema is None else f"{database.engine.dialect.identifier_preparer.quote_identifier(schema)}."
        self._glance = _glance(prefix)
        self._write = cache(partial(_write, prefix))

    def glance(self, run_id: str, link: str, ahead: int) -> Sight | None:
        found = self._ask(self._glance, [self._namespace, run_id, link, ahead])
        if not found:
            return None
        split = 1 + len(RUN_COLUMNS)
        sight = shortcut.sight_of(found[0][1:split], found[0][0])
        for row in found:
            if row[split] is not None:
                shortcut.add_link(sight, row[split:-2], *row[-2:])
        return sight

    def apply(self, draft: Draft) -> float | None:
        updates, inserts = shortcut.updates_of(draft), shortcut.inserts_of(draft, self._namespace)
        statement = self._write(
            tuple((update.table, tuple(update.changes)) for update in updates),
            tuple((insert.table, tuple(insert.row)) for insert in inserts),
        )
        values: list[Any] = [draft.now()]
        for update in updates:
            values += (update.pk, update.version, *update.changes.values())
        for insert in inserts:
            values += insert.row.values()
        for (now,) in self._ask(statement, values):
            shortcut.note_versions(draft, updates)
            return float(now)
        return None

    def _ask(self, statement: bytes, values: Sequence[Any]) -> list[Any]:
        try:
            pooled = self._database.engine.raw_connection()
        except (psycopg.Error, sa.exc.SQLAlchemyError, TypeError):
            return []
        try:
            connection: Any = pooled.driver_connection
            # A cursor keeps its converters for as long as it is given the same statement.
            cursors = pooled.info.setdefault("cursors", {})
            if statement not in cursors:
                cursors[statement] = psycopg.RawCursor(connection)
            connection.autocommit = True
            found: list[Any] = cursors[statement].execute(statement, values, prepare=True, binary=True).fetchall()
            connection.autocommit = False
            return found
        except BaseException as error:
            pooled.invalidate()
            if not isinstance(error, psycopg.Error):
                raise
            return []
        finally:
            pooled.close()


def _glance(prefix: str) -> bytes:
    def columns(alias: str, table: sa.Table, names: Sequence[str]) -> str:
        return ", ".join(f'{alias}."{name}"{"::text" * isinstance(table.c[name].type, sa.JSON)}' for name in names)

    def value(link: str, kind: str) -> str:
        return f"""(SELECT CASE WHEN length(data) <= {INLINE_LIMIT} THEN data ELSE '' END FROM {prefix}ckpt_values
                    WHERE run_pk = run.pk AND link = {link} AND kind = '{kind}' AND part = 0)"""

    # LATERAL with OFFSET keeps the planner to the index, however few rows it believes there are.
    return f"""
        SELECT {_CLOCK}, {columns("run", tables.runs, RUN_COLUMNS)}, {columns("path", tables.links, LINK_COLUMNS)},
               {value("path.name", "call")},
               CASE WHEN path.depth = 0 THEN {value('path."after" ->> 0', "result")} END
        FROM {prefix}ckpt_runs AS run LEFT JOIN LATERAL (
            WITH RECURSIVE path AS (
                SELECT *, 0 AS depth FROM {prefix}ckpt_links WHERE run_pk = run.pk AND name = $3
                UNION ALL
                SELECT next.*, depth + 1 FROM path, LATERAL (
                    SELECT * FROM {prefix}ckpt_links WHERE run_pk = run.pk AND name = path.successors ->> 0 OFFSET 0
                ) AS next
                WHERE depth < $4 AND path.successors ->> 1 IS NULL AND path.successors ->> 0 NOT LIKE '{JOIN_PREFIX}%'
            ) SELECT * FROM path
        ) AS path ON true
        WHERE run.namespace = $1 AND run.id = $2""".encode()


def _write(prefix: str, updates: tuple[_Shape, ...], inserts: tuple[_Shape, ...]) -> bytes:
    """Each row but the last is locked if it has its version and the one before was. Updating the last decides."""
    numbers = count(2)

    def parameter(table: sa.Table, column: str) -> str:
        return f"${next(numbers)}::{_TYPES.get(type(table.c[column].type), 'text')}"

    checks, writes, passed = [], [], f"abs({_CLOCK} - $1::float8) < {MAX_CLOCK_ERROR}"
    for position, (table, names) in enumerate(updates):
        row = f"pk = {parameter(table, 'pk')}"
        unchanged = f"{row} AND version = {parameter(table, 'version')} AND {passed}"
        changes = ", ".join(["version = version + 1", *(f'"{name}" = {parameter(table, name)}' for name in names)])
        update = f"UPDATE {prefix}{table.name} SET {changes}"
        if position == len(updates) - 1:
            checks.append(f"ok AS ({update} WHERE {unchanged} RETURNING 1)")
        elif names or table is tables.links:
            checks.append(f"c{position} AS (SELECT FROM {prefix}{table.name} WHERE {unchanged} FOR UPDATE)")
            writes.append(f"{update} WHERE {row} AND EXISTS (TABLE ok)")
        else:
            checks.append(f"c{position} AS (SELECT FROM {prefix}{table.name} WHERE {unchanged})")
        passed = f"EXISTS (TABLE c{position})"
    for table, names in inserts:
        given = {name: parameter(table, name) for name in names}
        quoted = ", ".join(f'"{name}"' for name in names)
        insert = f"INSERT INTO {prefix}{table.name} ({quoted}) SELECT {', '.join(given.values())} FROM ok"
        if table is tables.boundaries:
            again = ", ".join(f'"{name}" = excluded."{name}"' for name in names if not table.c[name].primary_key)
            insert += f" ON CONFLICT (run_pk, link, name, part) DO UPDATE SET {again}"
            same = " AND ".join(f"{name} = {given[name]}" for name in ("run_pk", "link", "name"))
            writes.append(f"DELETE FROM {prefix}{table.name} WHERE {same} AND part > 0 AND EXISTS (TABLE ok)")
        writes.append(insert)
    parts = [*checks, *(f"w{position} AS ({write})" for position, write in enumerate(writes))]
    return f"WITH {', '.join(parts)} SELECT {_CLOCK} FROM ok".encode()


_TYPES: dict[type, str] = {
    sa.BigInteger: "int8",
    sa.Integer: "int8",
    sa.Double: "float8",
    sa.Boolean: "bool",
    sa.LargeBinary: "bytea",
    sa.JSON: "json",
}

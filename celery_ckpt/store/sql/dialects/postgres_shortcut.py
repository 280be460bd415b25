"""Implements the fast path on PostgreSQL, with one statement for each read or write."""

import json
from functools import cache, partial
from itertools import count

import sqlalchemy as sa
from typing_extensions import override

from celery_ckpt.model.commands import INLINE_LIMIT
from celery_ckpt.model.formats import Row
from celery_ckpt.model.graph import JOIN_PREFIX
from celery_ckpt.store.backend import Shortcut
from celery_ckpt.store.draft import MAX_CLOCK_ERROR, Draft, Sight
from celery_ckpt.store.sql import shortcut, tables
from celery_ckpt.store.sql.dialects.libpq import StatementRunner

_CLOCK = "date_part('epoch', clock_timestamp())"
_TYPES: dict[type, str] = {
    sa.BigInteger: "int8",
    sa.Integer: "int8",
    sa.Double: "float8",
    sa.Boolean: "bool",
    sa.LargeBinary: "bytea",
    sa.JSON: "json",
}
# A table, and the columns that are written.
_Shape = tuple[sa.Table, tuple[str, ...]]


class PostgresShortcut(Shortcut):
    """The fast path's calls on PostgreSQL. No lock is held between round trips."""

    def __init__(self, runner: StatementRunner, prefix: str, namespace: str) -> None:
        """Build the statements. `prefix` goes before each table's name."""
        self._runner = runner
        self._namespace = namespace
        self._glance = _glance(prefix)
        self._write = cache(partial(_write, prefix))

    @override
    def glance(self, run_id: str, link: str, ahead: int) -> Sight | None:
        found = self._runner.select_one(self._glance, [self._namespace, run_id, link, ahead])
        if found is None:
            return None
        now, exact, run, links = json.loads(found)
        if not exact:
            return None
        sight = shortcut.sight_of(_typed(tables.runs, run), now)
        for row in links or ():
            shortcut.add_link(sight, _typed(tables.links, row), _bytes(row["call"]), _bytes(row["result"]))
        return sight

    @override
    def apply(self, draft: Draft) -> float | None:
        updates, inserts = shortcut.updates_of(draft), shortcut.inserts_of(draft, self._namespace)
        statement = self._write(
            tuple([(update.table, tuple(update.changes)) for update in updates]),
            tuple([(insert.table, tuple(insert.row)) for insert in inserts]),
        )
        values: list[object] = [draft.now()]
        for update in updates:
            values += (update.pk, update.version, *update.changes.values())
        for insert in inserts:
            values += insert.row.values()
        if (now := self._runner.select_one(statement, values)) is None:
            return None
        shortcut.note_versions(draft, updates)
        return float(now)


def _bytes(text: str | None) -> bytes | None:
    return None if text is None else bytes.fromhex(text[2:])


def _typed(table: sa.Table, row: Row) -> Row:
    """Convert a row from JSON, which writes bytes as text and a whole float as an integer."""
    row.update((name, _bytes(row[name])) for name in shortcut.columns_of(table, sa.LargeBinary))
    for name in shortcut.columns_of(table, sa.Double):
        if type(row[name]) is int:
            row[name] = float(row[name])
    return row


def _glance(prefix: str) -> bytes:
    def value(link: str, kind: str) -> str:
        return f"""(SELECT CASE WHEN length(data) <= {INLINE_LIMIT} THEN data ELSE '' END FROM {prefix}ckpt_values
                    WHERE run_pk = run.pk AND link = {link} AND kind = '{kind}' AND part = 0)"""

    # As JSON, which is quicker to take apart than a hundred columns, and is exact under the usual settings.
    # OFFSET and IS NOT DISTINCT FROM keep the planner to the right index, however few rows it believes there are.
    return f"""
        SELECT json_build_array(
            {_CLOCK},
            current_setting('bytea_output') = 'hex' AND current_setting('extra_float_digits')::int > 0,
            run,
            (WITH RECURSIVE path AS (
                SELECT *, 0 AS depth FROM {prefix}ckpt_links WHERE run_pk = run.pk AND name = $3
                UNION ALL
                SELECT next.*, depth + 1 FROM path, LATERAL (
                    SELECT * FROM {prefix}ckpt_links WHERE run_pk = run.pk AND name = path.successors ->> 0 OFFSET 0
                ) AS next
                WHERE depth < $4 AND path.successors ->> 1 IS NULL AND path.successors ->> 0 NOT LIKE '{JOIN_PREFIX}%'
            ) SELECT json_agg(found) FROM (
                SELECT *, {value("path.name", "call")} AS call,
                       CASE WHEN depth = 0 THEN {value('path."after" ->> 0', "result")} END AS result
                FROM path
            ) AS found)
        ) FROM {prefix}ckpt_runs AS run WHERE namespace IS NOT DISTINCT FROM $1 AND id = $2""".encode()


def _write(prefix: str, updates: tuple[_Shape, ...], inserts: tuple[_Shape, ...]) -> bytes:
    """Build the statement that applies a draft if every row still has its version.

    Each row but the last is locked if it has its version and the one before was locked. Updating the last decides.
    """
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

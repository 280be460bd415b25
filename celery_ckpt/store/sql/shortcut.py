"""Converts rows to a cached read, and a draft to rows, for the fast paths of PostgreSQL and SQLite."""

import json
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import sqlalchemy as sa

from celery_ckpt.model.formats import BOUNDARY, EVENT, LINK, Row, differences, state_changes
from celery_ckpt.store.draft import RUN, Draft, Sight
from celery_ckpt.store.sql import rows, tables


class Update(NamedTuple):
    """A change to a row, which applies only if the row still has this version."""

    table: sa.Table
    pk: int
    version: int
    changes: Row


class Insert(NamedTuple):
    """A new row."""

    table: sa.Table
    row: Row


@cache
def columns_of(table: sa.Table, kind: type) -> list[str]:
    """Return the names of a table's columns that have a type."""
    return [column.name for column in table.c if isinstance(column.type, kind)]


def sight_of(row: Row, now: float) -> Sight:
    """Start a cached read from a run's row."""
    return Sight(rows.run_of(row), {}, {}, {RUN: (row["pk"], row["version"])}, now)


def add_link(sight: Sight, row: Row, call: bytes | None, result: bytes | None) -> None:
    """Add a link's row to a cached read. `result` is that of the one link before it.

    A value is None if it is missing, and empty if it is large.
    """
    name = row["name"]
    sight.versions[name] = (row["pk"], row["version"])
    sight.links[name] = LINK.load(row)
    if call is not None:
        sight.values[name, "call"] = call or None
    if result is not None:
        sight.values[row["after"][0], "result"] = result or None


def updates_of(draft: Draft) -> list[Update]:
    """Return a draft's updates. The run's comes first, as its lock does, and is empty if it is only a check."""
    sight, changes = draft.sight, {}
    if draft.record is not sight.record:
        changes = differences(rows.run_row(sight.record), rows.run_row(draft.record))
        changes.update(
            (name, json.dumps(changes[name])) for name in columns_of(tables.runs, sa.JSON) if name in changes
        )
    return [
        _update(tables.runs, sight.versions[RUN], changes),
        *(
            _update(tables.links, sight.versions[name], state_changes(sight.links[name], link))
            for name, link in draft.saved.items()
        ),
    ]


def _update(table: sa.Table, version: tuple[int, int], changes: Row) -> Update:
    return Update(table, *version, changes)


def inserts_of(draft: Draft, namespace: str) -> list[Insert]:
    """Return a draft's new rows. A boundary's row takes the place of all parts of an earlier one."""
    run = {"run_pk": draft.sight.versions[RUN][0]}
    counted = [*draft.counted, *rows.count_changes(draft.sight.record, draft.record)]
    return [
        *(
            Insert(tables.values, run | {"link": link, "kind": kind, "part": 0, "data": data})
            for (link, kind), data in draft.added.items()
        ),
        *(Insert(tables.boundaries, run | BOUNDARY.dump(one) | {"part": 0}) for one in draft.kept.values()),
        *(
            Insert(tables.events, run | _given(EVENT.dump(event) | {"revision": revision, "token": token}))
            for revision, event, token in draft.logged
        ),
        *(Insert(tables.counts, {"namespace": namespace, "name": name, "amount": n}) for name, n in counted),
    ]


def note_versions(draft: Draft, updates: Sequence[Update]) -> None:
    """Bring the cached versions up to date after a write."""
    for name, update in zip((RUN, *draft.saved), updates, strict=True):
        if update.changes or name != RUN:
            draft.sight.versions[name] = (update.pk, update.version + 1)


def _given(row: Row) -> Row:
    return {name: value for name, value in row.items() if value is not None}

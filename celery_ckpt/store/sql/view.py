"""Reads and writes one run's rows inside a transaction."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import sqlalchemy as sa
from typing_extensions import override

from celery_ckpt.model.boundaries import Boundary, BoundaryKey, BoundaryKind
from celery_ckpt.model.formats import BOUNDARY, EVENT, LINK, Row, differences, state_changes
from celery_ckpt.model.records import Event, Link, RunRecord, ValueKey
from celery_ckpt.store.backend import batches
from celery_ckpt.store.sql import rows, tables
from celery_ckpt.store.sql.dialects.base import Database
from celery_ckpt.store.sql.tables import events, links, runs, values
from celery_ckpt.store.view import RunView

# Built once: making a statement costs more than running it.
_RUN: sa.BindParameter[int] = sa.bindparam("run")
_NAMES: sa.BindParameter[list[str]] = sa.bindparam("names", expanding=True)
_SAVE_RUN = runs.update().where(runs.c.pk == _RUN)
_ALL_LINKS = sa.select(links).where(links.c.run_pk == _RUN)
_ORDER = sa.select(links.c.name).where(links.c.run_pk == _RUN).order_by(links.c.position)
_LINKS = _ALL_LINKS.where(links.c.name.in_(_NAMES))
_LOCKED_LINKS = _LINKS.with_for_update()
_UNBLOCK = links.update().where(links.c.run_pk == _RUN, links.c.name.in_(_NAMES)).values(blockers=links.c.blockers - 1)
_UNBLOCKED = _LINKS.where(links.c.blockers == 0).order_by(links.c.position)
_THE_LINK = (links.c.run_pk == _RUN, links.c.name == sa.bindparam("link"))
_SAVE_LINK = links.update().where(*_THE_LINK)
_DROP_LINK = links.delete().where(*_THE_LINK)
_TASK_ID = sa.select(links.c.task_id).where(*_THE_LINK)
_OF_LINKS = (values.c.run_pk == _RUN, values.c.link.in_(_NAMES))
_WANTED = sa.or_(
    sa.and_(values.c.kind == "result", values.c.link.in_(sa.bindparam("results", expanding=True))),
    sa.and_(values.c.kind != "result", values.c.link.in_(sa.bindparam("calls", expanding=True))),
)
_VALUES = sa.select(values.c.link, values.c.kind, values.c.data).where(*_OF_LINKS, _WANTED).order_by(values.c.part)
_SMALL = sa.case((sa.func.length(values.c.data) <= sa.bindparam("limit"), values.c.data))
_SMALL_VALUES = sa.select(values.c.link, values.c.kind, _SMALL).where(*_OF_LINKS, _WANTED, values.c.part == 0)
_DROP_VALUES = values.delete().where(*_OF_LINKS, values.c.kind == sa.bindparam("its_kind"))
_IN_RANGE = events.c.revision.between(sa.bindparam("first"), sa.bindparam("last"))
_EVENTS = sa.select(events).where(events.c.run_pk == _RUN, _IN_RANGE).order_by(events.c.revision)
_COUNT = tables.counts.insert()
_ENDING = sa.select(events.c.action).where(events.c.run_pk == _RUN, events.c.token == sa.bindparam("its_token"))
_BOUNDARY_FIELDS = [name for name in BOUNDARY.names if name != "data"]
_BOUNDARY_COLUMNS = [tables.boundaries.c[name] for name in _BOUNDARY_FIELDS]
_NAMED_BOUNDARIES = (
    tables.boundaries.c.run_pk == sa.bindparam("run"),
    tables.boundaries.c.link == sa.bindparam("its_link"),
    tables.boundaries.c.name.in_(sa.bindparam("names", expanding=True)),
)
_BOUNDARIES = (
    sa.select(*_BOUNDARY_COLUMNS, tables.boundaries.c.data).where(*_NAMED_BOUNDARIES).order_by(tables.boundaries.c.part)
)
_DROP_BOUNDARIES = tables.boundaries.delete().where(*_NAMED_BOUNDARIES)
_ADD_BOUNDARY = tables.boundaries.insert()


class SqlRunView(RunView):
    """A view on SQL. For a write, the run's row is locked, which puts all changes to its links in one order."""

    def __init__(self, database: Database, connection: sa.Connection, row: sa.RowMapping, *, write: bool) -> None:
        self.record = rows.run_of(row)
        self._database = database
        self._connection = connection
        self._pk = row["pk"]
        self._namespace = row["namespace"]
        self._write = write
        self._task_ids: dict[str, str] = {}

    @override
    def now(self) -> float:
        return self._database.now(self._connection)

    @override
    def links(self, names: Collection[str] | None) -> list[Link]:
        if names is None:
            found = self._rows(_ALL_LINKS)
        else:
            query = _LOCKED_LINKS if self._write else _LINKS
            found = [row for some in batches(names) for row in self._rows(query, names=some)]
        self._task_ids.update((row["name"], row["task_id"]) for row in found)
        return [LINK.load(row) for row in sorted(found, key=lambda row: row["position"])]

    @override
    def names(self) -> list[str]:
        return list(self._connection.execute(_ORDER, {"run": self._pk}).scalars().all())

    @override
    def values(self, keys: Collection[ValueKey], limit: int | None = None) -> dict[ValueKey, bytes | None]:
        parts: dict[ValueKey, list[bytes]] = defaultdict(list)
        for some in map(set, batches(dict.fromkeys(keys))):
            which = {
                "run": self._pk,
                "names": list({link for link, _ in some}),
                "results": [link for link, kind in some if kind == "result"],
                "calls": [link for link, kind in some if kind != "result"],
                "limit": limit,
            }
            for row in self._connection.execute(_VALUES if limit is None else _SMALL_VALUES, which):
                if (row[0], row[1]) in some:
                    parts[row[0], row[1]].append(row[2])
        return {key: None if found[0] is None else b"".join(found) for key, found in parts.items()}

    @override
    def boundaries(self, keys: Collection[BoundaryKey]) -> dict[BoundaryKey, Boundary]:
        return _read_boundaries(self._connection, self._pk, keys)

    @override
    def list_boundaries(self, links: Collection[str] | None, kinds: Collection[BoundaryKind]) -> list[Boundary]:
        return _list_boundaries(self._connection, self._pk, links, kinds)

    @override
    def save_boundaries(self, changed: Mapping[BoundaryKey, Boundary | None]) -> None:
        _save_boundaries(self._connection, self._pk, changed)

    @override
    def task_id(self, link: str) -> str:
        if link not in self._task_ids:
            self._task_ids[link] = next((row["task_id"] for row in self._rows(_TASK_ID, link=link)), "")
        return self._task_ids[link]

    @override
    def events(self, revisions: range) -> list[Event]:
        return [EVENT.load(row) for row in self._rows(_EVENTS, first=revisions.start, last=revisions.stop - 1)]

    @override
    def ending_of(self, token: str) -> str | None:
        return next((row["action"] for row in self._rows(_ENDING, its_token=token)), None)

    @override
    def unblock(self, names: Sequence[str]) -> list[Link]:
        ready: list[Link] = []
        for some in batches(names):
            self._execute(_UNBLOCK, names=some)
            ready += map(LINK.load, self._rows(_UNBLOCKED, names=some))
        return ready

    @override
    def add_links(self, added: Sequence[Link]) -> None:
        owner = {"run_pk": self._pk, "namespace": self._namespace}
        for some in batches(enumerate(added, self.record.size)):
            new = [LINK.dump(link) | owner | {"position": position} for position, link in some]
            self._database.insert_many(self._connection, links, new)

    @override
    def save_link(self, before: Link, after: Link | None) -> None:
        if after is None:
            self._execute(_DROP_LINK, link=before.name)
        elif changed := state_changes(before, after):
            self._task_ids[after.name] = after.task_id
            self._execute(_SAVE_LINK, link=before.name, **changed)

    @override
    def value_keys(self) -> list[ValueKey]:
        query = sa.select(values.c.link, values.c.kind).filter_by(run_pk=self._pk, part=0)
        return [(row.link, row.kind) for row in self._connection.execute(query)]

    @override
    def add_values(self, added: Mapping[ValueKey, bytes]) -> None:
        small = []
        for (link, kind), data in added.items():
            key = {"run_pk": self._pk, "link": link, "kind": kind}
            if len(data) <= 4096:
                small.append(key | {"part": 0, "data": data})
                continue
            for part in rows.split_parts(data):
                self._connection.execute(values.insert(), key | part)
        for some in batches(small):
            self._database.insert_many(self._connection, values, some)

    @override
    def drop_values(self, keys: Collection[ValueKey]) -> None:
        for kind in {kind for _, kind in keys}:
            for some in batches(link for link, its_kind in keys if its_kind == kind):
                self._execute(_DROP_VALUES, names=some, its_kind=kind)

    @override
    def save_run(self, after: RunRecord) -> None:
        if changed := differences(rows.run_row(self.record), rows.run_row(after)):
            self._execute(_SAVE_RUN, **changed)
        for name, amount in rows.count_changes(self.record, after):
            self.count(name, amount)
        self.record = after

    @override
    def count(self, name: str, amount: int) -> None:
        self._connection.execute(_COUNT, {"namespace": self._namespace, "name": name, "amount": amount})

    @override
    def log(self, event: Event, token: str | None = None) -> None:
        key = {"run_pk": self._pk, "revision": self.record.revision, "token": token}
        self._connection.execute(events.insert(), EVENT.dump(event) | key)

    @override
    def log_all(self, history: Sequence[Event]) -> None:
        for some in batches(enumerate(history, 1)):
            added = [EVENT.dump(event) | {"run_pk": self._pk, "revision": revision} for revision, event in some]
            self._connection.execute(events.insert(), added)

    @override
    def erase(self, tombstone: RunRecord | None) -> None:
        for table in (links, values, tables.boundaries, events):
            self._connection.execute(table.delete().filter_by(run_pk=self._pk))
        if tombstone is None:
            self._connection.execute(runs.delete().filter_by(pk=self._pk))
        else:
            self.save_run(tombstone)

    def _execute(self, statement: sa.Executable, **parameters: object) -> None:
        self._connection.execute(statement, {"run": self._pk, **parameters})

    def _rows(self, query: sa.Executable, **parameters: object) -> list[sa.RowMapping]:
        return list(self._connection.execute(query, {"run": self._pk, **parameters}).mappings())


def _read_boundaries(connection: sa.Connection, run: int, keys: Collection[BoundaryKey]) -> dict[BoundaryKey, Boundary]:
    found: dict[BoundaryKey, list[Boundary]] = defaultdict(list)
    for which in _batches_by_link(run, keys):
        for row in connection.execute(_BOUNDARIES, which).mappings():
            found[row["link"], row["name"]].append(BOUNDARY.load(row))
    return {
        key: replace(first, data=first.data and b"".join(part.data or b"" for part in (first, *rest)))
        for key, (first, *rest) in found.items()
    }


def _list_boundaries(
    connection: sa.Connection, run: int, links: Collection[str] | None, kinds: Collection[BoundaryKind]
) -> list[Boundary]:
    query = sa.select(*_BOUNDARY_COLUMNS).filter_by(run_pk=run, part=0).where(tables.boundaries.c.kind.in_(kinds))
    queries = [query] if links is None else [query.where(tables.boundaries.c.link.in_(some)) for some in batches(links)]
    return [BOUNDARY.load(row) for query in queries for row in connection.execute(query).mappings()]


def _save_boundaries(connection: sa.Connection, run: int, changed: Mapping[BoundaryKey, Boundary | None]) -> None:
    for which in _batches_by_link(run, changed):
        connection.execute(_DROP_BOUNDARIES, which)
    for boundary in filter(None, changed.values()):
        row = BOUNDARY.dump(boundary) | {"run_pk": run}
        for part in rows.split_parts(boundary.data):
            connection.execute(_ADD_BOUNDARY, row | part)


def _batches_by_link(run: int, keys: Collection[BoundaryKey]) -> Iterator[Row]:
    names = defaultdict(list)
    for link, name in keys:
        names[link].append(name)
    for link, its_names in names.items():
        for some in batches(its_names):
            yield {"run": run, "its_link": link, "names": some}

"""Reads one run's rows inside a transaction."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import ClassVar

import sqlalchemy as sa
from typing_extensions import override

from celery_ckpt.model.boundaries import OTHER_KINDS, WRITES, Boundary, BoundaryKey, BoundaryKind
from celery_ckpt.model.formats import BOUNDARY, EVENT, RESTORE_MARK, Row
from celery_ckpt.model.records import Event, Link, RestoreMark, RunRecord, ValueKey
from celery_ckpt.model.states import LinkListing
from celery_ckpt.store.backend import batches, check_usable, unknown_run
from celery_ckpt.store.sql import rows, tables
from celery_ckpt.store.sql.dialects.base import Database
from celery_ckpt.store.sql.tables import events, links, restores, runs, values
from celery_ckpt.store.view import RunView

# Built once: making a statement costs more than running it.
RUN: sa.BindParameter[int] = sa.bindparam("run")
NAMES: sa.BindParameter[list[str]] = sa.bindparam("names", expanding=True)
# Unlike =, this keeps PostgreSQL from reading a whole namespace by another index while it believes the table empty.
IN_NAMESPACE = runs.c.namespace.is_not_distinct_from(sa.bindparam("ns"))
RUN_BY_ID = sa.select(runs).where(IN_NAMESPACE, runs.c.id == sa.bindparam("run_id"))
MARK = sa.select(restores.c.at, restores.c.who, restores.c.is_set).where(restores.c.namespace == sa.bindparam("ns"))
ALL_LINKS = sa.select(links).where(links.c.run_pk == RUN)
NAMED_BOUNDARIES = (
    tables.boundaries.c.run_pk == RUN,
    tables.boundaries.c.link == sa.bindparam("its_link"),
    tables.boundaries.c.name.in_(NAMES),
)
_LOCKED_RUN = RUN_BY_ID.with_for_update()
_ORDER = sa.select(links.c.name).where(links.c.run_pk == RUN).order_by(links.c.position)
_LINKS = ALL_LINKS.where(links.c.name.in_(NAMES))
_LOCKED_LINKS = _LINKS.with_for_update()
_FINGERPRINTED = ALL_LINKS.where(links.c.fingerprint.is_not(None))
_TASK_ID = sa.select(links.c.task_id).where(links.c.run_pk == RUN, links.c.name == sa.bindparam("link"))
_OF_LINKS = (values.c.run_pk == RUN, values.c.link.in_(NAMES))
_WANTED = sa.or_(
    sa.and_(values.c.kind == "result", values.c.link.in_(sa.bindparam("results", expanding=True))),
    sa.and_(values.c.kind != "result", values.c.link.in_(sa.bindparam("calls", expanding=True))),
)
_SMALL = sa.case((sa.func.length(values.c.data) <= sa.bindparam("limit"), values.c.data))
_VALUES = sa.select(values.c.link, values.c.kind, _SMALL).where(*_OF_LINKS, _WANTED).order_by(values.c.part)
_IN_RANGE = events.c.revision.between(sa.bindparam("first"), sa.bindparam("last"))
_EVENTS = sa.select(events).where(events.c.run_pk == RUN, _IN_RANGE).order_by(events.c.revision)
_ENDING = sa.select(events.c.action).where(events.c.run_pk == RUN, events.c.token == sa.bindparam("its_token"))
_BOUNDARY_COLUMNS = [tables.boundaries.c[name] for name in BOUNDARY.names if name != "data"]
_DATA = tables.boundaries.c.data
_SMALL_DATA = sa.case((sa.func.length(_DATA) <= sa.bindparam("limit"), _DATA)).label("data")
_BOUNDARIES = sa.select(*_BOUNDARY_COLUMNS, _SMALL_DATA).where(*NAMED_BOUNDARIES).order_by(tables.boundaries.c.part)
_NO_LIMIT = 1 << 30


class SqlRunView(RunView):
    """A view on SQL."""

    locks: ClassVar[bool] = False

    def __init__(
        self, database: Database, connection: sa.Connection, namespace: str, run_id: str, pruned: bool
    ) -> None:
        """Read the run's record. `pruned` is as in `check_usable`."""
        found = connection.execute(_LOCKED_RUN if self.locks else RUN_BY_ID, {"ns": namespace, "run_id": run_id})
        if (row := found.mappings().first()) is None:
            raise unknown_run(run_id, database.label, namespace)
        self.record = rows.run_of(row)
        check_usable(self.record, write=self.locks, pruned=pruned)
        self._database = database
        self._connection = connection
        self._pk = row["pk"]
        self._namespace = namespace
        self._task_ids: dict[str, str] = {}

    @override
    def now(self) -> float:
        return self._database.now(self._connection)

    @override
    def latest_record(self) -> RunRecord:
        return self.record

    @override
    def links(self, names: Collection[str] | None) -> list[Link]:
        if names is None:
            return self._loaded(self._rows(ALL_LINKS))
        query = _LOCKED_LINKS if self.locks else _LINKS
        return self._loaded(row for some in batches(names) for row in self._rows(query, names=some))

    @override
    def fingerprinted(self) -> list[Link]:
        return self._loaded(self._rows(_FINGERPRINTED))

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
                "limit": _NO_LIMIT if limit is None else limit,
            }
            for row in self._connection.execute(_VALUES, which):
                if (row[0], row[1]) in some:
                    parts[row[0], row[1]].append(row[2])
        joined = {key: None if None in found else b"".join(found) for key, found in parts.items()}
        return {key: None if data and limit is not None and len(data) > limit else data for key, data in joined.items()}

    @override
    def boundaries(self, keys: Collection[BoundaryKey], limit: int | None = None) -> dict[BoundaryKey, Boundary]:
        limit = _NO_LIMIT if limit is None else limit
        return joined_boundaries(
            row for which in batches_by_link(keys) for row in self._rows(_BOUNDARIES, limit=limit, **which)
        )

    @override
    def listed(self, listing: LinkListing, limit: int, *, last: bool = False) -> list[str]:
        query = sa.select(links.c.name).where(links.c.run_pk == RUN, tables.HAS_TASK, _is_listed(listing))
        return [
            row["name"]
            for row in self._rows(query.order_by(links.c.position.desc() if last else links.c.position).limit(limit))
        ]

    @override
    def boundary_keys(self, link: str | None, limit: int, *, writes: bool) -> list[BoundaryKey]:
        columns = tables.boundaries.c
        query = sa.select(columns.link, columns.name).filter_by(run_pk=self._pk, part=0)
        query = query.where(columns.kind.in_(WRITES if writes else OTHER_KINDS)).order_by(columns.link, columns.name)
        found = self._rows((query if link is None else query.where(columns.link == link)).limit(limit))
        return [(row["link"], row["name"]) for row in found]

    @override
    def events_of(self, link: str, offset: int, limit: int) -> list[Event]:
        query = sa.select(events).filter_by(run_pk=self._pk, link=link).order_by(events.c.revision.desc())
        return [EVENT.load(row) for row in self._rows(query.offset(offset).limit(limit))]

    @override
    def list_boundaries(self, links: Collection[str] | None, kinds: Collection[BoundaryKind]) -> list[Boundary]:
        columns = tables.boundaries.c
        query = sa.select(*_BOUNDARY_COLUMNS).filter_by(run_pk=self._pk, part=0).where(columns.kind.in_(kinds))
        queries = [query] if links is None else [query.where(columns.link.in_(some)) for some in batches(links)]
        return [BOUNDARY.load(row) for query in queries for row in self._connection.execute(query).mappings()]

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
    def value_keys(self) -> list[ValueKey]:
        query = sa.select(values.c.link, values.c.kind).filter_by(run_pk=self._pk, part=0)
        return [(row.link, row.kind) for row in self._connection.execute(query)]

    def _loaded(self, found: Iterable[sa.RowMapping]) -> list[Link]:
        loaded = [rows.link_of(self.record.id, row) for row in sorted(found, key=lambda row: row["position"])]
        self._task_ids.update((link.name, link.task_id) for link in loaded)
        return loaded

    def _rows(self, query: sa.Executable, **parameters: object) -> list[sa.RowMapping]:
        return list(self._connection.execute(query, {"run": self._pk, **parameters}).mappings())


def _is_listed(listing: LinkListing) -> sa.ColumnElement[bool]:
    if listing == "TOLERATED":
        return links.c.state.in_(("FAILURE", "IGNORED")) & links.c.ended_member.is_not(None)
    in_state = links.c.state == listing
    return in_state & links.c.ended_member.is_(None) if listing in ("FAILURE", "IGNORED") else in_state


def read_mark(connection: sa.Connection, namespace: str) -> RestoreMark:
    """Return a namespace's restore mark."""
    return RESTORE_MARK.load(connection.execute(MARK, {"ns": namespace}).mappings().first() or {})


def joined_boundaries(parts: Iterable[sa.RowMapping]) -> dict[BoundaryKey, Boundary]:
    """Build boundaries from their rows, which are in the order of their parts."""
    found: dict[BoundaryKey, list[Boundary]] = defaultdict(list)
    for row in parts:
        found[row["link"], row["name"]].append(BOUNDARY.load(row))
    return {
        key: replace(first, data=first.data and b"".join(part.data or b"" for part in (first, *rest)))
        for key, (first, *rest) in found.items()
    }


def batches_by_link(keys: Collection[BoundaryKey]) -> Iterator[Row]:
    """Yield the parameters of `NAMED_BOUNDARIES` that together pick these keys."""
    names = defaultdict(list)
    for link, name in keys:
        names[link].append(name)
    for link, its_names in names.items():
        for some in batches(its_names):
            yield {"its_link": link, "names": some}

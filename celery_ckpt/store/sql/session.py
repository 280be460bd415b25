"""One transaction's view of the store, and of one run in it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from celery_ckpt.model.records import Event, Link, RunRecord, ValueKind
from celery_ckpt.model.requests import INLINE_LIMIT, Change, Dispatch, Inputs
from celery_ckpt.model.transitions import Moment, is_due, revised
from celery_ckpt.store.protocol import unknown_run
from celery_ckpt.store.sql import rows
from celery_ckpt.store.sql.database import Database
from celery_ckpt.store.sql.tables import events, links, runs, values

# Built once: making a statement costs more than running it.
_RUN = sa.select(runs).where(runs.c.namespace == sa.bindparam("ns"), runs.c.id == sa.bindparam("run_id"))
_LOCKED_RUN = _RUN.with_for_update()
_SAVE_RUN = runs.update().where(runs.c.pk == sa.bindparam("run"))
_ALL_LINKS = sa.select(links).where(links.c.run_pk == sa.bindparam("run"))
_LINKS = _ALL_LINKS.where(links.c.name.in_(sa.bindparam("names", expanding=True)))
_LOCKED_LINKS = _LINKS.with_for_update()
_THE_LINK = (links.c.run_pk == sa.bindparam("run"), links.c.name == sa.bindparam("link"))
_SAVE_LINK = links.update().where(*_THE_LINK)
_TASK_ID = sa.select(links.c.task_id).where(*_THE_LINK)
_SOME_VALUES = (
    values.c.run_pk == sa.bindparam("run"),
    values.c.link.in_(sa.bindparam("names", expanding=True)),
    values.c.kind.in_(sa.bindparam("kinds", expanding=True)),
)
_VALUES = sa.select(values.c.link, values.c.kind, values.c.data).where(*_SOME_VALUES)
_SMALL = sa.case((sa.func.length(values.c.data) <= INLINE_LIMIT, values.c.data))
_SMALL_VALUES = sa.select(values.c.link, values.c.kind, _SMALL).where(*_SOME_VALUES)
_DROP_VALUES = values.delete().where(*_SOME_VALUES)


@dataclass(frozen=True)
class Session:
    database: Database
    connection: sa.Connection
    namespace: str

    def now(self) -> float:
        return float(self.connection.execute(self.database.clock).scalar_one())

    def run(self, run_id: str, *, lock: bool = False) -> "RunSession":
        """Every change to a link's state locks its run first, which puts them all in one order."""
        found = self.connection.execute(_LOCKED_RUN if lock else _RUN, {"ns": self.namespace, "run_id": run_id})
        row = found.mappings().first()
        if row is None:
            raise unknown_run(run_id, self.database.label, self.namespace)
        return RunSession(self.connection, row["pk"], rows.run_of(row))


@dataclass
class RunSession:
    connection: sa.Connection
    pk: int
    record: RunRecord

    def execute(self, statement: sa.Executable, **parameters: Any) -> "sa.CursorResult[*tuple[Any, ...]]":
        return self.connection.execute(statement, {"run": self.pk, **parameters})

    def links(self, names: Collection[str] | None, *, lock: bool = False) -> list[Link]:
        if names is None:
            found = list(self.execute(_ALL_LINKS).mappings())
        else:
            query = _LOCKED_LINKS if lock else _LINKS
            found = [row for some in rows.batches(names) for row in self.execute(query, names=some).mappings()]
        return [rows.link_of(row) for row in sorted(found, key=lambda row: row["position"])]

    def values(
        self, names: Iterable[str], kinds: Sequence[ValueKind], *, small_only: bool = False
    ) -> dict[tuple[str, ValueKind], Any]:
        """With `small_only`, a large value comes back as None."""
        query = _SMALL_VALUES if small_only else _VALUES
        return {
            (link, kind): data
            for some in rows.batches(names)
            for link, kind, data in self.execute(query, names=some, kinds=kinds)
        }

    def add_value(self, link: str, kind: ValueKind, data: bytes) -> None:
        self.connection.execute(values.insert(), {"run_pk": self.pk, "link": link, "kind": kind, "data": data})

    def set_values(self, changed: Mapping[tuple[str, ValueKind], bytes | None]) -> None:
        for kind in {kind for _, kind in changed}:
            for some in rows.batches(link for link, its_kind in changed if its_kind == kind):
                self.execute(_DROP_VALUES, names=some, kinds=[kind])
        for (link, kind), data in changed.items():
            if data is not None:
                self.add_value(link, kind, data)

    def inputs(self, link: Link, *, small_only: bool = False) -> list[Any]:
        """The link's call, then the results that it receives. A value that is missing reads as empty."""
        own = self.values([link.name], ["call", "retry"], small_only=small_only)
        if (link.name, "retry") in own:
            return [own[link.name, "retry"]]
        sources = () if link.immutable else link.after
        results = self.values(sources, ["result"], small_only=small_only)
        return [own.get((link.name, "call"), b""), *(results.get((name, "result"), b"") for name in sources)]

    def dispatch(self, link: Link, now: float) -> Dispatch:
        found = self.inputs(link, small_only=True)
        fits = None not in found and sum(map(len, found)) <= INLINE_LIMIT
        return Dispatch(
            run_id=self.record.id,
            link=link,
            inputs=Inputs(found[0], tuple(found[1:])) if fits else None,
            root_id=self.record.root_id,
            parent_id=self.execute(_TASK_ID, link=link.after[-1]).scalar() if link.after else None,
            stamp=now,
        )

    def change(self, candidates: Iterable[Link], now: float) -> Change:
        return Change(self.record, tuple(self.dispatch(link, now) for link in candidates if is_due(link, now)))

    def save_link(self, before: Link, after: Link) -> None:
        if changed := rows.changes(rows.link_row(before), rows.link_row(after)):
            self.execute(_SAVE_LINK, link=before.name, **changed)

    def save_run(self, after: RunRecord) -> None:
        if changed := rows.changes(rows.run_row(self.record), rows.run_row(after)):
            self.execute(_SAVE_RUN, **changed)
        self.record = after

    def revise(self, moves: Sequence[tuple[Link, Link]], at: Moment, **changed: Any) -> None:
        for before, after in moves:
            self.save_link(before, after)
        self.save_run(revised(replace(self.record, **changed), moves, at))

    def log(self, event: Event, token: str | None = None) -> None:
        """Explain the current revision."""
        row = rows.event_row(replace(event, at=self.record.updated_at))
        self.connection.execute(
            events.insert(), row | {"run_pk": self.pk, "revision": self.record.revision, "token": token}
        )

"""Implements the backend on SQL."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import TypeVar

import sqlalchemy as sa
from typing_extensions import override

from celery_ckpt.model.commands import Search
from celery_ckpt.model.formats import LANE, LINK, RESTORE_MARK, state_changes
from celery_ckpt.model.records import Lane, Link, Listing, RestoreMark, RunRecord, Shelf
from celery_ckpt.settings import Settings
from celery_ckpt.store.backend import (
    PULSE_SLOTS,
    Backend,
    Hazard,
    LinkKey,
    LinkUpdate,
    Shortcut,
    Timer,
    batches,
    check_usable,
    unknown_run,
)
from celery_ckpt.store.sql import listings, rows, schema
from celery_ckpt.store.sql.dialects.base import RolledBack
from celery_ckpt.store.sql.dialects.urls import database_of
from celery_ckpt.store.sql.tables import counts, lanes, links, pulses, restores, runs, tasks
from celery_ckpt.store.sql.view import SqlRunView
from celery_ckpt.store.view import RunView

T = TypeVar("T")

# Unlike =, this keeps PostgreSQL from reading a whole namespace by another index while it believes the table empty.
_IN_NAMESPACE = runs.c.namespace.is_not_distinct_from(sa.bindparam("ns"))
_RUN = sa.select(runs).where(_IN_NAMESPACE, runs.c.id == sa.bindparam("run_id"))
_LOCKED_RUN = _RUN.with_for_update()
_WITH_RUN_ID = sa.select(links, runs.c.id).join(runs, runs.c.pk == links.c.run_pk).where(listings.WRITABLE)
_CANDIDATES = _WITH_RUN_ID.where(
    _IN_NAMESPACE,
    runs.c.id.in_(sa.bindparam("ids", expanding=True)),
    links.c.name.in_(sa.bindparam("names", expanding=True)),
)
# By key and with no join: MariaDB would lock the run's row too, and InnoDB the entries of another index.
_BY_PK = links.c.pk.in_(sa.bindparam("pks", expanding=True))
_LOCK_FREE_LINKS = sa.select(links).where(_BY_PK).with_for_update(skip_locked=True)
_SAVE_LINKS = links.update().where(_BY_PK)
# Format 1 has the slots below PULSE_SLOTS, and they tell its workers apart.
_PULSE = sa.select(pulses.c.at).where(pulses.c.slot == sa.bindparam("own_slot") + PULSE_SLOTS)
_LANE_NAMES = sa.select(lanes.c.name).where(lanes.c.namespace == sa.bindparam("ns"))
_MARK = sa.select(restores.c.at, restores.c.who, restores.c.is_set).where(restores.c.namespace == sa.bindparam("ns"))


class SqlBackend(Backend):
    """A backend whose write transactions lock the run's row."""

    def __init__(self, settings: Settings) -> None:
        self.database = database_of(settings)
        self._namespace = settings.namespace
        self._migrate = settings.auto_migrate
        self._identity: str | None = None

    @override
    def identity(self) -> str:
        self._identity = self._identity or schema.prepare(self.database, migrate=self._migrate)
        return self._identity

    @override
    def upgrade(self) -> str:
        schema.prepare(self.database, migrate=True)
        return schema.HEAD

    @override
    def upgrade_script(self) -> str:
        return schema.script(self.database)

    @override
    def close(self) -> None:
        self.database.close()

    @override
    def now(self) -> float:
        with self._transaction(write=False) as connection:
            return self.database.now(connection)

    @override
    def pulse(self, slot: int, last: float) -> float | None:
        self.database.free_frozen_locks()
        with self._transaction(write=True) as connection:
            while (found := connection.scalar(_PULSE.with_for_update(), {"own_slot": slot})) is None:
                connection.execute(self.database.insert_if_absent(pulses), {"slot": slot + PULSE_SLOTS, "at": 0.0})
            if found < last:
                return None
            at = max(self.database.now(connection), float(found) + 1e-6)
            connection.execute(pulses.update().filter_by(slot=slot + PULSE_SLOTS), {"at": at})
            return at

    @override
    def pulsed_at(self, slot: int) -> float:
        with self._transaction(write=False) as connection:
            return connection.scalar(_PULSE, {"own_slot": slot}) or 0.0

    @override
    def format_1_pulse(self) -> object:
        with self._transaction(write=False) as connection:
            return connection.scalar(sa.select(sa.func.max(pulses.c.at)).where(pulses.c.slot < PULSE_SLOTS))

    @override
    def restore_mark(self) -> RestoreMark:
        with self._transaction(write=False) as connection:
            return RESTORE_MARK.load(connection.execute(_MARK, {"ns": self._namespace}).mappings().first() or {})

    @override
    def change_restore_mark(self, change: Callable[[RestoreMark, float], RestoreMark | None]) -> bool:
        with self._transaction(write=True) as connection:
            unset = RESTORE_MARK.dump(RestoreMark()) | {"namespace": self._namespace}
            connection.execute(self.database.insert_if_absent(restores), unset)
            found = connection.execute(_MARK.with_for_update(), {"ns": self._namespace}).mappings().one()
            if changed := change(RESTORE_MARK.load(found), self.database.now(connection)):
                connection.execute(restores.update().filter_by(namespace=self._namespace), RESTORE_MARK.dump(changed))
            return changed is not None

    @override
    def limit_waiting(self, seconds: float) -> None:
        self.database.lock_timeout = seconds

    @override
    def create_run(self, record: Callable[[float], RunRecord], work: Callable[[RunView], T]) -> T | None:
        def create(connection: sa.Connection) -> T | None:
            new = record(self.database.now(connection))
            insert = self.database.insert_if_absent(runs).execution_options(preserve_rowcount=True)
            if not connection.execute(insert, rows.run_row(new) | {"namespace": self._namespace}).rowcount:
                return None
            return work(self._view(connection, new.id, True, True))

        return self._retry_if_rolled_back(create, write=True)

    @override
    def on_run(
        self,
        run_id: str,
        work: Callable[[RunView], T],
        *,
        write: bool,
        first: Collection[str] | None = (),
        pruned: bool = False,
    ) -> T:
        return self._retry_if_rolled_back(
            lambda connection: work(self._view(connection, run_id, write, pruned)), write=write
        )

    @override
    def shortcut(self) -> Shortcut | None:
        self.identity()
        return self.database.shortcut

    @override
    def records(self, ids: Collection[str]) -> list[RunRecord]:
        found: list[RunRecord] = []
        for some in batches(ids):
            with self._transaction(write=False) as connection:
                query = sa.select(runs).where(_IN_NAMESPACE, runs.c.id.in_(some))
                found += map(rows.run_of, connection.execute(query, {"ns": self._namespace}).mappings())
        return found

    @override
    def update_links(self, keys: Collection[LinkKey], change: LinkUpdate) -> list[tuple[LinkKey, Link]]:
        touched: dict[LinkKey, Link] = {}
        for some in batches(keys):
            with self._transaction(write=True) as connection:
                touched |= self._update_links(connection, set(some), change)
        return [(key, touched[key]) for key in keys if key in touched]

    @override
    def expired(self, timer: Timer, limit: int) -> list[tuple[LinkKey, Link]]:
        with self._transaction(write=False) as connection:
            run_out = links.c[timer] <= self.database.now(connection)
            query = _WITH_RUN_ID.where(links.c.namespace == self._namespace, run_out).order_by(links.c[timer])
            found = connection.execute(query.limit(limit)).mappings()
            return [((row["id"], row["name"]), LINK.load(row)) for row in found]

    @override
    def overdue(self, lane: str, sent_before: float | None, limit: int) -> list[LinkKey]:
        with self._transaction(write=False) as connection:
            query = _WITH_RUN_ID.with_only_columns(runs.c.id, links.c.name).where(*self._overdue(connection, lane))
            if sent_before is not None:
                query = query.where(links.c.sent_at < sent_before)
            return [(row.id, row.name) for row in connection.execute(query.order_by(links.c.resend_at).limit(limit))]

    @override
    def overdue_lanes(self) -> list[Lane]:
        with self._transaction(write=False) as connection:
            one = sa.select(links.c.pk).where(*self._overdue(connection, lanes.c.name)).limit(1).scalar_subquery()
            query = sa.select(lanes).where(lanes.c.namespace == self._namespace, one.is_not(None))
            return [LANE.load(row) for row in connection.execute(query).mappings()]

    @override
    def add_lanes(self, names: Iterable[str]) -> None:
        # Read first, because an insert would wait for whoever is changing a lane that exists.
        with self._transaction(write=False) as connection:
            known = set(connection.scalars(_LANE_NAMES, {"ns": self._namespace}))
        for name in set(names) - known:
            with self._transaction(write=True) as connection:
                row = LANE.dump(Lane(name)) | {"namespace": self._namespace}
                connection.execute(self.database.insert_if_absent(lanes), row)

    @override
    def change_lane(self, name: str, change: Callable[[Lane, float], Lane | None]) -> bool:
        which = (lanes.c.namespace == self._namespace, lanes.c.name == name)
        with self._transaction(write=True) as connection:
            row = connection.execute(sa.select(lanes).where(*which).with_for_update()).mappings().first()
            changed = change(LANE.load(row), self.database.now(connection)) if row else None
            if changed:
                connection.execute(lanes.update().where(*which).values(LANE.dump(changed)))
            return changed is not None

    @override
    def with_notices(self, limit: int) -> list[str]:
        with self._transaction(write=False) as connection:
            due = runs.c.notice_at <= self.database.now(connection)
            query = sa.select(runs.c.id).where(runs.c.namespace == self._namespace, due, listings.WRITABLE)
            return list(connection.scalars(query.order_by(runs.c.notice_at).limit(limit)))

    @override
    def tasks(self) -> dict[str, bool]:
        with self._transaction(write=False) as connection:
            found = connection.execute(sa.select(tasks).where(tasks.c.namespace == self._namespace))
            return {row.name: row.checkpointed for row in found}

    @override
    def save_tasks(self, named: Mapping[str, bool]) -> None:
        with self._transaction(write=True) as connection:
            for name, checkpointed in sorted(named.items()):
                row = {"namespace": self._namespace, "name": name, "checkpointed": checkpointed}
                connection.execute(self.database.insert_if_absent(tasks), row)
                connection.execute(tasks.update().filter_by(namespace=self._namespace, name=name).values(row))

    @override
    def runs(self, listing: Listing | None, limit: int, search: Search) -> list[RunRecord]:
        with self._transaction(write=False) as connection:
            return listings.list_runs(connection, self._namespace, listing, limit, search)

    @override
    def shelved(self, shelf: Shelf, age: float, limit: int) -> list[str]:
        with self._transaction(write=False) as connection:
            return listings.list_shelved(connection, self._namespace, shelf, self.database.now(connection) - age, limit)

    @override
    def counts(self) -> dict[str, int]:
        with self._transaction(write=False) as connection:
            return listings.read_counts(connection, self._namespace)

    @override
    def compact(self) -> None:
        with self._transaction(write=True) as connection:
            listings.fold_counts(connection, self._namespace)

    @override
    def forget_namespace(self) -> None:
        with self._transaction(write=True) as connection:
            for table in (lanes, tasks, counts, restores):
                connection.execute(table.delete().filter_by(namespace=self._namespace))

    @override
    def hazards(self) -> list[Hazard]:
        with self._transaction(write=False) as connection:
            lax = [name for name, query in self.database.lax_settings.items() if connection.scalar(sa.text(query))]
        return [Hazard(f"{self.database.label} can lose commits in a crash. Set {name}.") for name in lax]

    def _transaction(self, *, write: bool) -> AbstractContextManager[sa.Connection]:
        self.identity()
        return self.database.transaction(write=write)

    def _retry_if_rolled_back(self, work: Callable[[sa.Connection], T], *, write: bool) -> T:
        with suppress(RolledBack), self._transaction(write=write) as connection:
            return work(connection)
        with self._transaction(write=write) as connection:
            return work(connection)

    def _view(self, connection: sa.Connection, run_id: str, write: bool, pruned: bool) -> SqlRunView:
        found = connection.execute(_LOCKED_RUN if write else _RUN, {"ns": self._namespace, "run_id": run_id})
        row = found.mappings().first()
        if row is None:
            raise unknown_run(run_id, self.database.label, self._namespace)
        view = SqlRunView(self.database, connection, row, write=write)
        check_usable(view.record, write=write, pruned=pruned)
        return view

    def _update_links(self, connection: sa.Connection, keys: set[LinkKey], change: LinkUpdate) -> dict[LinkKey, Link]:
        now = self.database.now(connection)
        which = {"ns": self._namespace, "ids": list({k[0] for k in keys}), "names": list({k[1] for k in keys})}
        # Lock only what will change, so as not to be in the way of another worker's heartbeat.
        wanted = {
            row["pk"]: key
            for row in connection.execute(_CANDIDATES, which).mappings()
            if (key := (row["id"], row["name"])) in keys and change(key, LINK.load(row), now)
        }
        touched = {}
        alike: dict[tuple[tuple[str, object], ...], list[int]] = {}
        for row in connection.execute(_LOCK_FREE_LINKS, {"pks": list(wanted)}).mappings() if wanted else ():
            before = LINK.load(row)
            if after := change(wanted[row["pk"]], before, now):
                touched[wanted[row["pk"]]] = after
                alike.setdefault(tuple(state_changes(before, after).items()), []).append(row["pk"])
        for changed, pks in alike.items():
            if changed:
                connection.execute(_SAVE_LINKS, {"pks": pks, **dict(changed)})
        return touched

    def _overdue(
        self, connection: sa.Connection, lane: str | sa.ColumnElement[str]
    ) -> tuple[sa.ColumnElement[bool], ...]:
        now = self.database.now(connection)
        return links.c.namespace == self._namespace, links.c.lane == lane, links.c.resend_at <= now

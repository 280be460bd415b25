"""Implements the backend on SQL."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import sqlalchemy as sa
from typing_extensions import override

from celery_ckpt.errors import RunDamaged
from celery_ckpt.model.boundaries import BoundaryKey
from celery_ckpt.model.commands import BoundaryRead, BoundaryWrite, Change, Claim, Claimed, Search
from celery_ckpt.model.formats import LANE, RESTORE_MARK, state_changes
from celery_ckpt.model.records import Lane, Link, Listing, Progress, RestoreMark, RunRecord, Shelf, progress_of
from celery_ckpt.model.semaphores import Entry, Semaphore, load_semaphore
from celery_ckpt.model.states import LIVE_STATES, RunState
from celery_ckpt.model.writes import RunWrite
from celery_ckpt.settings import Settings
from celery_ckpt.store.backend import (
    PULSE_SLOTS,
    Backend,
    Hazard,
    Late,
    LinkKey,
    LinkUpdate,
    Stop,
    StoppedLink,
    Subscriber,
    Timer,
    batches,
    unknown_run,
)
from celery_ckpt.store.sql import listings, rows, schema, semaphores, tables
from celery_ckpt.store.sql.bulk import SqlBulkRecords
from celery_ckpt.store.sql.dialects.base import Access
from celery_ckpt.store.sql.dialects.postgres import Postgres
from celery_ckpt.store.sql.dialects.urls import database_of
from celery_ckpt.store.sql.operations import Operations, Transactions
from celery_ckpt.store.sql.procedures import Procedures
from celery_ckpt.store.sql.tables import boundaries, counts, lanes, links, pulses, restores, runs, tasks
from celery_ckpt.store.sql.view import IN_NAMESPACE, MARK, RUN_BY_ID, SqlRunView, joined_boundaries, read_mark
from celery_ckpt.store.sql.writer import RunWriter
from celery_ckpt.store.view import RunView

T = TypeVar("T")

_LINKS = sa.select(runs.c.id, links.c.name).join(links, runs.c.pk == links.c.run_pk).where(listings.WRITABLE)
_CANDIDATES = _LINKS.with_only_columns(runs.c.id, links).where(
    IN_NAMESPACE,
    runs.c.damage.is_(None),
    runs.c.id.in_(sa.bindparam("ids", expanding=True)),
    links.c.name.in_(sa.bindparam("names", expanding=True)),
    sa.or_(links.c.state == "QUEUED", sa.bindparam("in_any_state", type_=sa.Boolean)),
)
_LISTINGS = sa.select(runs.c.id, runs.c.listing).where(IN_NAMESPACE, runs.c.id.in_(sa.bindparam("ids", expanding=True)))
_WANTED = (boundaries.c.link == sa.bindparam("its_link"), boundaries.c.name == sa.bindparam("its_name"))
_FOR_ATTEMPT = (
    _LINKS.with_only_columns(runs.c.cancelled, runs.c.ended_by, boundaries)
    .add_columns(*(restores.c[name].label(f"mark_{name}") for name in RESTORE_MARK.names))
    .outerjoin(restores, restores.c.namespace == runs.c.namespace)
    .outerjoin(boundaries, sa.and_(boundaries.c.run_pk == runs.c.pk, *_WANTED))
    .where(IN_NAMESPACE, runs.c.id == sa.bindparam("run_id"), runs.c.damage.is_(None))
    .where(links.c.name == sa.bindparam("holding"), links.c.token == sa.bindparam("its_token"))
    .order_by(boundaries.c.part)
)
# The sum keeps planners from the index of all the run's links.
_RUNNING = sa.and_(links.c.namespace == sa.bindparam("ns"), links.c.lease_until > 0, links.c.run_pk + 0 == runs.c.pk)
_PROGRESS = RUN_BY_ID.add_columns(links.c.name, links.c.done, links.c.total).outerjoin(links, _RUNNING)
# Format 1 has the slots below PULSE_SLOTS, and they tell its workers apart.
_PULSE = sa.select(pulses.c.at).where(pulses.c.slot == sa.bindparam("own_slot") + PULSE_SLOTS)
_LANE_NAMES = sa.select(lanes.c.name).where(lanes.c.namespace == sa.bindparam("ns"))


class SqlBackend(Backend):
    """A backend on a SQL database."""

    def __init__(self, settings: Settings) -> None:
        self.database = database_of(settings)
        self._operations: Operations = (
            Procedures(self.database, settings.namespace)
            if isinstance(self.database, Postgres)
            else Transactions(self.database, settings.namespace)
        )
        self._namespace = settings.namespace
        self.bulk = SqlBulkRecords(self.database, settings.namespace, self.identity)
        self._migrate = settings.auto_migrate
        self._identity: str | None = None
        self._clock = sa.select(self.database.clock).scalar_subquery()  # read once, so that an index can be used
        now = self.database.clock.label("now")
        self._record, self._candidates = RUN_BY_ID.add_columns(now), _CANDIDATES.add_columns(now)
        self._for_attempt = _FOR_ATTEMPT.add_columns(now)
        self._semaphore = sa.select(semaphores.DATA.scalar_subquery().label("data"), now)
        self._next_semaphores = semaphores.NEXT.add_columns(now)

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
        return self._run("statement", self.database.now)

    @override
    def pulse(self, slot: int, last: float) -> float | None:
        def advance(connection: sa.Connection) -> float | None:
            while (found := connection.scalar(_PULSE.with_for_update(), {"own_slot": slot})) is None:
                connection.execute(self.database.insert_to_change(pulses), {"slot": slot + PULSE_SLOTS, "at": 0.0})
            if found < last:
                return None
            at = max(self.database.now(connection), float(found) + 1e-6)
            connection.execute(pulses.update().filter_by(slot=slot + PULSE_SLOTS), {"at": at})
            return at

        self.database.free_frozen_locks()
        return self._run("write", advance)

    @override
    def pulsed_at(self, slot: int) -> float:
        return self._run("read", lambda connection: connection.scalar(_PULSE, {"own_slot": slot})) or 0.0

    @override
    def format_1_pulse(self) -> object:
        latest = sa.select(sa.func.max(pulses.c.at)).where(pulses.c.slot < PULSE_SLOTS)
        return self._run("read", lambda connection: connection.scalar(latest))

    @override
    def restore_mark(self) -> RestoreMark:
        return self._run("read", lambda connection: read_mark(connection, self._namespace))

    @override
    def change_restore_mark(self, change: Callable[[RestoreMark, float], RestoreMark | None]) -> bool:
        def save(connection: sa.Connection) -> bool:
            unset = RESTORE_MARK.dump(RestoreMark()) | {"namespace": self._namespace}
            connection.execute(self.database.insert_to_change(restores), unset)
            found = connection.execute(MARK.with_for_update(), {"ns": self._namespace}).mappings().one()
            if changed := change(RESTORE_MARK.load(found), self.database.now(connection)):
                connection.execute(restores.update().filter_by(namespace=self._namespace), RESTORE_MARK.dump(changed))
            return changed is not None

        return self._run("write", save)

    @override
    def limit_waiting(self, seconds: float) -> None:
        self.database.lock_timeout = seconds

    @override
    def claim(self, claim: Claim) -> Claimed | Late | None:
        self.identity()
        return self._operations.claim(claim)

    @override
    def save_boundary(self, run_id: str, write: BoundaryWrite) -> BoundaryRead | None:
        self.identity()
        return self._operations.save_boundary(run_id, write)

    @override
    def change_run(self, write: RunWrite) -> Change | None:
        self.identity()
        return self._operations.change_run(write)

    @override
    def announce(self, channel: str) -> None:
        self.database.announce(channel)

    @override
    def subscriber(self) -> Subscriber | None:
        return self.database.subscriber()

    @override
    def read_boundary(self, run_id: str, link: str, token: str, key: BoundaryKey | None) -> BoundaryRead | None:
        its_link, its_name = key or ("", "")
        found = self._select(
            self._for_attempt, run_id=run_id, holding=link, its_token=token, its_link=its_link, its_name=its_name
        )
        for row in found:
            mark = RESTORE_MARK.load(
                {} if row["mark_at"] is None else {n: row[f"mark_{n}"] for n in RESTORE_MARK.names}
            )
            stored = {} if row["name"] is None else joined_boundaries(found)
            return BoundaryRead(row["cancelled"] or row["ended_by"] is not None, float(row["now"]), mark, stored)
        return None

    @override
    def read_record(self, run_id: str) -> tuple[RunRecord, float]:
        for row in self._select(self._record, run_id=run_id):
            return rows.run_of(row), float(row["now"])
        raise unknown_run(run_id, self.database.label, self._namespace)

    @override
    def read_progress(self, run_id: str) -> tuple[RunRecord, dict[str, Progress | None]]:
        if not (found := self._select(_PROGRESS, run_id=run_id)):
            raise unknown_run(run_id, self.database.label, self._namespace)
        running = {row["name"]: progress_of(row["done"], row["total"]) for row in found if row["name"] is not None}
        return rows.run_of(found[0]), running

    @override
    def read_run(
        self,
        run_id: str,
        work: Callable[[RunView], T],
        *,
        first: Collection[str] | None = (),
        whole: bool = False,
        pruned: bool = False,
    ) -> T:
        return self._run(
            "read", lambda connection: work(SqlRunView(self.database, connection, self._namespace, run_id, pruned))
        )

    @override
    def erase_run(self, run_id: str, tombstone: RunRecord | None) -> None:
        def erase(connection: sa.Connection) -> None:
            run = RunWriter(self.database, connection, self._namespace, run_id, True)
            if run.record.pruned == "begun":
                run.erase(tombstone)

        self._run("write", erase)

    @override
    def give_up_run(self, record: RunRecord) -> None:
        def give_up(connection: sa.Connection) -> None:
            run = RunWriter(self.database, connection, self._namespace, record.id, True)
            if not run.record.pruned:
                run.give_up(record)

        self._run("write", give_up)

    @override
    def records(self, ids: Collection[str]) -> list[RunRecord]:
        queries = (sa.select(runs).where(IN_NAMESPACE, runs.c.id.in_(some)) for some in batches(ids))
        return [rows.run_of(row) for query in queries for row in self._select(query)]

    @override
    def going(self, ids: Collection[str]) -> set[str]:
        found = (row for some in batches(ids) for row in self._select(_LISTINGS, ids=some))
        return {row["id"] for row in found if row["listing"] in LIVE_STATES}

    @override
    def read_links(self, keys: Collection[LinkKey]) -> dict[LinkKey, Link]:
        return {key: link for some in batches(keys) for key, link, _ in self._links(set(some))}

    @override
    def stopped_links(self, stop: Stop, states: Collection[RunState], limit: int | None) -> list[StoppedLink]:
        return self._run(
            "read", lambda connection: listings.list_stopped(connection, self._namespace, stop, states, limit)
        )

    @override
    def update_links(
        self, keys: Collection[LinkKey], change: LinkUpdate, *, only_queued: bool = False
    ) -> list[tuple[LinkKey, Link]]:
        touched: dict[LinkKey, Link] = {}
        for some in map(set, batches(keys)):
            changed, changes = {}, []
            for key, before, row in self._links(some, only_queued=only_queued):
                if after := change(key, before, float(row["now"])):
                    changed[row["pk"]] = (key, after)
                    changes.append((row["pk"], row["version"], state_changes(before, after)))
            touched.update(changed[pk] for pk in (self._operations.save_unchanged(changes) if changes else ()))
        return [(key, touched[key]) for key in keys if key in touched]

    def _links(self, keys: set[LinkKey], *, only_queued: bool = False) -> list[tuple[LinkKey, Link, sa.RowMapping]]:
        found, ids, names = [], list({key[0] for key in keys}), list({key[1] for key in keys})
        for row in self._select(self._candidates, ids=ids, names=names, in_any_state=not only_queued):
            if (key := (row["id"], row["name"])) in keys:
                with suppress(RunDamaged):
                    found.append((key, rows.link_of(row["id"], row), row))
        return found

    @override
    def expired(self, timer: Timer, limit: int, skipped: Collection[str]) -> list[LinkKey]:
        return self._earliest(links.c[timer], limit, skipped)

    @override
    def overdue(self, lane: str, sent_before: float | None, limit: int, skipped: Collection[str]) -> list[LinkKey]:
        early = () if sent_before is None else (links.c.sent_at < sent_before,)
        return self._earliest(links.c.resend_at, limit, skipped, links.c.lane == lane, *early)

    def _earliest(
        self, timer: sa.ColumnElement[float], limit: int, skipped: Collection[str], *wanted: sa.ColumnElement[bool]
    ) -> list[LinkKey]:
        query = _LINKS.where(
            links.c.namespace == self._namespace, timer <= self._clock, runs.c.id.not_in(skipped), *wanted
        )
        return [(row["id"], row["name"]) for row in self._select(query.order_by(timer).limit(limit))]

    @override
    def overdue_lanes(self) -> list[Lane]:
        # In a correlated subquery MySQL reads every link that the lane ever had. Without the order, so may PostgreSQL.
        overdue = (links.c.lane == sa.bindparam("its_name"), links.c.resend_at <= self._clock)
        first = sa.select(links.c.pk).filter_by(namespace=self._namespace).where(*overdue)
        first = first.order_by(links.c.resend_at).limit(1)

        def read(connection: sa.Connection) -> list[Lane]:
            found = connection.execute(sa.select(lanes).filter_by(namespace=self._namespace)).mappings().all()
            return [LANE.load(row) for row in found if connection.execute(first, {"its_name": row["name"]}).all()]

        return self._run("statement", read)

    @override
    def add_lanes(self, names: Iterable[str]) -> None:
        # Read first, because an insert would wait for whoever is changing a lane that exists.
        for name in set(names) - {row["name"] for row in self._select(_LANE_NAMES)}:
            self._add_lane(name)

    def _add_lane(self, name: str) -> None:
        row = LANE.dump(Lane(name)) | {"namespace": self._namespace}
        self._run("write", lambda connection: connection.execute(self.database.insert_if_absent(lanes), row))

    @override
    def change_lane(self, name: str, change: Callable[[Lane, float], Lane | None]) -> bool:
        which = (lanes.c.namespace == self._namespace, lanes.c.name == name)

        def save(connection: sa.Connection) -> bool:
            row = connection.execute(sa.select(lanes).where(*which).with_for_update()).mappings().first()
            changed = change(LANE.load(row), self.database.now(connection)) if row else None
            if changed:
                connection.execute(lanes.update().where(*which).values(LANE.dump(changed)))
            return changed is not None

        return self._run("write", save)

    @override
    def change_semaphores(self, keys: Sequence[str], change: Callable[[list[Semaphore], float], T]) -> T:
        return self._run(
            "write", lambda connection: semaphores.change(self.database, connection, self._namespace, keys, change)
        )

    @override
    def read_semaphore(self, key: str) -> tuple[Semaphore, float]:
        def first_waiters(count: int) -> list[tuple[Entry, float]]:
            return semaphores.waiters_in(self._select(semaphores.FIRST_WAITERS, its_name=key, count=count))

        [row] = self._select(self._semaphore, its_name=key)
        return load_semaphore(row["data"], first_waiters), float(row["now"])

    @override
    def next_semaphores(self, limit: int) -> list[tuple[str, float]]:
        found = self._select(self._next_semaphores, count=limit)
        return [(row["name"], row["check_at"] - float(row["now"])) for row in found]

    @override
    def count_waiters(self, key: str) -> int:
        return int(self._select(semaphores.COUNT_WAITERS, its_name=key)[0]["waiters"])

    @override
    def with_notices(self, limit: int, skipped: Collection[str]) -> list[str]:
        due = (runs.c.namespace == self._namespace, runs.c.notice_at <= self._clock, runs.c.id.not_in(skipped))
        query = sa.select(runs.c.id).where(*due, listings.WRITABLE).order_by(runs.c.notice_at).limit(limit)
        return [row["id"] for row in self._select(query)]

    @override
    def tasks(self) -> dict[str, bool]:
        query = sa.select(tasks).where(tasks.c.namespace == self._namespace)
        return self._run("read", lambda connection: {row.name: row.checkpointed for row in connection.execute(query)})

    @override
    def save_tasks(self, named: Mapping[str, bool]) -> None:
        def save(connection: sa.Connection) -> None:
            for name, checkpointed in sorted(named.items()):
                row = {"namespace": self._namespace, "name": name, "checkpointed": checkpointed}
                connection.execute(self.database.insert_to_change(tasks), row)
                connection.execute(tasks.update().filter_by(namespace=self._namespace, name=name).values(row))

        self._run("write", save)

    @override
    def runs(self, listing: Listing | None, limit: int, search: Search) -> list[RunRecord]:
        return self._run(
            "read", lambda connection: listings.list_runs(connection, self._namespace, listing, limit, search)
        )

    @override
    def count_runs(self, states: Collection[RunState], search: Search) -> dict[RunState, int]:
        return self._run("read", lambda connection: listings.count_runs(connection, self._namespace, states, search))

    @override
    def shelved(self, shelf: Shelf, age: float, limit: int, skipped: Collection[str]) -> list[str]:
        def read(connection: sa.Connection) -> list[str]:
            before = self.database.now(connection) - age
            return listings.list_shelved(connection, self._namespace, shelf, before, limit, skipped)

        return self._run("read", read)

    @override
    def counts(self) -> dict[str, int]:
        return self._run("read", lambda connection: listings.read_counts(connection, self._namespace))

    @override
    def compact(self) -> None:
        self._run("write", lambda connection: listings.fold_counts(connection, self._namespace))

    @override
    def forget_namespace(self) -> None:
        def delete(connection: sa.Connection) -> None:
            for table in (lanes, tasks, counts, restores, tables.semaphores, tables.waiters, tables.bulk_actions):
                connection.execute(table.delete().filter_by(namespace=self._namespace))

        self._run("write", delete)

    @override
    def hazards(self) -> list[Hazard]:
        def lax(connection: sa.Connection) -> list[str]:
            return [name for name, query in self.database.lax_settings.items() if connection.scalar(sa.text(query))]

        texts = [f"{self.database.label} can lose commits in a crash. Set {name}." for name in self._run("read", lax)]
        return [Hazard(text) for text in (*texts, *self.database.known_bugs())]

    def _run(self, access: Access, work: Callable[[sa.Connection], T]) -> T:
        self.identity()
        return self.database.run(access, work)

    def _select(self, query: sa.Executable, **parameters: object) -> list[sa.RowMapping]:
        parameters["ns"] = self._namespace
        return self._run("statement", lambda connection: list(connection.execute(query, parameters).mappings()))

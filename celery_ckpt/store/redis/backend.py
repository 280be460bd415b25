"""Implements the backend on Redis. It holds no lock, so a frozen process is in nobody's way."""

import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import count, islice
from typing import TypeVar, get_args

from typing_extensions import override

from celery_ckpt.errors import InvalidSetting, RunDamaged, StoreUnavailable, UnknownRun
from celery_ckpt.model.boundaries import BoundaryKey
from celery_ckpt.model.commands import BoundaryRead, BoundaryWrite, Change, Claim, Claimed, Search
from celery_ckpt.model.formats import LANE, RESTORE_MARK, StoredForm
from celery_ckpt.model.records import FORMAT, Lane, Link, Listing, Progress, RestoreMark, RunRecord, Shelf
from celery_ckpt.model.semaphores import Semaphore
from celery_ckpt.model.states import LIVE_STATES, RUN_STATES, RunState
from celery_ckpt.model.writes import RunWrite
from celery_ckpt.settings import Settings
from celery_ckpt.store.backend import (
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
    check_usable,
    unknown_run,
)
from celery_ckpt.store.redis import layout
from celery_ckpt.store.redis.bulk import RedisBulkRecords
from celery_ckpt.store.redis.durability import find_hazards, log
from celery_ckpt.store.redis.layout import RUN, Keys, plan_field, state_field
from celery_ckpt.store.redis.listings import MAX_PAGE, indexed_ids, stopped_links
from celery_ckpt.store.redis.operations import Scripts
from celery_ckpt.store.redis.semaphores import Semaphores
from celery_ckpt.store.redis.server import Server, Write
from celery_ckpt.store.redis.subscriber import RedisSubscriber
from celery_ckpt.store.redis.view import RedisRunView
from celery_ckpt.store.view import RunView

T = TypeVar("T")

_UPGRADE_BATCH = 200


class RedisBackend(Backend):
    """A backend on Redis."""

    def __init__(self, settings: Settings) -> None:
        self.server = Server(settings)
        self.keys = Keys(settings.namespace)
        self._scripts = Scripts(self.server, self.keys, self._missing)
        self._semaphores = Semaphores(self.server, self.keys)
        self.bulk = self._bulk = RedisBulkRecords(self.server, self.keys)
        self._namespace = settings.namespace
        self._migrate = settings.auto_migrate
        self._identity: str | None = None

    @override
    def identity(self) -> str:
        self._identity = self._identity or self._prepare(migrate=self._migrate)
        return self._identity

    @override
    def upgrade(self) -> str:
        self._prepare(migrate=True)
        return str(FORMAT)

    def _prepare(self, *, migrate: bool) -> str:
        """Check the format, upgrade it if allowed, and return the store's identity."""
        meta, label = self.keys.meta, self.server.label
        self.server.write(Write({(meta, "id"): None}, [("HSET", meta, "id", uuid.uuid4().hex, "format", str(FORMAT))]))
        _, found = self.server.read({meta: ["id", "format"]})
        stored = int(found[meta, "format"])
        if stored > FORMAT:
            raise InvalidSetting(
                f"{label} has format {stored}, and this version of celery_ckpt knows only up to {FORMAT}. "
                "Upgrade celery_ckpt in this process."
            )
        if stored < FORMAT:
            if not migrate:
                raise InvalidSetting(
                    f"{label} has format {stored} and this version needs {FORMAT}. Run: celery -A app ckpt db upgrade"
                )
            for first in count(0, _UPGRADE_BATCH):
                ranks = (first, first + _UPGRADE_BATCH - 1)
                if not self.server.run("upgrade", [self.keys.runs(None)], [self.keys.prefix, *ranks]):
                    break
            # The records stay as they are. This keeps the older release's processes from starting.
            self.server.write(Write(found, [("HSET", meta, "format", str(FORMAT))]))
        for hazard in self.hazards():
            log.warning("%s", hazard.text)
        return str(found[meta, "id"].decode())

    @override
    def upgrade_script(self) -> str:
        raise InvalidSetting("A Redis store has no SQL schema. Leave out --sql.")

    @override
    def close(self) -> None:
        self.server.close()

    @override
    def now(self) -> float:
        meta, known = self.keys.meta, self.identity()
        now, found = self.server.read({meta: ["id"]})
        if found[meta, "id"] != known.encode():
            self._identity = None
            raise StoreUnavailable(
                f"{self.server.label} has lost its data since this process opened it. Its runs are gone, and sending "
                "one again would repeat every link. Check what they had done, and Redis's persistence and eviction."
            )
        return now

    @override
    def pulse(self, slot: int, last: float) -> float | None:
        place = (self.keys.pulses, str(slot))
        while True:
            now, found = self.server.read({place[0]: [place[1]]})
            if (stored := float(found[place] or 0)) < last:
                return None
            at = max(now, stored + 1e-6)
            if all(self.server.write(Write(found, [("HSET", *place, repr(at))]))):
                return at

    @override
    def pulsed_at(self, slot: int) -> float:
        return float(self._field(self.keys.pulses, str(slot)) or 0)

    @override
    def format_1_pulse(self) -> object:
        return self._field(self.keys.meta, "pulse")

    @override
    def restore_mark(self) -> RestoreMark:
        return layout.load_mark(self._field(self.keys.meta, "restored"))

    @override
    def change_restore_mark(self, change: Callable[[RestoreMark, float], RestoreMark | None]) -> bool:
        self.identity()
        return self._change_field(self.keys.meta, "restored", RESTORE_MARK, RestoreMark(), change)

    @override
    def limit_waiting(self, seconds: float) -> None:
        """Do nothing: no call here waits for a lock."""

    @override
    def claim(self, claim: Claim) -> Claimed | Late | None:
        self.identity()
        return self._scripts.claim(claim)

    @override
    def save_boundary(self, run_id: str, write: BoundaryWrite) -> BoundaryRead | None:
        return self._scripts.save_boundary(run_id, write)

    @override
    def change_run(self, write: RunWrite) -> Change | None:
        (self.now if write.new else self.identity)()  # a store that has lost its data must not take a run afresh
        return self._scripts.change_run(write)

    @override
    def announce(self, channel: str) -> None:
        with self.server.client() as client:
            client.publish(self.keys.prefix + channel, "")  # in a cluster, the prefix leads to the store's own node

    @override
    def subscriber(self) -> Subscriber:
        return RedisSubscriber(self.server, self.keys.prefix)

    @override
    def read_boundary(self, run_id: str, link: str, token: str, key: BoundaryKey | None) -> BoundaryRead | None:
        parts = [layout.boundary_field(key), layout.boundary_data_field(key)] if key else []
        wanted = {
            self.keys.run(run_id): [RUN, plan_field(link), state_field(link), *parts],
            self.keys.meta: ["restored"],
        }
        now, found = self.server.read(wanted)
        record, plan, state, *stored, mark = found.values()
        if state is None or not layout.load_link(run_id, link.encode(), plan, state)[1].is_held_by(token):
            return None
        check_usable(run := layout.load_run(run_id, record), write=True, pruned=False)
        boundaries = {key: layout.load_boundary(run_id, *stored)} if key and stored[0] else {}
        return BoundaryRead(run.halted, now, layout.load_mark(mark), boundaries)

    @override
    def read_record(self, run_id: str) -> tuple[RunRecord, float]:
        self.identity()
        now, found = self.server.read({self.keys.run(run_id): [RUN]})
        if (stored := found[self.keys.run(run_id), RUN]) is None:
            raise self._missing(run_id)
        return self._record(run_id, stored), now

    @override
    def read_progress(self, run_id: str) -> tuple[RunRecord, dict[str, Progress | None]]:
        self.identity()
        record, *running = self.server.run("running", [self.keys.run(run_id), self.keys.timer("lease_until")], [run_id])
        if record is None:
            raise self._missing(run_id)
        reports = {name.decode(): layout.load_progress(run_id, state) for name, state in running}
        return self._record(run_id, record), reports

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
        self.identity()
        view = RedisRunView(self.server, self.keys, run_id)
        if not view.open(first, whole=whole):
            raise self._missing(run_id)
        check_usable(view.record, write=False, pruned=pruned)
        return work(view)

    @override
    def erase_run(self, run_id: str, tombstone: RunRecord | None) -> None:
        self._close(run_id, "begun", tombstone)

    @override
    def give_up_run(self, record: RunRecord) -> None:
        self._close(record.id, None, record)

    def _close(self, run_id: str, pruned: str | None, record: RunRecord | None) -> None:
        """Give a run that is so far `pruned` its last record. One that is being pruned loses all else."""
        keys = self.keys
        indexes = [*map(keys.runs, (None, "PRUNED", *RUN_STATES)), *map(keys.shelf, get_args(Shelf))]
        indexes += [keys.notices, keys.changes]
        new = [layout.dump_run(record) if record else b"", b"erase" if pruned else b""]
        scores = [
            part
            for index, score in (keys.indexes_of(record) if record else {}).items()
            for part in (index, repr(score))
        ]
        while (stored := self._field(keys.run(run_id), RUN)) and layout.load_run(run_id, stored).pruned == pruned:
            if self.server.run("close", [keys.run(run_id), *indexes], [keys.prefix, run_id, stored, *new, *scores]):
                return

    @override
    def read_links(self, keys: Collection[LinkKey]) -> dict[LinkKey, Link]:
        return {key: link for some in batches(keys) for key, (link, _) in self._links(some)[1].items()}

    @override
    def stopped_links(self, stop: Stop, states: Collection[RunState], limit: int | None) -> list[StoppedLink]:
        self.identity()
        return stopped_links(self.server, self.keys, stop, states, limit)

    @override
    def update_links(
        self, keys: Collection[LinkKey], change: LinkUpdate, *, only_queued: bool = False
    ) -> list[tuple[LinkKey, Link]]:
        now, found = self._links(keys, only_queued=only_queued)
        touched, writes = [], []
        for key, (before, stored) in found.items():
            if after := change(key, before, now):
                place = (self.keys.run(key[0]), state_field(key[1]))
                write = Write({place: stored}, [("HSET", *place, layout.dump_state(after).decode())])
                write.reindex(layout.member(key), self.keys.timers_of(before), self.keys.timers_of(after))
                touched.append((key, after))
                writes.append(write)
        return [pair for pair, applied in zip(touched, self.server.write(*writes), strict=True) if applied]

    @override
    def expired(self, timer: Timer, limit: int, skipped: Collection[str]) -> list[LinkKey]:
        return self._due([self.keys.timer(timer)], "", limit, skipped)

    @override
    def overdue(self, lane: str, sent_before: float | None, limit: int, skipped: Collection[str]) -> list[LinkKey]:
        resends = self.keys.timer("resend_at", lane)
        if sent_before is None:
            return self._due([resends], "", limit, skipped)
        # By time of sending, so that a backlog which is only waiting its turn is not read.
        return self._due([self.keys.timer("sent_at", lane), resends], f"({sent_before!r}", limit, skipped)

    @override
    def overdue_lanes(self) -> list[Lane]:
        self.identity()
        with self.server.client() as client:
            lanes = [layout.load_over(LANE, Lane(""), stored) for stored in client.hvals(self.keys.lanes)]
            now = self.now() if lanes else 0.0
            return [lane for lane in lanes if client.zcount(self.keys.timer("resend_at", lane.name), "-inf", now)]

    @override
    def add_lanes(self, names: Iterable[str]) -> None:
        adding = [("HSETNX", self.keys.lanes, name, layout.dump(LANE.dump(Lane(name))).decode()) for name in names]
        self.server.write(Write(commands=[*adding]))

    @override
    def change_lane(self, name: str, change: Callable[[Lane, float], Lane | None]) -> bool:
        return self._change_field(self.keys.lanes, name, LANE, Lane(name), change)

    @override
    def change_semaphores(self, keys: Sequence[str], change: Callable[[list[Semaphore], float], T]) -> T:
        self.identity()
        return self._semaphores.change(keys, change)

    @override
    def read_semaphore(self, key: str) -> tuple[Semaphore, float]:
        return self._semaphores.read(key)

    @override
    def next_semaphores(self, limit: int) -> list[tuple[str, float]]:
        with self.server.client() as client:
            found = client.zrange(self.keys.semaphore_checks, 0, limit - 1, withscores=True)
        now = self.now() if found else 0.0
        return [(key.decode(), check_at - now) for key, check_at in found]

    @override
    def count_waiters(self, key: str) -> int:
        with self.server.client() as client:
            return int(client.zcard(self.keys.waiters(key)))

    @override
    def with_notices(self, limit: int, skipped: Collection[str]) -> list[str]:
        return [run_id for run_id, _ in self._due([self.keys.notices], "", limit, skipped)]

    @override
    def tasks(self) -> dict[str, bool]:
        with self.server.client() as client:
            return {name.decode(): flag == b"1" for name, flag in client.hgetall(self.keys.tasks).items()}

    @override
    def save_tasks(self, named: Mapping[str, bool]) -> None:
        self.server.write(
            Write(commands=[("HSET", self.keys.tasks, name, str(int(flag))) for name, flag in named.items()])
        )

    @override
    def runs(self, listing: Listing | None, limit: int, search: Search) -> list[RunRecord]:
        ids = self._matching(listing, search, limit)
        found: list[RunRecord] = []
        while some := list(islice(ids, limit - len(found))):
            found += self.records(some)  # one may be gone
        return found

    @override
    def count_runs(self, states: Collection[RunState], search: Search) -> dict[RunState, int]:
        return {state: sum(1 for _ in self._matching(state, search, MAX_PAGE)) for state in states}

    def _matching(self, listing: Listing | None, search: Search, page: int) -> Iterator[str]:
        self.identity()
        ids = indexed_ids(self.server, self.keys, listing, search, page)
        if not (search.task or search.parent or search.link):
            yield from ids
        while some := list(islice(ids, page)):
            yield from (run.id for run in self.records(some) if self._has(run, search))

    def _has(self, run: RunRecord, search: Search) -> bool:
        """Return whether a run that the indexes have given has the parent, the link and still the task."""
        if search.parent not in (None, run.parent_run) or (search.link and not self._links([(run.id, search.link)])[1]):
            return False
        if not (search.task and run.reshaped):
            return True
        with suppress(UnknownRun, RunDamaged):
            links = self.read_run(run.id, lambda view: view.links(None), first=None)
            return any(link.plan.task == search.task for link in links)
        return False

    @override
    def counts(self) -> dict[str, int]:
        self.identity()
        with self.server.client() as client:
            counted = {name.decode(): int(amount) for name, amount in client.hgetall(self.keys.counts).items()}
            return counted | {state: client.zcard(self.keys.runs(state)) for state in RUN_STATES}

    @override
    def compact(self) -> None:
        """Do nothing: no counters pile up here."""

    @override
    def shelved(self, shelf: Shelf, age: float, limit: int, skipped: Collection[str]) -> list[str]:
        return [run_id for run_id, _ in self._due([self.keys.shelf(shelf)], repr(self.now() - age), limit, skipped)]

    @override
    def forget_namespace(self) -> None:
        keys = (self.keys.meta, self.keys.lanes, self.keys.tasks, self.keys.counts, self.keys.pulses)
        others = (*self._semaphores.all_keys(), *self._bulk.all_keys())
        self.server.write(Write(commands=[("UNLINK", key) for key in (*keys, *others)]))

    @override
    def hazards(self) -> list[Hazard]:
        with self.server.client() as client:
            return find_hazards(client, self.keys.meta, self.server.label)

    def _field(self, key: str, name: str) -> bytes | None:
        found: bytes | None = self.server.read({key: [name]})[1][key, name]
        return found

    def _change_field(
        self, key: str, name: str, form: StoredForm[T], default: T, change: Callable[[T, float], T | None]
    ) -> bool:
        while True:
            now, found = self.server.read({key: [name]})
            changed = change(layout.load_over(form, default, found[key, name]), now)
            if changed is None:
                return False
            if all(
                self.server.write(
                    Write(found, [("HSET", key, name, layout.dump_over(form, changed, found[key, name]).decode())])
                )
            ):
                return True

    def _due(self, indexes: list[str], until: str, limit: int, skipped: Collection[str]) -> list[LinkKey]:
        """Return the first members of an index, as `due.lua` does. A run's key has no link."""
        self.identity()
        due, gone = self.server.run("due", indexes, [self.keys.prefix, until, limit, FORMAT, *skipped])
        for run_id in dict(map(layout.link_key, gone)):
            if not self._field(self.keys.run(run_id), RUN):
                log.error("%s", self._missing(run_id))
        return [layout.link_key(member) for member in due]

    @override
    def records(self, ids: Collection[str]) -> list[RunRecord]:
        keys = {self.keys.run(run_id): run_id for run_id in ids}
        found = self.server.read({key: [RUN] for key in keys})[1] if ids else {}
        return [self._record(keys[key], stored) for (key, _), stored in found.items() if stored is not None]

    @override
    def going(self, ids: Collection[str]) -> set[str]:
        self.identity()
        listings = [self.keys.runs(state) for state in LIVE_STATES]
        found = (self.server.run("listed", listings, [self.keys.prefix, *some]) for some in batches(ids))
        return {run_id.decode() for some in found for run_id in some}

    def _record(self, run_id: str, stored: bytes) -> RunRecord:
        """Decode a run's record. The indexes give a damaged one its state and its age."""
        run = layout.load_run(run_id, stored)
        with self.server.client() as client:
            for state in RUN_STATES if run.damage and not run.cancelled else ():
                if (created_at := client.zscore(self.keys.runs(state), run_id)) is not None:
                    return replace(run, state=state, created_at=created_at, updated_at=created_at)
        return run

    def _links(
        self, keys: Collection[LinkKey], *, only_queued: bool = False
    ) -> tuple[float, dict[LinkKey, tuple[Link, bytes]]]:
        """Return the time, and each link that exists and may be written, with its state as stored."""
        wanted: dict[str, list[str]] = defaultdict(lambda: [RUN])
        for run_id, name in keys:
            wanted[self.keys.run(run_id)] += [plan_field(name), state_field(name)]
        now, stored = self.server.read(wanted) if keys else (0.0, {})
        found, load_run = {}, cache(layout.load_run)
        for run_id, name in keys:
            record, plan, state = (
                stored[self.keys.run(run_id), field] for field in (RUN, plan_field(name), state_field(name))
            )
            is_wanted = state and record and (b"QUEUED" in state or not only_queued)
            if is_wanted and not ((run := load_run(run_id, record)).needs_newer_release or run.damage):
                with suppress(RunDamaged):
                    found[run_id, name] = (layout.load_link(run_id, name.encode(), plan, state)[1], state)
        return now, found

    def _missing(self, run_id: str) -> UnknownRun:
        with self.server.client() as client:
            if client.zscore(self.keys.runs(None), run_id) is None:
                return unknown_run(run_id, self.server.label, self._namespace)
        return UnknownRun(
            f"{self.server.label} once held this run, and has evicted or deleted it. It will not start afresh under "
            "this id. Check what it had done, and set maxmemory-policy to noeviction.",
            run_id=run_id,
        )

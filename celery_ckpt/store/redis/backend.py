"""Implements the backend on Redis. It holds no lock, so a frozen process is in nobody's way."""

import random
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from itertools import count
from typing import TypeVar

from typing_extensions import override

from celery_ckpt.errors import InvalidSetting, StoreUnavailable, UnknownRun
from celery_ckpt.model.commands import Search
from celery_ckpt.model.formats import LANE, RESTORE_MARK, StoredForm
from celery_ckpt.model.records import FORMAT, Lane, Link, Listing, RestoreMark, RunRecord, Shelf
from celery_ckpt.model.states import RUN_STATES
from celery_ckpt.settings import Settings
from celery_ckpt.store.backend import Backend, Hazard, LinkKey, LinkUpdate, Timer, check_usable, unknown_run
from celery_ckpt.store.redis import layout
from celery_ckpt.store.redis.durability import find_hazards, log
from celery_ckpt.store.redis.layout import RUN, Keys, plan_field, state_field
from celery_ckpt.store.redis.server import Server, Write
from celery_ckpt.store.redis.shortcut import RedisShortcut
from celery_ckpt.store.redis.uploads import Uploads
from celery_ckpt.store.redis.view import RedisRunView
from celery_ckpt.store.view import RunView

T = TypeVar("T")


class RedisBackend(Backend):
    """A backend whose transactions read, compute, and then write only if what they read is unchanged."""

    def __init__(self, settings: Settings) -> None:
        self.server = Server(settings)
        self.keys = Keys(settings.namespace)
        self._shortcut = RedisShortcut(self.server, self.keys)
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
        self.server.write(Write({(meta, "id"): None}, [("HSET", meta, "id", uuid.uuid4().hex, "format", FORMAT)]))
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
            # The records stay as they are. This keeps the older release's processes from starting.
            self.server.write(Write(found, [("HSET", meta, "format", FORMAT)]))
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
        return layout.load_over(RESTORE_MARK, RestoreMark(), self._field(self.keys.meta, "restored"))

    @override
    def change_restore_mark(self, change: Callable[[RestoreMark, float], RestoreMark | None]) -> bool:
        self.identity()
        return self._change_field(self.keys.meta, "restored", RESTORE_MARK, RestoreMark(), change)

    @override
    def limit_waiting(self, seconds: float) -> None:
        """Do nothing: no call here waits for a lock."""

    @override
    def create_run(self, record: Callable[[float], RunRecord], work: Callable[[RunView], T]) -> T | None:
        now = self.now()
        new = record(now)
        with self.server.client() as client:
            # Also if only its index entry is left: the caller then finds the run missing, and starts nothing.
            if client.zscore(self.keys.runs(None), new.id) is not None:
                return None
        view = RedisRunView(self.server, self.keys, new.id, write=True)
        view.create(new, now)
        result = work(view)
        return result if all(self.server.write(view.write)) else None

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
        self.identity()
        with Uploads(self.server, self.keys.run(run_id)) as uploads:
            for conflicts in count():
                view = RedisRunView(self.server, self.keys, run_id, write=write)
                if not view.open(first):
                    raise self._missing(run_id)
                check_usable(view.record, write=write, pruned=pruned)
                result = work(view)
                if not view.write.commands or all(self.server.write(uploads.upload_large_values(view.write))):
                    return result
                time.sleep(random.random() * min(0.0002 * 2 ** min(conflicts, 10), 0.05))
        raise AssertionError("count() has no end")

    @override
    def shortcut(self) -> RedisShortcut:
        self.identity()
        return self._shortcut

    @override
    def update_links(self, keys: Collection[LinkKey], change: LinkUpdate) -> list[tuple[LinkKey, Link]]:
        now, found = self._links(keys)
        touched, writes = [], []
        for key, (before, stored) in found.items():
            if after := change(key, before, now):
                place = (self.keys.run(key[0]), state_field(key[1]))
                write = Write({place: stored}, [("HSET", *place, layout.dump_state(after))])
                write.reindex(layout.member(key), self.keys.timers_of(before), self.keys.timers_of(after))
                touched.append((key, after))
                writes.append(write)
        return [pair for pair, applied in zip(touched, self.server.write(*writes), strict=True) if applied]

    @override
    def expired(self, timer: Timer, limit: int) -> list[tuple[LinkKey, Link]]:
        return self._due_links(self.keys.timer(timer), limit)

    @override
    def overdue(self, lane: str, sent_before: float | None, limit: int) -> list[LinkKey]:
        if sent_before is None:
            return [key for key, _ in self._due_links(self.keys.timer("resend_at", lane), limit)]
        # By time of sending, so that a backlog which is only waiting its turn is not read.
        index, now = self.keys.timer("sent_at", lane), self.now()
        return _first(
            limit,
            lambda start: self._up_to(index, f"({sent_before!r}", start, limit),
            lambda members: [key for key, link in self._indexed(index, members) if (link.outbox.resend_at or 0) <= now],
        )

    @override
    def overdue_lanes(self) -> list[Lane]:
        self.identity()
        with self.server.client() as client:
            lanes = [layout.load_over(LANE, Lane(""), stored) for stored in client.hvals(self.keys.lanes)]
        due = self.server.due([self.keys.timer("resend_at", lane.name) for lane in lanes], 1)
        return [lane for lane, members in zip(lanes, due, strict=True) if members]

    @override
    def add_lanes(self, names: Iterable[str]) -> None:
        adding = [("HSETNX", self.keys.lanes, name, layout.dump(LANE.dump(Lane(name)))) for name in names]
        self.server.write(Write(commands=[*adding]))

    @override
    def change_lane(self, name: str, change: Callable[[Lane, float], Lane | None]) -> bool:
        return self._change_field(self.keys.lanes, name, LANE, Lane(name), change)

    @override
    def with_notices(self, limit: int) -> list[str]:
        index = self.keys.notices
        return _first(limit, lambda start: self.server.due([index], limit, start)[0], partial(self._writable, index))

    @override
    def tasks(self) -> dict[str, bool]:
        with self.server.client() as client:
            return {name.decode(): flag == b"1" for name, flag in client.hgetall(self.keys.tasks).items()}

    @override
    def save_tasks(self, named: Mapping[str, bool]) -> None:
        self.server.write(Write(commands=[("HSET", self.keys.tasks, name, int(flag)) for name, flag in named.items()]))

    @override
    def runs(self, listing: Listing | None, limit: int, search: Search) -> list[RunRecord]:
        self.identity()
        index, latest = self.keys.runs(listing), "+inf" if search.created_by is None else repr(search.created_by)
        page = max(limit, 1000) if search.prefix else limit
        found: list[RunRecord] = []
        for start in count(0, page):
            with self.server.client() as client:
                if search.oldest_first:
                    members = client.zrangebyscore(index, "-inf", latest, start, page)
                else:
                    members = client.zrevrangebyscore(index, latest, "-inf", start, page)
            ids = [run_id for run_id in map(bytes.decode, members) if run_id.startswith(search.prefix)]
            found += (run for run in self.records(ids) if self._has(run.id, search))
            if len(members) < page or len(found) >= limit:
                break
        return found[:limit]

    def _has(self, run_id: str, search: Search) -> bool:
        if search.link is not None and not self._links([(run_id, search.link)])[1]:
            return False
        view = RedisRunView(self.server, self.keys, run_id, write=False)
        return search.task is None or (
            view.open(None) and any(link.plan.task == search.task for link in view.links(None))
        )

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
    def shelved(self, shelf: Shelf, age: float, limit: int) -> list[str]:
        index, before = self.keys.shelf(shelf), self.now() - age
        return _first(
            limit, lambda start: self._up_to(index, repr(before), start, limit), partial(self._writable, index)
        )

    @override
    def forget_namespace(self) -> None:
        keys = (self.keys.meta, self.keys.lanes, self.keys.tasks, self.keys.counts, self.keys.pulses)
        self.server.write(Write(commands=[("UNLINK", key) for key in keys]))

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
                    Write(found, [("HSET", key, name, layout.dump_over(form, changed, found[key, name]))])
                )
            ):
                return True

    def _up_to(self, index: str, score: str, start: int, limit: int) -> list[bytes]:
        with self.server.client() as client:
            return list(client.zrangebyscore(index, "-inf", score, start, limit))

    def _due_links(self, index: str, limit: int) -> list[tuple[LinkKey, Link]]:
        return _first(limit, lambda start: self.server.due([index], limit, start)[0], partial(self._indexed, index))

    def _writable(self, index: str, members: list[bytes]) -> list[str]:
        ids = [member.decode() for member in members]
        found = {run.id: run for run in self.records(ids)}
        self._forget(index, {run_id: run_id for run_id in ids if run_id not in found})
        return [run_id for run_id, run in found.items() if not run.needs_newer_release]

    @override
    def records(self, ids: Collection[str]) -> list[RunRecord]:
        found = self.server.read({self.keys.run(run_id): [RUN] for run_id in ids})[1] if ids else {}
        return [layout.load_run(stored) for stored in found.values() if stored is not None]

    def _links(self, keys: Collection[LinkKey]) -> tuple[float, dict[LinkKey, tuple[Link, bytes]]]:
        """Return the time, and each link that exists and may be written, with its state as stored."""
        wanted: dict[str, list[str]] = defaultdict(lambda: [RUN])
        for run_id, name in keys:
            wanted[self.keys.run(run_id)] += [plan_field(name), state_field(name)]
        now, stored = self.server.read(wanted) if keys else (0.0, {})
        found, load_run = {}, cache(layout.load_run)
        for run_id, name in keys:
            plan, state = (stored[self.keys.run(run_id), field(name)] for field in (plan_field, state_field))
            if state is not None and not load_run(stored[self.keys.run(run_id), RUN]).needs_newer_release:
                found[run_id, name] = (layout.load_link(name, plan, state)[1], state)
        return now, found

    def _indexed(self, index: str, members: list[bytes]) -> list[tuple[LinkKey, Link]]:
        keys = [layout.link_key(member) for member in members]
        found = self._links(keys)[1]
        self._forget(index, {layout.member(key): key[0] for key in keys if key not in found})
        return [(key, link) for key, (link, _) in found.items() if index in self.keys.timers_of(link)]

    def _forget(self, index: str, run_ids: dict[str, str]) -> None:
        """Drop the entries of runs that are gone, or they would fill every sweep."""
        for member, run_id in run_ids.items():
            with self.server.client() as client:
                indexed = client.zscore(index, member) is not None  # not if it has just been pruned
            if indexed and all(
                self.server.write(Write({(self.keys.run(run_id), RUN): None}, [("ZREM", index, member)]))
            ):
                log.error("%s", self._missing(run_id))

    def _missing(self, run_id: str) -> UnknownRun:
        with self.server.client() as client:
            if client.zscore(self.keys.runs(None), run_id) is None:
                return unknown_run(run_id, self.server.label, self._namespace)
        return UnknownRun(
            f"{self.server.label} once held this run, and has evicted or deleted it. It will not start afresh under "
            "this id. Check what it had done, and set maxmemory-policy to noeviction.",
            run_id=run_id,
        )


def _first(limit: int, page: Callable[[int], list[bytes]], wanted: Callable[[list[bytes]], list[T]]) -> list[T]:
    """Read an index a page at a time, until `limit` of its members are wanted or it ends."""
    found: list[T] = []
    for start in count(0, limit):
        members = page(start)
        found += wanted(members)
        if len(members) < limit or len(found) >= limit:
            break
    return found[:limit]

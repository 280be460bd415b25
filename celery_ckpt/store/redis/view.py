"""Reads and writes one run's hash in an optimistic transaction."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, cast, get_args

from typing_extensions import override

from celery_ckpt.model import formats
from celery_ckpt.model.boundaries import Boundary, BoundaryKey, BoundaryKind
from celery_ckpt.model.records import Event, Link, RunRecord, ValueKey, ValueKind
from celery_ckpt.store.redis import layout
from celery_ckpt.store.redis.layout import BOUNDARY, RUN, Keys, plan_field, state_field
from celery_ckpt.store.redis.server import TOO_LARGE, Server, Write
from celery_ckpt.store.view import RunView


class RedisRunView(RunView):
    """A view that collects its writes in `write`, guarded by the fields that it has read."""

    record: RunRecord

    def __init__(self, server: Server, keys: Keys, run_id: str, *, write: bool) -> None:
        self.write = Write()
        self._server = server
        self._keys = keys
        self._id = run_id
        self._key = keys.run(run_id)
        self._strict = write
        self._fields: dict[str, Any] = {}  # as read, then as written
        self._now = 0.0

    def open(self, first: Collection[str] | None) -> bool:
        """Read the record and the first links at one instant. Return False if there is no such run."""
        while True:
            self._fields.clear()
            self._fetch([RUN, *_link_fields(first or ())])
            if self._fields[RUN] is None:
                return False
            self.record = layout.load_run(self._fields[RUN])
            if first is not None:
                return True
            size, names = self.record.size, self.names()
            del self._fields[RUN]
            self._fetch([RUN, *_link_fields(names)])
            # Unless links were added in between, this is all of them.
            if self._fields[RUN] is not None and (record := layout.load_run(self._fields[RUN])).size == size:
                self.record = record
                return True

    def create(self, record: RunRecord, now: float) -> None:
        """Start a new run. The write applies only if its id is still free."""
        self.record, self._now, self._strict = record, now, False
        self.write.guards[self._key, RUN] = None
        self._set(RUN, layout.dump(formats.RUN.dump(record)))
        self.write.reindex(self._id, {}, self._keys.indexes_of(record))

    @override
    def now(self) -> float:
        return self._now

    @override
    def links(self, names: Collection[str] | None) -> list[Link]:
        names = self.names() if names is None else names
        self._fetch(_link_fields(names))
        stored = [(name, self._fields[plan_field(name)], self._fields[state_field(name)]) for name in names]
        found = [layout.load_link(*parts) for parts in stored if parts[1] is not None]
        return [link for _, link in sorted(found, key=lambda pair: pair[0])]

    @override
    def values(self, keys: Collection[ValueKey], limit: int | None = None) -> dict[ValueKey, bytes | None]:
        self._fetch(map(layout.value_field, keys), limit)
        found = {key: self._fields[layout.value_field(key)] for key in keys}
        return {
            key: None if data is TOO_LARGE or (limit is not None and len(data) > limit) else data
            for key, data in found.items()
            if data is not None
        }

    @override
    def boundaries(self, keys: Collection[BoundaryKey]) -> dict[BoundaryKey, Boundary]:
        places = {key: (layout.boundary_field(key), layout.boundary_data_field(key)) for key in keys}
        self._fetch(name for pair in places.values() for name in pair)
        stored = {key: [self._fields[name] for name in pair] for key, pair in places.items()}
        return {key: layout.load_boundary(*pair) for key, pair in stored.items() if pair[0] is not None}

    @override
    def list_boundaries(self, links: Collection[str] | None, kinds: Collection[BoundaryKind]) -> list[Boundary]:
        wanted = None if links is None else set(links)
        with self._server.client() as client:
            found = (layout.load_boundary(data) for _, data in client.hscan_iter(self._key, f"{BOUNDARY}*", 1000))
            # A scan may give a field twice.
            once = {one.key: one for one in found if one.kind in kinds and (wanted is None or one.link in wanted)}
        return list(once.values())

    @override
    def save_boundaries(self, changed: Mapping[BoundaryKey, Boundary | None]) -> None:
        for key, boundary in changed.items():
            if boundary is None:
                self._drop(layout.boundary_field(key))
            else:
                self._set(layout.boundary_field(key), layout.dump(formats.BOUNDARY.dump(boundary) | {"data": None}))
            if boundary is None or boundary.data is None:
                self._drop(layout.boundary_data_field(key))
            else:
                self._set(layout.boundary_data_field(key), boundary.data)

    @override
    def task_id(self, link: str) -> str:
        self._fetch([state_field(link)])
        return str(json.loads(self._fields[state_field(link)] or "{}").get("task_id", ""))

    @override
    def events(self, revisions: range) -> list[Event]:
        names = [layout.event_field(revision) for revision in revisions]
        self._fetch(names)
        return [layout.load_event(self._fields[name]) for name in names if self._fields[name] is not None]

    @override
    def ending_of(self, token: str) -> str | None:
        self._fetch([layout.ending_field(token)])
        action = self._fields[layout.ending_field(token)]
        return None if action is None else action.decode()

    @override
    def unblock(self, names: Sequence[str]) -> list[Link]:
        self._fetch(map(state_field, names))
        ready = []
        for name in names:
            # Missing only if a rewind came between two reads, and then this transaction will not apply.
            state = json.loads(self._fields[state_field(name)] or "{}")
            state["blockers"] = state.get("blockers", 0) - 1
            self._set(state_field(name), layout.dump(state))
            if not state["blockers"]:
                ready.append(name)
        return self.links(ready)

    @override
    def add_links(self, added: Sequence[Link]) -> None:
        for position, link in enumerate(added, self.record.size):
            self._set(layout.position_field(position), link.name.encode())
            self._set(plan_field(link.name), layout.dump_plan(link, position))
            self._set(state_field(link.name), layout.dump_state(link))
            self.write.reindex(layout.member((self._id, link.name)), {}, self._keys.timers_of(link))

    @override
    def save_link(self, before: Link, after: Link | None) -> None:
        if after is None:
            for name in _link_fields([before.name]):
                self._drop(name)
        else:
            self._set(state_field(after.name), layout.dump_state(after))
        timers = {} if after is None else self._keys.timers_of(after)
        self.write.reindex(layout.member((self._id, before.name)), self._keys.timers_of(before), timers)

    @override
    def value_keys(self) -> list[ValueKey]:
        with self._server.client() as client:
            fields = [name.decode().partition(":") for name in client.hkeys(self._key)]
        return [(link, cast(ValueKind, kind)) for kind, _, link in fields if kind in get_args(ValueKind)]

    @override
    def add_values(self, added: Mapping[ValueKey, bytes]) -> None:
        for key, data in added.items():
            self._set(layout.value_field(key), data)

    @override
    def drop_values(self, keys: Collection[ValueKey]) -> None:
        for name in map(layout.value_field, keys):
            self._drop(name)

    @override
    def save_run(self, after: RunRecord) -> None:
        self._set(RUN, layout.dump(formats.RUN.dump(after)))
        self.write.reindex(self._id, self._keys.indexes_of(self.record), self._keys.indexes_of(after))
        self.record = after

    @override
    def log(self, event: Event, token: str | None = None, revision: int | None = None) -> None:
        self._set(layout.event_field(revision or self.record.revision), layout.dump(formats.EVENT.dump(event)))
        if token is not None:
            self._set(layout.ending_field(token), event.action.encode())

    @override
    def count(self, name: str, amount: int) -> None:
        self.write.commands.append(("HINCRBY", self._keys.counts, name, amount))

    @override
    def log_all(self, history: Sequence[Event]) -> None:
        for revision, event in enumerate(history, 1):
            self._set(layout.event_field(revision), layout.dump(formats.EVENT.dump(event)))

    @override
    def erase(self, tombstone: RunRecord | None) -> None:
        for link in self.links(None):
            self.write.reindex(layout.member((self._id, link.name)), self._keys.timers_of(link), {})
        self.write.commands.append(("UNLINK", self._key))
        if tombstone is None:
            self.write.reindex(self._id, self._keys.indexes_of(self.record), {})
        else:
            self.save_run(tombstone)

    def stored(self, name: str) -> Any:
        """Return a field as this view has read or written it."""
        return self._fields.get(name)

    @override
    def names(self) -> list[str]:
        positions = [layout.position_field(position) for position in range(self.record.size)]
        self._fetch(positions)
        return list(dict.fromkeys(self._fields[position].decode() for position in positions))

    def _drop(self, name: str) -> None:
        self._fields[name] = None
        self.write.commands.append(("HDEL", self._key, name))

    def _set(self, name: str, data: bytes) -> None:
        self._fields[name] = data
        self.write.commands.append(("HSET", self._key, name, data))

    def _fetch(self, names: Iterable[str], limit: int | None = None) -> None:
        missing = [name for name in dict.fromkeys(names) if self._fields.get(name, TOO_LARGE) is TOO_LARGE]
        if not missing:
            return
        self._now, found = self._server.read({self._key: missing}, limit)
        for (_, name), data in found.items():
            self._fields[name] = data
            # Every other field changes only along with the run's record.
            if self._strict and (name == RUN or name.startswith((state_field(""), BOUNDARY))):
                self.write.guards[self._key, name] = data


def _link_fields(names: Iterable[str]) -> list[str]:
    return [field(name) for name in names for field in (plan_field, state_field)]

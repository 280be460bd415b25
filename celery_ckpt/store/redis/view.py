"""Reads one run's hash."""

import json
from collections.abc import Collection, Iterable
from typing import Any, cast, get_args

from typing_extensions import override

from celery_ckpt.model.boundaries import Boundary, BoundaryKey, BoundaryKind
from celery_ckpt.model.damage import loading
from celery_ckpt.model.records import Event, Link, RunRecord, ValueKey, ValueKind
from celery_ckpt.model.states import LinkListing
from celery_ckpt.store.redis import layout
from celery_ckpt.store.redis.layout import BOUNDARY, RUN, Keys, plan_field, state_field
from celery_ckpt.store.redis.server import TOO_LARGE, Server
from celery_ckpt.store.view import RunView


class RedisRunView(RunView):
    """A view that fetches each field when it is first needed, so those of two fetches may be of two revisions."""

    record: RunRecord

    def __init__(self, server: Server, keys: Keys, run_id: str) -> None:
        self._server = server
        self._id = run_id
        self._key = keys.run(run_id)
        self._index = keys.index(run_id)
        self._fields: dict[str, Any] = {}
        self._all: list[Link] | None = None
        self._is_whole = False
        self._now = 0.0

    def open(self, first: Collection[str] | None, *, whole: bool) -> bool:
        """Read the record with the first links, or with everything. Return False if there is no such run."""
        if whole:
            with self._server.client() as client:
                self._fields = {name.decode(): data for name, data in client.hgetall(self._key).items()}
            self._is_whole = True
        elif first is None:
            self._fields[RUN], self._all = self._scan("")
        else:
            self._fetch([RUN, *_link_fields(first)])
        if stored := self._fields.get(RUN):
            self.record = layout.load_run(self._id, stored)
        return bool(stored)

    @override
    def now(self) -> float:
        return self._now

    @override
    def latest_record(self) -> RunRecord:
        stored = self._server.read({self._key: [RUN]})[1][self._key, RUN]
        return layout.load_run(self._id, stored or b"")

    @override
    def links(self, names: Collection[str] | None) -> list[Link]:
        if names is None and not self._is_whole:
            return self._scan("")[1] if self._all is None else self._all
        names = self.names() if names is None else names
        self._fetch(_link_fields(names))
        stored = ((name.encode(), self._fields[plan_field(name)], self._fields[state_field(name)]) for name in names)
        return self._loaded(parts for parts in stored if parts[1] is not None)

    @override
    def fingerprinted(self) -> list[Link]:
        return [link for link in self._scan('"fingerprint"')[1] if link.result.fingerprint]

    @override
    def names(self) -> list[str]:
        positions = [layout.position_field(position) for position in range(self.record.size)]
        self._fetch(positions)
        with loading(self._id):
            return list(dict.fromkeys(self._fields[position].decode() for position in positions))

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
    def boundaries(self, keys: Collection[BoundaryKey], limit: int | None = None) -> dict[BoundaryKey, Boundary]:
        places = {key: (layout.boundary_field(key), layout.boundary_data_field(key)) for key in keys}
        self._fetch((name for pair in places.values() for name in pair), limit)
        stored = ((key, self._fields[record], self._fields[data]) for key, (record, data) in places.items())
        return {
            key: layout.load_boundary(self._id, record, None if data is TOO_LARGE else data)
            for key, record, data in stored
            if record
        }

    @override
    def listed(self, listing: LinkListing, limit: int, *, last: bool = False) -> list[str]:
        return [entry[-1] for entry in self._indexed(("l", listing), 0, limit, last=last)]

    @override
    def boundary_keys(self, link: str | None, limit: int, *, writes: bool) -> list[BoundaryKey]:
        start = ("w" if writes else "b", *(() if link is None else (link,)))
        return [(entry[1], entry[2]) for entry in self._indexed(start, 0, limit, last=False)]

    @override
    def events_of(self, link: str, offset: int, limit: int) -> list[Event]:
        return self._events(int(entry[-1]) for entry in self._indexed(("e", link), offset, limit, last=True))

    @override
    def list_boundaries(self, links: Collection[str] | None, kinds: Collection[BoundaryKind]) -> list[Boundary]:
        wanted = None if links is None else set(links)
        if self._is_whole:
            stored = [data for name, data in self._fields.items() if data and name.startswith(BOUNDARY)]
        else:
            with self._server.client() as client:
                # A scan may give a field twice.
                stored = list(dict(client.hscan_iter(self._key, f"{BOUNDARY}*", 1000)).values())
        found = (layout.load_boundary(self._id, data) for data in stored)
        return [one for one in found if one.kind in kinds and (wanted is None or one.link in wanted)]

    @override
    def task_id(self, link: str) -> str:
        self._fetch([state_field(link)])
        with loading(self._id):
            return str(json.loads(self._fields[state_field(link)] or "{}").get("task_id", ""))

    @override
    def events(self, revisions: range) -> list[Event]:
        return self._events(revisions)

    def _events(self, revisions: Iterable[int]) -> list[Event]:
        names = [layout.event_field(revision) for revision in revisions]
        self._fetch(names)
        return [layout.load_event(self._id, self._fields[name]) for name in names if self._fields[name] is not None]

    @override
    def ending_of(self, token: str) -> str | None:
        self._fetch([layout.ending_field(token)])
        action = self._fields[layout.ending_field(token)]
        return None if action is None else action.decode()

    @override
    def value_keys(self) -> list[ValueKey]:
        fields = [name.partition(":") for name, data in self._fields.items() if data is not None]
        return [(link, cast(ValueKind, kind)) for kind, _, link in fields if kind in get_args(ValueKind)]

    def _indexed(self, start: tuple[str, ...], offset: int, limit: int, *, last: bool) -> list[list[str]]:
        """Return the parts of some of the entries in the run's index that begin with these."""
        low, high = ("[" + "\0".join(start) + end for end in "\0\1")
        with self._server.client() as client:
            read, ends = (client.zrevrangebylex, (high, low)) if last else (client.zrangebylex, (low, high))
            return [entry.decode().split("\0") for entry in read(self._index, *ends, offset, limit)]

    def _scan(self, holding: str) -> tuple[bytes | None, list[Link]]:
        now, record, *found = self._server.run("links", [self._key], [holding])
        self._now = float(now)
        return record, self._loaded(found)

    def _loaded(self, stored: Iterable[tuple[bytes, bytes, bytes]]) -> list[Link]:
        found = [layout.load_link(self._id, *parts) for parts in stored]
        return [link for _, link in sorted(found, key=lambda pair: pair[0])]

    def _fetch(self, names: Iterable[str], limit: int | None = None) -> None:
        missing = [name for name in dict.fromkeys(names) if self._fields.get(name, TOO_LARGE) is TOO_LARGE]
        if self._is_whole:
            self._fields |= dict.fromkeys(missing)
        elif missing:
            self._now, found = self._server.read({self._key: missing}, limit)
            self._fields |= {name: data for (_, name), data in found.items()}


def _link_fields(names: Iterable[str]) -> list[str]:
    return [field(name) for name in names for field in (plan_field, state_field)]

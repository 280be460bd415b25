"""Works out a change in memory, on a cached copy of a run, for the fast path to apply in one write."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from typing_extensions import override

from celery_ckpt.model.boundaries import Boundary, BoundaryKey
from celery_ckpt.model.commands import INLINE_LIMIT
from celery_ckpt.model.records import Event, Link, RunRecord, ValueKey
from celery_ckpt.store.view import RunView

# A write this small leaves in one piece, so a process that freezes cannot be halfway through it.
MAX_VALUE = 16 * 1024
# A write is void if the time that it was worked out for is this far from the store's when it arrives.
MAX_CLOCK_ERROR = 0.25
RUN = ""  # in `versions`, where it is no link's name


class OutOfSight(Exception):
    """The change needs more than a draft can read or write, so a whole transaction must make it."""


@dataclass
class Sight:
    """A cached read: a run's record, and a stretch of its links with their inputs."""

    record: RunRecord
    links: dict[str, Link]
    values: dict[ValueKey, bytes | None]  # None above INLINE_LIMIT
    versions: dict[str, Any]  # how the backend tells that the record or a link is unchanged
    now: float  # the store's time, at some point between the two below
    asked_at: float = 0.0
    answered_at: float = 0.0


class Draft(RunView):
    """A write buffer: a `RunView` that reads from a `Sight` and holds its writes back."""

    def __init__(self, sight: Sight) -> None:
        self.sight = sight
        self.record = sight.record
        self.saved: dict[str, Link] = {}
        self.added: dict[ValueKey, bytes] = {}
        self.kept: dict[BoundaryKey, Boundary] = {}
        self.logged: list[tuple[int, Event, str | None]] = []
        self.counted: list[tuple[str, int]] = []
        self._now = sight.now + time.monotonic() - sight.answered_at

    @override
    def now(self) -> float:
        return self._now

    @override
    def links(self, names: Collection[str] | None) -> list[Link]:
        # It knows neither the order of several nor that one is missing.
        if names is None or len(names) > 1:
            raise OutOfSight
        return [self._link(name) for name in names]

    @override
    def values(self, keys: Collection[ValueKey], limit: int | None = None) -> dict[ValueKey, bytes | None]:
        found = {}
        for key in keys:
            if limit is None or limit > INLINE_LIMIT or (key not in self.added and key not in self.sight.values):
                raise OutOfSight
            data = self.added[key] if key in self.added else self.sight.values[key]
            found[key] = data if data is not None and len(data) <= limit else None
        return found

    @override
    def task_id(self, link: str) -> str:
        return self._link(link).task_id

    @override
    def unblock(self, names: Sequence[str]) -> list[Link]:
        for link in self.links(names):
            self.saved[link.name] = replace(link, blockers=link.blockers - 1)
        return [self.saved[name] for name in names if not self.saved[name].blockers]

    @override
    def save_link(self, before: Link, after: Link | None) -> None:
        if after is None:
            raise OutOfSight
        self.saved[before.name] = after

    @override
    def add_values(self, added: Mapping[ValueKey, bytes]) -> None:
        if any(len(data) > MAX_VALUE for data in added.values()):
            raise OutOfSight
        self.added |= added

    @override
    def drop_values(self, keys: Collection[ValueKey]) -> None:
        if keys:
            raise OutOfSight

    @override
    def save_boundaries(self, changed: Mapping[BoundaryKey, Boundary | None]) -> None:
        for key, boundary in changed.items():
            if boundary is None or len(boundary.data or b"") > MAX_VALUE:
                raise OutOfSight
            self.kept[key] = boundary

    @override
    def save_run(self, after: RunRecord) -> None:
        self.record = after

    @override
    def log(self, event: Event, token: str | None = None) -> None:
        if len(event.error or b"") > MAX_VALUE // 4:
            raise OutOfSight
        self.logged.append((self.record.revision, event, token))

    @override
    def count(self, name: str, amount: int) -> None:
        self.counted.append((name, amount))

    def _out_of_sight(self, *_: object, **__: object) -> NoReturn:
        raise OutOfSight

    names = boundaries = list_boundaries = events = ending_of = value_keys = add_links = log_all = erase = _out_of_sight

    def _link(self, name: str) -> Link:
        return self.saved.get(name) or self.sight.links.get(name) or self._out_of_sight()

    def applied(self) -> Sight:
        """Update the cached read with what was written, and return it."""
        self.sight.record = self.record
        self.sight.links |= self.saved
        self.sight.values |= {key: data if len(data) <= INLINE_LIMIT else None for key, data in self.added.items()}
        return self.sight

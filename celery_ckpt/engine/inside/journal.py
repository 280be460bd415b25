"""What all boundaries of one attempt share: their names, their reads and writes, and the ways out of the body."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

from celery_ckpt.engine import faults
from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.engine.inside.used import UsedNames
from celery_ckpt.engine.outcomes import crash, with_error
from celery_ckpt.engine.patience import until_answered
from celery_ckpt.errors import InvalidBoundary, RunParked, UnknownRun, UnreadableValue, UnstorableValue
from celery_ckpt.model.boundaries import LASTING, Boundary, BoundaryKey, BoundaryKind
from celery_ckpt.model.copying import replace
from celery_ckpt.model.items import BegunItem, dump_items, load_items
from celery_ckpt.model.names import MAX_NAME, idempotency_key, is_name
from celery_ckpt.model.records import Event, Link, ParkCause, RestoreMark
from celery_ckpt.model.requests import Entry, Outcome, Sighting
from celery_ckpt.payload.digest import digest

T = TypeVar("T")

# For so long, an attempt goes by the mark of a restored store as it last read it.
_MARK_AGE = 0.1


class Interrupted(BaseException):
    """The attempt ends here. Not an `Exception`, so that it gets past `except Exception` and `autoretry_for`."""


class Turn(NamedTuple):
    """A loop at one of its items."""

    loop: str
    key: str
    resumed: bool


class Journal:
    def __init__(self, attempt: Attempt, serializer: str, uncommitted: Callable[[], str | None]) -> None:
        """`uncommitted` names a transaction of the app's that this thread has open, if there is one."""
        self.attempt = attempt
        self.engine = attempt.engine
        self.link = attempt.link.name
        self.doubt = attempt.link.doubt
        self.used = UsedNames()
        self.loops: list[Turn] = []
        # The items that this attempt is in, and those that earlier ones were in and this one has yet to meet.
        self.items: list[BegunItem] = []
        self.owed_items = load_items(attempt.link.begun)
        # Effects that were not applied, as they are to be recorded if the body goes on.
        self.refusals: list[Boundary] = []
        self.writes = 0
        self.in_body = False
        self.fingerprint: str | None = None
        self.seconds = 0.0  # of the body's, spent on checkpoints
        # Once set, it is the attempt's outcome, even if the body catches the interruption.
        self.ending: Outcome | None = None
        self._serializer = serializer
        self._uncommitted = uncommitted
        self._busy = threading.Lock()
        self._deferred: list[Exception] = []
        self._mark = (RestoreMark(), -math.inf)
        self._extras: dict[str, str] = {}  # what a later release has stored with a boundary

    @contextmanager
    def entering(self, name: str, kind: BoundaryKind) -> Iterator[tuple[Boundary | None, float]]:
        """Gives what is stored under the name, and the time."""
        if not is_name(name):
            raise self.misuse(f"A boundary's name is text of 1 to {MAX_NAME} characters, not {str(name)[:40]!r}.")
        if kind in LASTING and self.attempt.options.ttl is not None:
            raise self.misuse(
                f"A task with ckpt_ttl runs again by itself, so it may not use {kind}. Move {name!r} out."
            )
        with self.alone(name):
            if name in self.used:
                raise self._used_twice(name)
            self.used.add(name)
            seen = self._recent_look() or self.look((self.link, name))
            self.stop_if_halted(seen)
            stored = seen.found.get((self.link, name))
            if stored and stored.kind != kind and stored.state not in ("void", "forgotten"):
                self.park("changed", f"{name!r} was recorded as {stored.kind!r} and is now {kind!r}. Rename one.")
            # Its first use may lie before a loop's cursor, where this attempt has not been.
            here, there = self._place(), stored.place if stored else None
            if here and there and here != there and here[:32] == there[:32] and any(at.resumed for at in self.loops):
                raise self._used_twice(name)
            if stored and stored.extra:
                self._extras[name] = stored.extra
            yield stored, seen.now

    @contextmanager
    def alone(self, name: str, *, may_be_in_transaction: bool = False) -> Iterator[None]:
        if self.ending:
            raise Interrupted
        if not self.in_body:
            raise self.misuse(f"{name!r} came from a hook. Boundaries belong in the task's body.")
        if not self._busy.acquire(blocking=False):
            raise self.misuse(f"{name!r} began inside another boundary, or beside one. They nest only in iterate.")
        try:
            if not may_be_in_transaction:
                self.refuse_uncommitted(name)
            yield
        finally:
            self._busy.release()
        if self._deferred:
            raise self._deferred.pop()

    @property
    def in_boundary(self) -> bool:
        return self._busy.locked()

    def refuse_uncommitted(self, name: str) -> None:
        if transaction := self._uncommitted():
            raise self.misuse(
                f"{name!r} would be recorded inside {transaction}, which may still roll back. "
                "Commit first, or do the writes in self.ckpt.atomic."
            )

    def look(self, *keys: BoundaryKey) -> Sighting:
        return self._fenced(lambda: self.engine.store.look(self.attempt.run_id, self.link, self.attempt.token, keys))

    def _recent_look(self) -> Sighting | None:
        """A first attempt has stored nothing under a name that it has not used."""
        attempt = self.attempt
        if attempt.link.attempts > 1 or attempt.run.reshaped:
            return None
        return self.engine.store.recent_look(attempt.run_id, self.link, attempt.token)

    def restore_mark(self) -> RestoreMark:
        if time.monotonic() - self._mark[1] > _MARK_AGE:
            self._mark = (self.answered(self.engine.store.backend.restore_mark), time.monotonic())
        return self._mark[0]

    @property
    def begun(self) -> str:
        return dump_items([*self.owed_items, *self.items])

    def write_begun(self) -> None:
        """Record the items that this attempt is in. Every boundary's write does so too."""
        self._record(Entry(self.link, self.attempt.token, self.engine.settings.lease, begun=self.begun))

    def write(
        self,
        boundary: Boundary,
        *,
        advances: bool = False,
        lasts: float | None = None,
        since: float | None = None,
        block_in_doubt: bool = False,
    ) -> Sighting:
        began = time.monotonic()
        self.writes += 1
        data = boundary.data and self.attempt.kept(boundary.data)
        boundary = replace(boundary, place=self._place(), data=data, extra=self._extras.get(boundary.name))
        self.seconds += time.monotonic() - began
        lease = self.engine.settings.lease
        entry = Entry(self.link, self.attempt.token, lease, boundary, advances, lasts, block_in_doubt=block_in_doubt)
        seen = self._record(replace(entry, fingerprint=self.fingerprint, since=since, begun=self.begun))
        if boundary.kind == "effect":
            self.engine.watch.note(self.attempt.run, seen.found[boundary.key])
        self.doubt = entry.doubt_after(self.doubt)
        self.reach("after_intent" if boundary.state == "open" and not advances else "after_record", boundary.name)
        return seen

    def reach(self, point: faults.BoundaryPoint, name: str) -> None:
        faults.reach(point, self.attempt.run_id, self.link, name)

    def key(self, name: str, generation: int) -> str:
        return idempotency_key(self.engine.settings.namespace, self.attempt.run_id, self.link, name, generation)

    def digest(self, name: str, arguments: Any) -> str:
        try:
            return digest(arguments)
        except UnstorableValue as error:
            raise self.misuse(f"The arguments of {name!r} cannot be compared: {error}") from None

    def encode(self, name: str, value: Any, **marks: Any) -> tuple[bytes, Any]:
        began = time.monotonic()
        try:
            return self.engine.codec.encode(value, self._serializer, **marks)
        except UnstorableValue as error:
            message = f"The value of {name!r} cannot be stored: {error}"
            raise UnstorableValue(message, run_id=self.attempt.run_id, link=self.link) from error
        finally:
            self.seconds += time.monotonic() - began

    def decode(self, name: str, stored: bytes | None) -> Any:
        with self.reading(name):
            return self.answered(lambda: self.engine.codec.decode(stored or b""))

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except UnreadableValue as error:
            self.park("unreadable", f"The value of {name!r} cannot be read: {error} Then resume the run.")

    def stop_if_halted(self, seen: Sighting) -> None:
        if seen.halted:
            self.leave("stopped", "the run was cancelled or has ended")

    def leave(self, action: str, why: str) -> NoReturn:
        """Queue the link again, at no cost to its budgets."""
        self.end(Outcome(state="QUEUED", event=Event(action, self.attempt.link.worker or "", why)))

    def crash(self, cause: str) -> NoReturn:
        run_id = self.attempt.run_id
        links: Sequence[Link] = ()
        # As stored now, since progress resets the count of crashes.
        with suppress(UnknownRun):
            links = self.answered(lambda: self.engine.store.read(run_id, [self.link])).links
        self.end(crash(run_id, links[0] if links else self.attempt.link, cause))

    def suspend(self, name: str, until: float | None) -> NoReturn:
        event = Event("waiting", self.attempt.link.worker or "", f"at {name!r}")
        self.end(Outcome(state="WAITING", event=event, awaits=name, not_before=until))

    def park(self, cause: ParkCause, message: str) -> NoReturn:
        self.end(self.parking(cause, message))

    def parking(self, cause: ParkCause, message: str) -> Outcome:
        parked = RunParked(message, run_id=self.attempt.run_id, link=self.link)
        return with_error("PARKED", "parked", self.attempt.link, parked, parked_by=cause)

    def end(self, outcome: Outcome) -> NoReturn:
        self.ending = self.ending or outcome
        raise Interrupted

    def misuse(self, message: str) -> InvalidBoundary:
        return InvalidBoundary(message, run_id=self.attempt.run_id, link=self.link)

    def answered(self, operation: Callable[[], T]) -> T:
        """A soft time limit that strikes in the middle is raised when the boundary is complete."""
        began = time.monotonic()
        answer = until_answered(self.engine, operation, self._deferred.append)
        self.seconds += time.monotonic() - began
        return answer

    def _place(self) -> str | None:
        if not self.loops:
            return None
        return digest([at.loop for at in self.loops])[:32] + digest([at.key for at in self.loops])[:32]

    def _used_twice(self, name: str) -> InvalidBoundary:
        return self.misuse(f"The name {name!r} was used twice. In a loop, add the item's id.")

    def _record(self, entry: Entry) -> Sighting:
        return self._fenced(lambda: self.engine.store.record(self.attempt.run_id, entry))

    def _fenced(self, operation: Callable[[], Sighting | None]) -> Sighting:
        try:
            seen = self.answered(operation)
        except UnknownRun:
            seen = None
        return seen or self.leave("stopped", "it lost its lease")

"""Defines the semaphore, which is behind all three kinds of waiting: a limit, a group's places, and an exclusive text.

A semaphore says who has a slot and who is next. Whether a holder still needs its slot is written only in its run, so
a slot cannot leak: whoever finds that it is not needed frees it. `engine/slots.py` does that.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Literal, NamedTuple

from celery_ckpt.model.formats import Field, StoredForm, gather_unknown, spread_unknown
from celery_ckpt.model.records import Link, Place, RunRecord
from celery_ckpt.settings import Settings

Kind = Literal["concurrency", "rate", "group", "exclusive"]
# A worker takes a start under a rate this many seconds ahead, so that a message's way to it costs none of the rate.
LEAD = 0.1
# The entry of a sender that has taken an exclusive text, and is about to store the run.
UNSTORED = "#unstored"
# What the labels of these kinds start with.
LIMIT_LABEL, TEXT_LABEL = "the limit", "the exclusive text"
_MAX_WOKEN = 100
_OWNERS_A_SWEEP = 5
_SHORTEST_PAUSE = 0.02
_IDLE_LEASES = 10


class Entry(NamedTuple):
    """Who holds a slot or waits for one. Entries with the same `owner` share a slot."""

    owner: str
    run: str
    link: str = ""  # a limited link, or the last link of a member. Empty for a whole run
    epoch: int = 0  # of a limited link


class Holder(NamedTuple):
    """An entry that has a slot, or has been woken to take one."""

    entry: Entry
    at: float  # changes with each take, so that nobody frees it over what they read before that
    witness: str = ""  # a link that was lately seen to need it, which spares reading the others


@dataclass(frozen=True)
class Rule:
    """What a semaphore allows: `size` holders, or one start in each `interval`."""

    kind: Kind
    name: str  # the text, a group's id, or the digest of a limit's key
    label: str  # for a person to read
    size: int = 0
    interval: float = 0.0
    task: str = ""  # whose limit it is

    @property
    def key(self) -> str:
        """The name under which the semaphore is stored."""
        return hashlib.sha256(json.dumps([self.kind, self.name]).encode()).hexdigest()[:40]

    @property
    def numbers(self) -> tuple[int, float]:
        """What all the tasks that share a key must agree on."""
        return self.size, self.interval

    @property
    def is_limit(self) -> bool:
        """Whether a slot is taken by a worker as it starts a link. Other kinds are handed to the next in line."""
        return self.kind in ("concurrency", "rate")


class Request(NamedTuple):
    """An entry's wish for a place or a text, and its position in line."""

    rule: Rule
    entry: Entry
    position: float


@dataclass
class Semaphore:
    """One semaphore while it is being changed. Its line of waiters is stored apart, since that may be long."""

    rule: Rule | None = None
    holders: list[Holder] = field(default_factory=list)
    woken: list[Holder] = field(default_factory=list)  # a limit's waiters that have been sent to take a slot
    unanswered: int = 0  # how many of those have not come, since one last did
    next_start: float = 0.0
    check_at: float = math.inf  # when a sweeper looks at it
    looked_at: int = 0  # how many owners sweepers have looked at
    extra: str | None = None  # a later release's fields
    # Not stored. A backend sets the first, and applies the others.
    first_waiters: Callable[[int], list[tuple[Entry, float]]] = lambda _: []
    joined: dict[Entry, float] = field(default_factory=dict)
    left: list[Entry] = field(default_factory=list)
    has_waiters: bool = True
    is_unused: bool = False  # it can be deleted

    def has(self, owner: str) -> bool:
        """Return whether the owner has a slot."""
        return any(holder.entry.owner == owner for holder in self.holders)

    def admits(self, entry: Entry, now: float) -> bool:
        """Return whether a limit lets a link start now."""
        assert self.rule
        if self.rule.kind == "rate":
            return self.next_start <= now + LEAD
        return self.has(entry.owner) or len(self.holders) < self.rule.size

    def hold(self, entry: Entry, now: float, witness: str = "") -> None:
        """Give an entry a slot, or note that it needs its slot again."""
        at = self._unused_time(entry, now)
        self.holders = [*(holder for holder in self.holders if holder.entry != entry), Holder(entry, at, witness)]

    def start_at(self, start: float) -> None:
        """Use up a rate's start at this time."""
        assert self.rule
        self.next_start = start + self.rule.interval

    def drop(self, gone: Iterable[Holder]) -> None:
        """Free these slots, except those that have been taken again since they were read."""
        as_read = {holder[:2] for holder in gone}
        self.holders = [holder for holder in self.holders if holder[:2] not in as_read]
        self.woken = [holder for holder in self.woken if holder[:2] not in as_read]

    def next_to_look_at(self) -> list[Holder]:
        """Return the holders of a few owners, and other ones the next time."""
        owners = sorted({holder.entry.owner for holder in self.holders})
        chosen = set(islice(cycle(owners), start := self.looked_at % max(1, len(owners)), start + _OWNERS_A_SWEEP))
        self.looked_at = start + _OWNERS_A_SWEEP
        return [holder for holder in self.holders if holder.entry.owner in chosen]

    def fill(self, now: float, settings: Settings) -> list[Holder]:
        """Take from the line all that there is room for, and return those that may be waiting to be woken.

        Every change ends with this, which also sets when a sweeper must look.
        """
        if self.rule is None:
            self.is_unused = True
            return []
        room = self._room(self.rule, now)
        stored = dict(self.first_waiters(room + 2))
        line = sorted((stored | self.joined).items(), key=lambda waiter: waiter[1])
        taken = [entry for entry, _ in line[:room]]
        self.has_waiters = len(line) > room
        self.left += [entry for entry in taken if entry in stored]
        holding = {holder.entry for holder in self.holders}
        for entry in taken:
            self.joined.pop(entry, None)
            if self.rule.is_limit:
                self.woken.append(Holder(entry, self._unused_time(entry, now)))
            elif entry in holding:
                self.hold(entry, now)
            else:
                self.holders.append(Holder(entry, now))
        self.is_unused = not (self.holders or self.woken or self.has_waiters or self.next_start > now)
        to_wake = set(taken if self.rule.is_limit else self.left)
        self.check_at = min(self.check_at, now + self._pause(self.rule, now, settings, is_waking=bool(to_wake)))
        return [holder for holder in (self.woken if self.rule.is_limit else self.holders) if holder.entry in to_wake]

    def _unused_time(self, entry: Entry, now: float) -> float:
        """Return `now`, or just after it if the entry has that time already. `drop` tells its holders apart by it."""
        return max([now, *(holder.at + 1e-6 for holder in (*self.holders, *self.woken) if holder.entry == entry)])

    def _room(self, rule: Rule, now: float) -> int:
        if rule.kind == "rate":
            free = 1 + math.floor((now + LEAD - max(now, self.next_start)) / rule.interval)
        else:
            free = rule.size - len({holder.entry.owner for holder in self.holders})
        if free <= 0 or not rule.is_limit:
            return max(0, free)
        # Those that did not come may have no worker, nor may many behind them. So each round wakes twice as many.
        return max(0, min(free + self.unanswered, _MAX_WOKEN) - len(self.woken))

    def _pause(self, rule: Rule, now: float, settings: Settings, *, is_waking: bool) -> float:
        if rule.kind == "rate" and self.has_waiters:
            due_in = max(0.0, self.next_start - now) + len(self.woken) * rule.interval - LEAD
            return max(_SHORTEST_PAUSE, min(due_in, settings.sweep_interval) if self.woken else due_in)
        if self.has_waiters or self.woken or is_waking:
            return settings.sweep_interval
        return max(_IDLE_LEASES * settings.lease, self.next_start - now)


def limited(run_id: str, link: Link) -> Entry:
    """Return the entry of a link under a limit. It is good for one epoch, and so for at most one attempt."""
    return Entry(json.dumps([run_id, link.name, link.epoch]), run_id, link.name, link.epoch)


def text_request(run_id: str, text: str, position: float) -> Request:
    """Return a run's request for an exclusive text."""
    return Request(Rule("exclusive", text, f"{TEXT_LABEL} {text!r}", 1), Entry(run_id, run_id), position)


def places_of(run: RunRecord, link: Link) -> tuple[Place, ...]:
    """Return the places that a link needs, outermost first: those of its run's ancestors, and then its own."""
    own = (
        Place(f"{one.group} of run {run.id!r}", one.last, one.position, one.concurrency)
        for one in link.plan.groups
        if one.concurrency and link.revisit is None
    )
    return (*run.places, *own)


def label_of(place: Place) -> str:
    """Return what a link that waits for this place is blocked by."""
    return f"a place in {place.group} (ckpt_concurrency={place.size})"


def requests_of(run: RunRecord, link: Link | None) -> tuple[Request, ...]:
    """Return what a run must have, in this order, before a link of it is sent.

    The text comes first: nobody keeps a place while they wait for one, so no two can wait for each other.
    """
    found = [text_request(run.id, run.exclusive, link.queued_at or 0.0 if link else 0.0)] if run.exclusive else []
    for place in places_of(run, link) if link else run.places:
        rule = Rule("group", place.group, label_of(place), place.size)
        entry = Entry(place.member, run.id, "" if place in run.places else place.member)
        found.append(Request(rule, entry, place.position))
    return tuple(found)


def _holders(stored: Iterable[tuple[tuple[str, str, str, int], float, str]]) -> list[Holder]:
    return [Holder(Entry(*entry), float(at), witness) for entry, at, witness in stored]


_FORM = StoredForm(
    Semaphore,
    rule=StoredForm(Rule, kind="kind", name="name", label="label", size="size", interval="interval", task="task"),
    holders=Field("holders", load=_holders),
    woken=Field("woken", load=_holders),
    unanswered="unanswered",
    next_start="next_start",
    check_at="check_at",
    looked_at="looked_at",
    extra="extra",
)


def dump_semaphore(semaphore: Semaphore) -> str:
    """Encode a semaphore, without its line."""
    return json.dumps(spread_unknown(_FORM.dump(semaphore)), separators=(",", ":"))


def load_semaphore(stored: str | bytes | None, first_waiters: Callable[[int], list[tuple[Entry, float]]]) -> Semaphore:
    """Decode a semaphore, or return a new one. `first_waiters` reads the head of its line."""
    found = _FORM.load(gather_unknown(json.loads(stored), _FORM.names)) if stored else Semaphore()
    return replace(found, first_waiters=first_waiters)


def dump_entry(entry: Entry) -> str:
    """Encode a waiter."""
    return json.dumps(entry, separators=(",", ":"))


def load_entry(stored: str | bytes) -> Entry:
    """Decode a waiter."""
    return Entry(*json.loads(stored))

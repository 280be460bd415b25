"""Frees the slots that their holders no longer need, and wakes those who are next in line.

A holder is read from its semaphore first, and judged by its run after that. Each take changes the holder, so a slot
that is taken again meanwhile stays. The functions return the changes that they have made to runs, to be passed on.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, takewhile

from celery_ckpt.engine import rest
from celery_ckpt.engine.core import Engine, log
from celery_ckpt.errors import RunDamaged, RunPruned, StoreRefused, UnknownRun
from celery_ckpt.model.commands import Change
from celery_ckpt.model.records import CHECKS, CHILD, Link, Place, RunRecord, Snapshot
from celery_ckpt.model.semaphores import (
    TEXT_LABEL,
    UNSTORED,
    Entry,
    Holder,
    Request,
    Rule,
    Semaphore,
    label_of,
    places_of,
)
from celery_ckpt.store.backend import Locked, NewerRun

# One call looks at about this many waiters that have left, and leaves the rest to a sweeper.
_MAX_GONE = 300
_WITNESS_FROM = 10


def free(engine: Engine, rules: Sequence[Rule], entry: Entry) -> list[Change]:
    """Free the slots of a limited link whose attempt has ended."""

    def leave(semaphores: list[Semaphore], now: float) -> list[list[Holder]]:
        for semaphore in semaphores:
            semaphore.drop([holder for holder in semaphore.holders if holder.entry == entry])
        return [semaphore.fill(now, engine.settings) for semaphore in semaphores]

    woken = engine.store.backend.change_semaphores([rule.key for rule in rules], leave)
    return [change for rule, holders in zip(rules, woken, strict=True) for change in wake(engine, rule, holders)]


def wake(engine: Engine, rule: Rule, woken: Sequence[Holder]) -> list[Change]:
    """Queue the links of waiters that have just been taken from the line. Others follow for those that have left."""
    review = _Review(engine, rule)
    review.go_on(woken)
    return review.changes


def join(engine: Engine, requests: Sequence[Request]) -> list[Change]:
    """Put requests to one semaphore in its line, unless their owners have a slot.

    Whoever has blocked a link does this once more, since a store that went back meanwhile has lost the first.
    """
    rule = requests[0].rule

    def change(semaphores: list[Semaphore], now: float) -> list[Holder]:
        [semaphore] = semaphores
        semaphore.rule = rule
        woken = {holder.entry for holder in semaphore.woken}
        for _, entry, position in requests:
            if entry not in woken and (rule.is_limit or not semaphore.has(entry.owner)):
                semaphore.joined[entry] = position
        return semaphore.fill(now, engine.settings)

    return wake(engine, rule, engine.store.backend.change_semaphores([rule.key], change))


def release(engine: Engine, key: str, owner: str | None = None) -> list[Change]:
    """Free one owner's slot, or everyone's, if it is no longer needed. A holder's blocked links are woken."""
    semaphore, _ = engine.store.backend.read_semaphore(key)
    if semaphore.rule is None:
        return []
    review = _Review(engine, semaphore.rule)
    if gone := review.look_at([holder for holder in semaphore.holders if owner in (None, holder.entry.owner)]):
        review.go_on(review.drop(gone))
    elif review.witnesses:
        review.go_on(review.drop([]))
    return review.changes


def sweep(engine: Engine, key: str) -> list[Change]:
    """Do for a semaphore whatever a crash, a cancel or a missing worker has left undone, if that is due."""
    settings = engine.settings

    def begin(semaphores: list[Semaphore], now: float) -> tuple[Semaphore, float, list[Holder], list[Holder]] | None:
        [semaphore] = semaphores
        if semaphore.check_at > now and semaphore.rule and not engine.publisher.eager:  # another sweeper was first
            return None
        semaphore.check_at = math.inf
        return semaphore, now, semaphore.fill(now, settings), semaphore.next_to_look_at()

    if (begun := engine.store.backend.change_semaphores([key], begin)) is None or (rule := begun[0].rule) is None:
        return []
    (semaphore, now, woken, some), review = begun, _Review(engine, rule)
    review.go_on(woken)
    lapsed = [one for one in semaphore.woken if one.at + settings.sweep_interval <= now]
    gone = review.look_at([holder for holder in some if holder not in woken])
    if len(gone) == len(some) or engine.publisher.eager:  # what has left all these may have left more
        gone += review.look_at([holder for holder in semaphore.holders if holder not in (*some, *woken)])
    # Their waker may have died first.
    gone += [holder for holder in lapsed if review.wake_waiter(holder) is not None]
    if gone or lapsed or review.witnesses:
        review.go_on(review.drop(gone, unanswered=len(lapsed)))
    return review.changes


class _Review:
    """One pass over some holders of a semaphore."""

    def __init__(self, engine: Engine, rule: Rule) -> None:
        self.changes: list[Change] = []
        self.witnesses: dict[Holder, str] = {}
        self._engine, self._store, self._rule = engine, engine.store, rule

    def go_on(self, woken: Sequence[Holder]) -> None:
        """Wake those that were taken from the line, and take more for those that have left it."""
        left = 0
        for rounds in count():
            is_limit = self._rule.is_limit
            gone = [one for one in woken if self.wake_waiter(one) is False] if is_limit else self.look_at(woken)
            if not gone or left > _MAX_GONE:
                return
            left += len(gone)
            woken = self.drop(gone, unanswered=len(gone) if rounds > 3 else 0)

    def drop(self, gone: Sequence[Holder], unanswered: int = 0) -> list[Holder]:
        """Free these slots, and return who gets them."""

        def change(semaphores: list[Semaphore], now: float) -> list[Holder]:
            [semaphore] = semaphores
            semaphore.drop(gone)
            semaphore.unanswered += unanswered
            semaphore.holders = [
                one._replace(witness=self.witnesses.get(one, one.witness)) for one in semaphore.holders
            ]
            return semaphore.fill(now, self._engine.settings)

        return self._store.backend.change_semaphores([self._rule.key], change)

    def look_at(self, holders: Sequence[Holder]) -> list[Holder]:
        """Return the holders that no longer need their slot, and wake the blocked links of the others."""
        needs = {"group": self._needs_place, "exclusive": self._needs_text}.get(self._rule.kind, self._needs_slot)
        is_needed = {holder: self._asking(holder, partial(needs, holder)) is not False for holder in holders}
        by_owner: dict[str, bool] = defaultdict(bool)
        for holder in holders:
            by_owner[holder.entry.owner] |= is_needed[holder]
        # A member keeps its entry while its child run has one, so that it has its place when the child ends.
        return [one for one in holders if not (by_owner[one.entry.owner] if one.entry.link else is_needed[one])]

    def wake_waiter(self, waiter: Holder) -> bool | None:
        """Queue a link that was blocked by a limit. Return False if it has moved on, and None if that is not known."""

        def queue() -> bool:
            while True:
                snapshot = self._store.read(waiter.entry.run, [waiter.entry.link])
                links = [link for link in snapshot.links if link.epoch == waiter.entry.epoch]
                # One that is still queued is about to be blocked. A new epoch keeps it from that.
                if snapshot.run.halted or not (links and (links[0].blocked_by or links[0].state == "QUEUED")):
                    return False
                if self._queue(snapshot, links):
                    return True

        return self._asking(waiter, queue)

    def _asking(self, holder: Holder, ask: Callable[[], bool]) -> bool | None:
        """Ask a holder's run. Return None if only that run cannot answer, which must not hold up the others."""
        try:
            return ask()
        except RunPruned:
            return False
        except (NewerRun, RunDamaged, Locked, StoreRefused) as error:
            if isinstance(error, RunDamaged) and self._store.run_record(holder.entry.run).cancelled:
                return False
            log.info("Run %r keeps its turn at %s for now: %s", holder.entry.run, self._rule.label, error)
            return None
        except UnknownRun:
            return holder.witness == UNSTORED and self._is_recent(holder, self._store.backend.now())

    def _needs_slot(self, holder: Holder) -> bool:
        while True:
            snapshot = self._store.read(holder.entry.run, [holder.entry.link])
            links = [link for link in snapshot.links if link.epoch == holder.entry.epoch]
            if not links or links[0].state != "QUEUED" or snapshot.run.halted:
                return bool(links) and links[0].state == "STARTED"
            if self._is_recent(holder, snapshot.now):  # its worker is about to claim it
                return True
            # That worker may be only frozen. Under a new epoch, its claim fails.
            if self._queue(snapshot, links):
                return False

    def _needs_text(self, holder: Holder) -> bool:
        run = self._store.read(holder.entry.run, ()).run
        if run.blocked and not run.halted:
            self._wake_blocked(partial(self._store.read, run.id))
        return rest.needs_its_text(self._store, run)

    def _needs_place(self, holder: Holder) -> bool:
        store, (owner, run_id, last, _) = self._store, holder.entry
        seen = store.read(run_id, [holder.witness] if holder.witness and last else ())
        if seen.run.halted and not seen.run.is_busy:
            return False
        if any(
            self._is_under_way(owner, seen.run, link) and link.blocked_by != self._rule.label for link in seen.links
        ):
            return True
        if not (last or seen.run.blocked):
            return seen.run.is_busy and self._is_among(owner, seen.run.places)
        snapshot = self._wake_blocked(partial(store.read_member, run_id, last) if last else partial(store.read, run_id))
        # The last first: in a wide member, that one ends last.
        witness = next(
            (link for link in reversed(snapshot.links) if self._is_under_way(owner, snapshot.run, link)), None
        )
        if witness and last and len(snapshot.links) >= _WITNESS_FROM:
            self.witnesses[holder] = witness.name
        return witness is not None

    def _is_among(self, owner: str, places: Sequence[Place]) -> bool:
        """Return whether an owner is still in this group. After a rewind or a replan, the name may be another's."""
        return any((place.group, place.member) == (self._rule.name, owner) for place in places)

    def _is_under_way(self, owner: str, run: RunRecord, link: Link) -> bool:
        if not self._is_among(owner, places_of(run, link)):
            return False
        if link.state == "STARTED" or run.halted:
            return link.state == "STARTED"
        if link.blocked_by == CHILD:
            # A child that is blocked has an entry of its own.
            children = self._store.backend.records([link.plan.child or ""])
            return any(child.is_busy or rest.has_outcome(self._store, child) for child in children)
        # Nobody keeps a place while they wait for what is taken before it, or two could wait for each other.
        outer = map(label_of, takewhile(lambda place: place.group != self._rule.name, places_of(run, link)))
        is_blocked = link.blocked_by is not None and not link.blocked_by.startswith((TEXT_LABEL, *outer))
        return link.state == "QUEUED" or is_blocked or link.needs == CHECKS

    def _wake_blocked(self, read: Callable[[], Snapshot]) -> Snapshot:
        """Queue the links that this semaphore has blocked, and return them and the others as they were before."""
        while True:
            snapshot = read()
            blocked = [link for link in snapshot.links if link.blocked_by == self._rule.label]
            if snapshot.run.halted or not blocked or self._queue(snapshot, blocked):
                return snapshot

    def _queue(self, snapshot: Snapshot, links: Sequence[Link]) -> bool:
        if change := self._store.unblock(snapshot, links, self._engine.settings.grace):
            self.changes.append(change)
        return change is not None

    def _is_recent(self, holder: Holder, now: float) -> bool:
        return now < holder.at + self._engine.settings.lease

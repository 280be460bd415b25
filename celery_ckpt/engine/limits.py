"""Takes a link's slots and starts under its task's `ckpt_limits`, all or none, just before its claim.

A slot is good for one epoch of the link. It is needed while that is claimed, so it ends with the lease.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from celery_ckpt.engine import outbox, slots
from celery_ckpt.engine.core import Engine, decode_arguments
from celery_ckpt.errors import InvalidSetting, UnreadableValue
from celery_ckpt.limits import Limit
from celery_ckpt.model.commands import Claim
from celery_ckpt.model.records import Link
from celery_ckpt.model.semaphores import LIMIT_LABEL, Entry, Holder, Request, Rule, Semaphore, limited
from celery_ckpt.model.transitions import may_claim
from celery_ckpt.payload.digest import digest
from celery_ckpt.payload.failures import Failure

# A start that is later than this, and than half its rate's interval, would crowd the next one.
_LATE = 0.02
_CHECK_EVERY, _LAST_CHECK = 1.0, 0.4  # in seconds. A later check could make the start late


class Turn:
    """What one message has taken under its task's limits."""

    def __init__(self, engine: Engine, limits: Sequence[Limit]) -> None:
        # If set, nothing was taken. The link is claimed only to end with this.
        self.problem: InvalidSetting | UnreadableValue | None = None
        self._engine = engine
        self._limits = limits
        self._rules: list[Rule] = []
        self._entry: Entry | None = None
        self._start_at: float | None = None  # by this process's clock

    def take(self, wanted: Claim) -> bool:
        """Return whether the link may be claimed. If not, it has been blocked, or the message is stale."""
        engine, ticket = self._engine, wanted.ticket
        snapshot = engine.store.read(ticket.run, [ticket.link])
        if not (snapshot.links and may_claim(snapshot.run, link := snapshot.links[0], wanted)):
            return False
        if link.revisit == "check":
            return True
        entry, position = limited(ticket.run, link), link.blocked_at or snapshot.now
        try:
            self._rules = self._rules_for(ticket.run, link)
            full = self._take(entry, position)
        except (InvalidSetting, UnreadableValue) as error:
            self.problem = error
            return True
        if full and (change := engine.store.block(snapshot, [link], full.label, engine.settings.grace)):
            outbox.pass_on(engine, [change])
            with outbox.leaving_to_a_sweeper(ticket.run):
                outbox.pass_on(engine, slots.join(engine, [Request(full, entry, position)]))
        return full is None

    def end(self, *, has_ended: bool) -> None:
        """Free the slots. Unless an attempt `has_ended`, a copy of the message may be using them."""
        engine, entry, self._entry = self._engine, self._entry, None
        if entry and (held := [rule for rule in self._rules if rule.kind == "concurrency"]):
            with outbox.leaving_to_a_sweeper(entry.run):
                if has_ended:
                    outbox.pass_on(engine, slots.free(engine, held, entry))
                else:
                    outbox.pass_on(
                        engine, [one for rule in held for one in slots.release(engine, rule.key, entry.owner)]
                    )

    def wait_for_start(self, retrying: Callable[[Callable[[], float]], float], check: Callable[[], None]) -> None:
        """Wait for the start that came with the slots or, once that is used or missed, for another.

        A long wait calls `check` now and then, which may end the attempt.
        """
        engine, rates = self._engine, [rule for rule in self._rules if rule.kind == "rate"]
        late = max(_LATE, min((rule.interval for rule in rates), default=0.0) / 2)
        while rates:
            start_at = retrying(lambda: self._reserve(rates)) if self._start_at is None else self._start_at
            self._start_at = None
            while not engine.publisher.eager and (left := start_at - time.monotonic()) > _LAST_CHECK:
                engine.publisher.pause(min(left - _LAST_CHECK / 2, _CHECK_EVERY))
                check()
            engine.publisher.pause(max(0.0, start_at - time.monotonic()))
            if time.monotonic() - start_at <= late or engine.publisher.eager:
                return
            late *= 2  # or a slow store would keep it here for ever

    def _rules_for(self, run_id: str, link: Link) -> list[Rule]:
        engine, arguments = self._engine, None
        if any(callable(limit.key) for limit in self._limits):
            arguments = decode_arguments(engine.codec, engine.store.inputs(run_id, link))
        found: dict[str, Rule] = {}
        for limit in self._limits:
            key = _key_of(link.plan.task, limit, arguments)
            # Labels are stored in the clear.
            shown = f"of {link.plan.task}" if callable(limit.key) and engine.codec.cipher else repr(key[:200])
            for rule in rules_of(link.plan.task, limit, key, shown):
                if (other := found.setdefault(rule.key, rule)).numbers != rule.numbers:
                    raise conflict(rule, other)
        return list(found.values())

    def _take(self, entry: Entry, position: float) -> Rule | None:
        """Take every slot and start, or else get in line for the first that is missing, and return that."""
        engine, rules = self._engine, self._rules

        def take(semaphores: list[Semaphore], now: float) -> tuple[Rule | None, float, list[list[Holder]]]:
            self._adopt(semaphores, rules)
            for semaphore in semaphores:
                # Waking gives a link a new epoch. A stalled copy of an older message must not answer for it.
                own = (one for one in semaphore.woken if (one.entry.run, one.entry.link) == (entry.run, entry.link))
                semaphore.drop([one for one in own if one.entry.epoch < entry.epoch])
                semaphore.unanswered = 0
            # Eager mode has no sweeper to wake it for a rate, so there it waits in its own process.
            asked = (one for one in semaphores if not (engine.publisher.eager and one.rule and one.rule.interval))
            full = next((semaphore for semaphore in asked if not semaphore.admits(entry, now)), None)
            start_at = time.monotonic()
            if full:
                full.joined[entry] = position
            else:
                start_at += _use_start(semaphores, now)
                for semaphore in semaphores:
                    if semaphore.rule and semaphore.rule.size:
                        semaphore.hold(entry, now)
            return (
                full.rule if full else None,
                start_at,
                [semaphore.fill(now, engine.settings) for semaphore in semaphores],
            )

        full, start_at, woken = engine.store.backend.change_semaphores([rule.key for rule in rules], take)
        if full is None:
            self._entry, self._start_at = entry, start_at
        self._wake(rules, woken)
        return full

    def _reserve(self, rates: Sequence[Rule]) -> float:
        """Take the next start under these rates, however far ahead, and return its time."""

        def reserve(semaphores: list[Semaphore], now: float) -> tuple[float, list[list[Holder]]]:
            for semaphore, rule in zip(semaphores, rates, strict=True):
                semaphore.rule = rule
            start_at = time.monotonic() + _use_start(semaphores, now)
            return start_at, [semaphore.fill(now, self._engine.settings) for semaphore in semaphores]

        start_at, woken = self._engine.store.backend.change_semaphores([rule.key for rule in rates], reserve)
        self._wake(rates, woken)
        return start_at

    def _adopt(self, semaphores: Sequence[Semaphore], rules: Sequence[Rule]) -> None:
        """Give semaphores this code's numbers, as after a deploy. Refuse if this code has the stored ones too."""
        for semaphore, rule in zip(semaphores, rules, strict=True):
            stored = semaphore.rule
            if stored and stored.task != rule.task and stored.numbers != rule.numbers:
                known = self._engine.catalog(stored.task)
                for limit in known.options.limits if known else ():
                    may_match = callable(limit.key) or digest(limit.key or stored.task) == stored.name
                    if may_match and any(one.numbers == stored.numbers for one in rules_of(stored.task, limit, "", "")):
                        raise conflict(rule, stored)
            semaphore.rule = rule

    def _wake(self, rules: Sequence[Rule], woken: Sequence[Sequence[Holder]]) -> None:
        for rule, holders in zip(rules, woken, strict=True):
            with outbox.leaving_to_a_sweeper(rule.label):
                outbox.pass_on(self._engine, slots.wake(self._engine, rule, holders))


def rules_of(task: str, limit: Limit, key: str, shown: str) -> Iterator[Rule]:
    """Yield a limit's rules under a key. A concurrency and a rate are two semaphores."""
    name = digest(key)
    if limit.concurrency:
        label = f"{LIMIT_LABEL} {shown} (concurrency={limit.concurrency})"
        yield Rule("concurrency", name, label, size=limit.concurrency, task=task)
    if limit.interval:
        yield Rule("rate", name, f"{LIMIT_LABEL} {shown} (rate={limit.rate})", interval=limit.interval, task=task)


def conflict(rule: Rule, other: Rule) -> InvalidSetting:
    """Return the error for two numbers under one key."""
    return InvalidSetting(
        f"One key has two numbers: {rule.task} has {rule.label}, and {other.task} has {other.label}. "
        "Give both the same Limit, or keys of their own."
    )


def _use_start(semaphores: Sequence[Semaphore], now: float) -> float:
    """Use up the first start that all rates allow, and return how far ahead it is."""
    rates = [semaphore for semaphore in semaphores if semaphore.rule and semaphore.rule.interval]
    start = max([now, *(semaphore.next_start for semaphore in rates)])
    for semaphore in rates:
        semaphore.start_at(start)
    return start - now


def _key_of(task: str, limit: Limit, arguments: tuple[list[Any], dict[str, Any]] | None) -> str:
    if not (callable(limit.key) and arguments):
        return limit.key if isinstance(limit.key, str) else task
    advice = "Its body has not run. Fix the function, then resume the run."
    try:
        key = limit.key(*arguments[0], **arguments[1])
    except Exception as error:
        raise InvalidSetting(f"The key of a limit of {task} raised {Failure.of(error).summary}. {advice}") from error
    if type(key) is not int and not (isinstance(key, str) and key):
        raise InvalidSetting(f"The key of a limit of {task} must be text or a whole number, not {key!r:.60}. {advice}")
    return str(key)

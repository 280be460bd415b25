"""Lets a link's message be published only once its run has its exclusive text, and its member a place in its group.

Every message asks, so whatever starts a link again takes its turn again. One that must wait is blocked.
"""

from collections.abc import Collection, Sequence

from celery_ckpt.engine import children, rest, slots
from celery_ckpt.engine.core import Engine
from celery_ckpt.engine.outcomes import failed_unsent
from celery_ckpt.errors import InvalidChain, RunBusy
from celery_ckpt.model.commands import Change, OutboxMessage
from celery_ckpt.model.records import Link, RunRecord
from celery_ckpt.model.semaphores import (
    TEXT_LABEL,
    UNSTORED,
    Entry,
    Holder,
    Request,
    Semaphore,
    requests_of,
    text_request,
)

_MAX_WAITERS_SEARCHED, _BLOCKED_AT_ONCE = 1000, 100
# Queued links, each with its request to one semaphore.
Askers = Sequence[tuple[Link, Request]]


class Admission:
    """Judges one batch of messages. `changes` are those that it has made to runs, to be passed on."""

    def __init__(self, engine: Engine) -> None:
        self.changes: list[Change] = []
        self._engine = engine
        self._granted: set[tuple[str, Entry]] = set()
        self._blocked: set[tuple[str, str, int]] = set()
        self._cancels: dict[str, list[Change]] = {}

    def admits(self, message: OutboxMessage) -> bool:
        """Return whether a message may be published. If not, its link is blocked, cancelled or has moved on."""
        if (message.run_id, message.link.name, message.link.epoch) in self._blocked:
            return False
        if message.is_new_child and message.run_id not in self._cancels:
            self._cancels[message.run_id] = children.cancel_orphan(self._engine, message.run_id)
            self.changes += self._cancels[message.run_id]
        return not self._cancels.get(message.run_id) and all(
            self._acquire(message, request) for request in message.requests
        )

    def _acquire(self, message: OutboxMessage, request: Request) -> bool:
        engine, (rule, entry, _) = self._engine, request
        if (rule.key, entry) in self._granted:
            return True
        askers: Askers = [(message.link, request)]
        holding = self._take(askers, if_in_use=bool(entry.link))
        if holding is None or (not entry.link and entry not in holding):
            # All get in line at once. So a group starts in order whoever publishes it, and a wide run waits cheaply.
            askers = self._all_asking(message.run_id, request)
            holding = self._take(askers) or ()
        self._granted |= {(rule.key, one.entry) for _, one in askers if one.entry in holding}
        if waiting := [link for link, one in askers if one.entry not in holding]:
            # A sweeper that takes one of these links refuses the whole write, so a wide one might never apply.
            for start in range(0, len(waiting), _BLOCKED_AT_ONCE):
                self._block(message.run_id, waiting[start : start + _BLOCKED_AT_ONCE], request)
            self.changes += slots.join(engine, [one for _, one in askers if one.entry not in holding])
            # Its turn may have come before it was blocked, and woken nothing.
            self.changes += slots.release(engine, rule.key, None if entry.link and len(askers) > 1 else entry.owner)
        return (rule.key, entry) in self._granted

    def _all_asking(self, run_id: str, request: Request) -> Askers:
        """Return the run's queued links that need this semaphore, once they have all that comes before it."""
        snapshot, found = self._engine.store.read(run_id), []
        for link in snapshot.links:
            is_due = link.state == "QUEUED" and ((link.due_at or 0.0) <= snapshot.now or self._engine.publisher.eager)
            for one in requests_of(snapshot.run, link) if is_due and not snapshot.run.halted else ():
                if one.rule == request.rule:
                    found.append((link, one))
                elif (one.rule.key, one.entry) not in self._granted:
                    break
        return found

    def _take(self, askers: Askers, *, if_in_use: bool = False) -> Collection[Entry] | None:
        """Put requests in line, and return who has a slot. With `if_in_use`, a new semaphore gives None."""
        if not askers:
            return ()
        rule = askers[0][1].rule

        def take(semaphores: list[Semaphore], now: float) -> tuple[set[Entry] | None, list[Holder]]:
            [semaphore] = semaphores
            if if_in_use and semaphore.rule is None:
                return None, semaphore.fill(now, self._engine.settings)
            semaphore.rule = rule
            for link, (_, entry, position) in askers:
                if semaphore.has(entry.owner):
                    semaphore.hold(entry, now, link.name)
                else:
                    semaphore.joined[entry] = position
            woken = semaphore.fill(now, self._engine.settings)
            return {holder.entry for holder in semaphore.holders}, woken

        holding, woken = self._engine.store.backend.change_semaphores([rule.key], take)
        self.changes += slots.wake(self._engine, rule, woken)
        return holding

    def _block(self, run_id: str, links: Sequence[Link], request: Request) -> None:
        engine, (rule, _, _) = self._engine, request
        epochs = {link.name: link.epoch for link in links}
        self._blocked |= {(run_id, name, epoch) for name, epoch in epochs.items()}
        while True:
            snapshot = engine.store.read(run_id, epochs)
            queued = [link for link in snapshot.links if (link.state, link.epoch) == ("QUEUED", epochs[link.name])]
            if not queued:
                return
            if rule.kind == "exclusive" and (ancestors := _deadlock(engine, snapshot.run)):
                failed, event = failed_unsent(engine, snapshot.run, queued[0], _deadlock_error(snapshot.run, ancestors))
                change = engine.store.change_queued(run_id, (queued[0], failed), {}, event, engine.settings.grace)
                self.changes += [change] if change else []
            elif change := engine.store.block(snapshot, queued, rule.label, engine.settings.grace):
                self.changes.append(change)
                return


def queue_for_text(engine: Engine, run: RunRecord) -> list[Change]:
    """Put a run in line for its text, though it has no message to ask with."""
    return slots.join(engine, [text_request(run.id, run.exclusive or "", run.created_at)])


def restore_turn(engine: Engine, run: RunRecord, links: Sequence[Link]) -> None:
    """Give an imported run the text that it had, or its place in line. Its holder may be imported after it."""
    waiting = [link for link in links if (link.blocked_by or "").startswith(TEXT_LABEL)]
    is_waiting = bool(waiting) or not any(link.attempts for link in links)
    position = min((link.queued_at or run.created_at for link in waiting), default=run.created_at)
    rule, entry, _ = text_request(run.id, run.exclusive or "", position)

    def restore(semaphores: list[Semaphore], now: float) -> None:
        [semaphore] = semaphores
        semaphore.rule, semaphore.check_at = rule, min(semaphore.check_at, now + engine.settings.lease)
        if not (is_waiting or semaphore.holders):
            semaphore.hold(entry, now)
        elif not semaphore.has(entry.owner):
            semaphore.joined[entry] = position

    if rest.needs_its_text(engine.store, run):
        engine.store.backend.change_semaphores([rule.key], restore)


def take_text(engine: Engine, run_id: str, text: str) -> tuple[RunBusy | None, list[Change]]:
    """Take a text for a run that is about to be stored or resumed. Return the error to raise if another has it."""
    rule, entry, _ = text_request(run_id, text, 0.0)

    def take(semaphores: list[Semaphore], now: float) -> tuple[str, list[Holder]]:
        [semaphore] = semaphores
        semaphore.rule = rule
        woken = semaphore.fill(now, engine.settings)
        if not semaphore.holders or semaphore.has(run_id):
            semaphore.hold(entry, now, UNSTORED)
            semaphore.fill(now, engine.settings)
        return semaphore.holders[0].entry.run, woken

    changes = slots.release(engine, rule.key)
    holder, woken = engine.store.backend.change_semaphores([rule.key], take)
    changes += slots.wake(engine, rule, woken)
    if holder == run_id:
        return None, changes
    busy = RunBusy(f"Run {holder!r} has {rule.label}, so this one was not sent. Send it later.", run_id=run_id)
    busy.holder = holder
    return busy, changes


def _deadlock(engine: Engine, run: RunRecord) -> list[str]:
    """Return the texts of a run's ancestors, if its own text cannot come free before one of those does."""
    ancestors = [text for text in run.texts_above if text]
    behind, pending = set(ancestors), list(ancestors)
    while pending and run.exclusive not in behind:
        semaphore, _ = engine.store.backend.read_semaphore(text_request("", pending.pop(), 0.0).rule.key)
        for waiter in engine.store.backend.records(
            {one.run for one, _ in semaphore.first_waiters(_MAX_WAITERS_SEARCHED)}
        ):
            if waiter.is_live and not waiter.halted:
                pending += set(filter(None, waiter.texts_above)) - behind
                behind.update(pending)
    return ancestors if run.exclusive in behind else []


def _deadlock_error(run: RunRecord, ancestors: Sequence[str]) -> InvalidChain:
    why = "is an ancestor's" if run.exclusive in ancestors else f"is held by a run that waits for {ancestors[-1]!r}"
    return InvalidChain(
        f"Its exclusive text {run.exclusive!r} {why}, so it would wait for ever. Take texts in one order.",
        run_id=run.id,
    )

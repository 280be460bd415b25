"""Runs `effect`s: calls that change another system, with their intent stored before the call.

An effect is `open` from its intent until its result is stored, and then `done`. One that is known not to have happened
is `void`. An attempt that finds one open does not know whether the call landed: the effect is in doubt. `_call` has the
order of the writes.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from celery_ckpt.boundaries.journal import Journal
from celery_ckpt.boundaries.parks import doubt_outcome, park_changed, park_if_passed_over, park_unless_safe_to_start
from celery_ckpt.engine.core import log
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.commands import BoundaryRead
from celery_ckpt.model.names import is_name
from celery_ckpt.model.records import RestoreMark
from celery_ckpt.payload.failures import Failure

# A call begins within this many seconds of sending its intent, or of twice as many each time that the store was slower.
_FRESH_FOR = 1.0


@dataclass(frozen=True, kw_only=True)
class Receiver:
    """What the task has said about the system that an effect calls."""

    lookup: Callable[[str], Any] | None
    settle: float
    idempotent: bool
    not_applied: tuple[type[BaseException], ...]


def run_effect(journal: Journal, name: str, call: Callable[[str], Any], arguments: Any, receiver: Receiver) -> Any:
    """Return an effect's stored result, or else settle any doubt about it and make the call."""
    digest = journal.digest(name, arguments)
    with journal.boundary(name, "effect") as (stored, now):
        if stored and stored.state == "refused":
            _repeat_refusal(journal, stored, digest, receiver)
        # Once more only if the restore mark has changed since the attempt last heard of it.
        while stored is None or stored.state != "done":
            park_unless_safe_to_start(journal, name)
            park_if_passed_over(journal, stored)
            save_refusals(journal)
            mark = journal.restore_mark()
            effect = stored if stored and stored.state == "open" else _not_happened(journal, name, digest, stored)
            effect = _check_after_restore(journal, effect, mark, receiver)
            if effect.state == "open":
                effect = _resolve_doubt(journal, effect, digest, now, receiver)
            if effect.state == "done":
                stored = effect
            elif intent := _begin(journal, before := replace(effect, digest=digest), mark, receiver.settle):
                return _call(journal, before, intent, mark, call, receiver)
        if stored.digest != digest:
            park_changed(journal, name)
        return journal.decode(name, stored.data)


def _not_happened(journal: Journal, name: str, digest: str, stored: Boundary | None) -> Boundary:
    """Return the effect as void, in the generation that it has."""
    void = Boundary(link=journal.link, name=name, kind="effect", state="void", digest=digest)
    return replace(void, generation=stored.generation, at=stored.at) if stored else void


def _check_after_restore(journal: Journal, stored: Boundary, mark: RestoreMark, receiver: Receiver) -> Boundary:
    """Put an effect in doubt, or look it up, if the store has gone back and may have lost its record."""
    if mark.covers(journal.attempt.run) and stored.at < mark.at:
        return journal.write(replace(stored, state="open"), since=mark.at).found[stored.key]
    if mark.is_set and stored.state == "void":
        return _look_up(journal, stored, receiver) or stored
    return stored


def _look_up(journal: Journal, stored: Boundary, receiver: Receiver) -> Boundary | None:
    """Ask the receiver for the effect's key. If it has it, store the result and return the effect as done."""
    value = receiver.lookup(journal.key(stored.name, stored.generation)) if receiver.lookup else None
    return None if value is None else _save_result(journal, stored, value)[0]


def _resolve_doubt(journal: Journal, intent: Boundary, digest: str, now: float, receiver: Receiver) -> Boundary:
    """Return an open effect as done, as void, or still open if it is safe to repeat. Otherwise park or wait.

    `now` is the store's time from before the receiver is asked.
    """
    if done := _look_up(journal, intent, receiver):
        return done
    if receiver.idempotent and intent.digest == digest:
        return intent
    if receiver.lookup is None:
        why = " Its arguments have changed, so it cannot be repeated." if receiver.idempotent else ""
        journal.end(doubt_outcome(journal, why))
    settled_at = max(intent.until or 0.0, intent.at + receiver.settle)
    if now < settled_at:
        journal.suspend(intent.name, settled_at)
    return replace(intent, state="void", until=None)


def _begin(journal: Journal, before: Boundary, mark: RestoreMark, settle: float) -> Boundary | None:
    """Store the intent and return it, if the run goes on. Return None if the restore mark has changed instead."""
    writes = journal.attempt.stored_link.writes
    read = _write_intent(journal, replace(before, state="open"), mark, settle)
    if read.halted and journal.attempt.stored_link.writes > writes:
        _write_not_applied(journal, before, mark)
    journal.stop_if_halted(read)
    return read.found.get(before.key)


def _call(
    journal: Journal,
    before: Boundary,
    intent: Boundary,
    mark: RestoreMark,
    call: Callable[[str], Any],
    receiver: Receiver,
) -> Any:
    """Call the receiver of an effect that has begun, and store the result.

    `before` is written back if this call is not applied: an earlier call's doubt is not this one's to clear.
    """
    key = journal.key(intent.name, intent.generation)
    try:
        value = call(key)
    except receiver.not_applied as error:
        _write_not_applied(journal, before, mark)
        if before.state == "void":
            data = journal.engine.codec.encrypted(Failure.of(error).encode())
            journal.refusals.append((replace(before, state="refused", data=data), mark))
        raise
    journal.fault_point("after_work", intent.name)
    # If the call wrote through a transaction that is still open, nobody knows yet whether it happened.
    journal.refuse_uncommitted(intent.name)
    return _save_result(journal, intent, value)[1]


def _write_intent(journal: Journal, intent: Boundary, mark: RestoreMark, settle: float) -> BoundaryRead:
    """Store the intent under the attempt's fencing token, again and again until the reply comes in time.

    After a late reply the lease may have lapsed, and another attempt may have made the call. Writing again finds that
    out: the token has lost the link, or the store has gone back to before it did, and has a new restore mark.
    """
    if journal.engine.publisher.eager:  # no lease lapses
        return journal.write(intent, duration=settle, mark=mark)
    # A write leaves the lease at least three quarters of its length.
    longest = journal.engine.settings.lease / 2
    fresh_for = min(_FRESH_FOR, longest)
    while True:
        sent_at = time.monotonic()
        read = journal.write(intent, duration=fresh_for + settle, mark=mark)
        if time.monotonic() - sent_at < fresh_for or not read.found:
            return read
        fresh_for = min(2 * fresh_for, longest)


def _write_not_applied(journal: Journal, effect: Boundary, mark: RestoreMark) -> None:
    """Store that this attempt's call did not happen. End the attempt instead if the store has gone back since `mark`.

    The store may then have lost a later attempt whose call did, and the next one must look.
    """
    while not (read := journal.write(effect, mark=mark)).found:
        if read.halted or read.mark.is_set:
            journal.requeue("stopped", "the run was cancelled or has ended" if read.halted else "the store went back")
        mark = read.mark


def _save_result(journal: Journal, intent: Boundary, value: Any) -> tuple[Boundary, Any]:
    data, value = journal.encode(intent.name, value)
    done = replace(intent, state="done", began_at=intent.at if intent.state == "open" else None, until=None, data=data)
    journal.write(done, is_progress=True)
    return done, value


def save_refusals(journal: Journal) -> None:
    """Store the refusals that the body has caught, before its next write.

    That write may be a fallback, so a later attempt must meet the same refusal and not call the receiver again.
    """
    while journal.refusals:
        _write_not_applied(journal, *journal.refusals.pop())


def _repeat_refusal(journal: Journal, refused: Boundary, digest: str, receiver: Receiver) -> NoReturn:
    error = Failure.decode(refused.data, journal.engine.codec).to_exception(journal.attempt.run_id, journal.link)
    story = (
        f"{refused.name!r} was refused, and the body went on to another write. To try it again, call "
        f"rewind({journal.link!r}, forget=[({journal.link!r}, {refused.name!r})])."
    )
    if refused.digest != digest or not isinstance(error, receiver.not_applied):
        journal.park("changed", story)
    log.info("Run %r: %s", journal.attempt.run_id, story)
    raise error


def effects_of(journal: Journal, name: str | None) -> dict[str, Any]:
    """Return the results of another link's effects and atomic blocks, in the order that they happened."""
    store, run_id, own = journal.engine.store, journal.attempt.run_id, journal.attempt.link
    name = own.plan.undoes if name is None else name
    if name is None or not is_name(name):
        raise journal.usage_error("effects_of() takes a link's name. Only an undo may leave that out.")
    listed = journal.retrying(lambda: store.effects(run_id, name))
    if own.plan.undoes is None and not journal.retrying(lambda: store.precedes(run_id, name, own)):
        raise journal.usage_error(f"No link named {name!r} comes before this one. status() lists the run's links.")
    # A mistyped name would have an undo reverse nothing.
    if not (listed or name == own.plan.undoes or journal.retrying(lambda: store.read(run_id, [name])).links):
        raise journal.usage_error(f"The run has no link named {name!r}. status() lists its links.")
    return {one.name: journal.decode(one.name, one.data) for one in listed if one.state == "done"}

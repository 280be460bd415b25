"""`effect`: a write to another system, with its intent on record before the call."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from celery_ckpt.boundaries.journal import Journal
from celery_ckpt.engine.core import log
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.commands import BoundaryRead, Outcome
from celery_ckpt.model.members import as_member, has_own_name
from celery_ckpt.payload.failures import Failure

# A call begins within this many seconds of sending its intent, or of twice as many each time that the store was slower.
_FRESH_FOR = 1.0


@dataclass(frozen=True, kw_only=True)
class Receiver:
    """What the caller has told us of the other system."""

    lookup: Callable[[str], Any] | None
    settle: float
    idempotent: bool
    not_applied: tuple[type[BaseException], ...]


def run_effect(journal: Journal, name: str, call: Callable[[str], Any], arguments: Any, receiver: Receiver) -> Any:
    digest = journal.digest(name, arguments)
    with journal.boundary(name, "effect") as (stored, now):
        if stored and stored.state == "refused":
            _repeat_refusal(journal, stored, digest, receiver)
        if stored is None or stored.state != "done":
            park_if_in_doubt(journal, f" So {name!r} may not start.", but=name)
            park_if_list_lost(journal)
            save_refusals(journal)
            stored = _check_after_restore(
                journal,
                stored if stored and stored.state == "open" else _not_happened(journal, name, digest, stored),
                receiver,
            )
            if stored.state == "open":
                stored = _resolve_doubt(journal, stored, digest, now, receiver)
            if stored.state != "done":
                return _call(journal, replace(stored, digest=digest), call, receiver)
        if stored.digest != digest:
            park_changed(journal, name)
        return journal.decode(name, stored.data)


def _not_happened(journal: Journal, name: str, digest: str, stored: Boundary | None) -> Boundary:
    void = Boundary(link=journal.link, name=name, kind="effect", state="void", digest=digest)
    return replace(void, generation=stored.generation, at=stored.at) if stored else void


def _check_after_restore(journal: Journal, stored: Boundary, receiver: Receiver) -> Boundary:
    """What is known of an effect that is void or open. A store that has gone back may have lost a call."""
    mark = journal.restore_mark()
    if mark.covers(journal.attempt.run) and stored.at < mark.at:
        return journal.write(replace(stored, state="open"), since=mark.at).found[stored.key]
    if mark.is_set and stored.state == "void":
        return _look_up(journal, stored, receiver) or stored
    return stored


def _look_up(journal: Journal, stored: Boundary, receiver: Receiver) -> Boundary | None:
    """The effect as done, if its receiver has it."""
    value = receiver.lookup(journal.key(stored.name, stored.generation)) if receiver.lookup else None
    return None if value is None else _save_result(journal, stored, value)[0]


def _resolve_doubt(journal: Journal, intent: Boundary, digest: str, now: float, receiver: Receiver) -> Boundary:
    """The effect as done, as void, or still open if it is safe to repeat. `now` is from before the question."""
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


def _call(journal: Journal, before: Boundary, call: Callable[[str], Any], receiver: Receiver) -> Any:
    """`before` is what holds if this call is not applied: an earlier call's doubt is not this one's to clear."""
    intent = replace(before, state="open")
    key, read = journal.key(intent.name, intent.generation), _write_intent(journal, intent, receiver.settle)
    if read.halted:
        journal.write(before)
        journal.stop_if_halted(read)
    try:
        value = call(key)
    except receiver.not_applied as error:
        journal.write(before)
        if before.state == "void":
            journal.refusals.append(
                replace(before, state="refused", data=journal.engine.codec.encrypted(Failure.of(error).encode()))
            )
        raise
    journal.fault_point("after_work", intent.name)
    # If the call wrote through a transaction that is still open, nobody knows yet whether it happened.
    journal.refuse_uncommitted(intent.name)
    return _save_result(journal, intent, value)[1]


def _write_intent(journal: Journal, intent: Boundary, settle: float) -> BoundaryRead:
    """Write the intent until its reply comes in time. After a late one, a successor may have made the call."""
    if journal.engine.publisher.eager:  # no lease lapses
        return journal.write(intent, duration=settle)
    # A write leaves the lease at least three quarters of its length.
    longest = journal.engine.settings.lease / 2
    fresh_for = min(_FRESH_FOR, longest)
    while True:
        sent_at = time.monotonic()
        read = journal.write(intent, duration=fresh_for + settle)
        if time.monotonic() - sent_at < fresh_for:
            return read
        fresh_for = min(2 * fresh_for, longest)


def _save_result(journal: Journal, intent: Boundary, value: Any) -> tuple[Boundary, Any]:
    data, value = journal.encode(intent.name, value)
    done = replace(intent, state="done", until=None, data=data)
    journal.write(done, is_progress=True)
    return done, value


def save_refusals(journal: Journal) -> None:
    """The write that comes next may be a fallback, so a later attempt must not get another answer."""
    while journal.refusals:
        journal.write(journal.refusals.pop())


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


def park_if_in_doubt(journal: Journal, consequence: str, *, but: str | None = None) -> None:
    """Park if the link has a write whose outcome is not known, other than the one named `but`."""
    if journal.doubt not in (None, but):
        journal.end(doubt_outcome(journal, consequence))


def park_if_list_lost(journal: Journal) -> None:
    """Park a member that is named by its place in a list, if a store that went back may have lost another list."""
    link, run = journal.attempt.link, journal.attempt.run
    if link.plan.parent is None or not (mark := journal.restore_mark()).covers(run) or (link.rerun_at or 0.0) > mark.at:
        return
    while link.plan.parent:
        [parent] = journal.retrying(partial(journal.engine.store.read, run.id, [link.plan.parent])).links
        if (parent.finished_at or 0.0) > mark.at and not has_own_name(as_member(link)):
            journal.park(
                "restored",
                f"The store has gone back, and may have lost an earlier replacement of {parent.name!r}. If that had "
                "another list, this member has another's keys. If the list is the same, or there was none, call "
                f"rerun({journal.link!r}), or rerun(all=True). If not, cancel, and send the rest as a new run.",
            )
        link = parent


def doubt_outcome(journal: Journal, consequence: str) -> Outcome:
    name, attempt = journal.doubt or "", journal.attempt.link.attempts
    intent = journal.read_boundaries((journal.link, name)).found.get((journal.link, name))
    if intent and intent.kind == "atomic":
        return journal.park_outcome(
            "doubt",
            f"The block {name!r} may or may not have committed.{consequence} When its database answers, resume "
            f"the run, or call resolve({journal.link!r}, {name!r}, ..., attempt={attempt}), which asks it too.",
        )
    if intent and intent.at == journal.restore_mark().at:
        consequence = f" The store has gone back, and may have lost its record.{consequence}"
    return journal.park_outcome(
        "doubt",
        f"The effect {name!r}, with the key {journal.key(name, intent.generation if intent else 0)}, may or may not "
        f"have happened.{consequence} Ask its receiver, then call "
        f"resolve({journal.link!r}, {name!r}, happened=True, value=...) or happened=False. Pass attempt={attempt}.",
    )


def park_changed(journal: Journal, name: str) -> NoReturn:
    journal.park(
        "changed",
        f"{name!r} has already happened, with other arguments. Put them back and resume, or, to do it again under a "
        f"new key, call rewind({journal.link!r}, forget=[({journal.link!r}, {name!r})]).",
    )

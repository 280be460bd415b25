"""Runs `effect`s: calls that change another system, with their intent stored before the call.

An effect is `open` from its intent until its result is stored, and then `done`. One that is known not to have happened
is `void`. An attempt that finds one open does not know whether the call landed: the effect is in doubt. `_call` has the
order of the writes.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from celery_ckpt.boundaries.journal import Journal
from celery_ckpt.engine.core import log
from celery_ckpt.model.boundaries import KEPT_ON_REWIND, Boundary
from celery_ckpt.model.commands import BoundaryRead, Outcome
from celery_ckpt.model.members import as_member, has_own_name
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
        if stored is None or stored.state != "done":
            park_if_in_doubt(journal, f" So {name!r} may not start.", but=name)
            park_if_list_lost(journal)
            park_if_suspect(journal, name)
            _park_if_passed_over(journal, stored)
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


def _park_if_passed_over(journal: Journal, stored: Boundary | None) -> None:
    """Park before calling an effect again if a later attempt went another way, and made a write that this one has not.

    A resume or a rewind starts the count of retries again, so a body that retried into a fallback comes back here.
    """
    if stored is None or (stored.kind, stored.state) != ("effect", "void") or journal.loops:
        return
    if journal.attempt.link.last_write == stored.name:  # as on any plain retry, which is spared the listing
        return
    writes = partial(journal.engine.store.list_boundaries, journal.attempt.run_id, [journal.link], KEPT_ON_REWIND)
    for other in journal.retrying(writes):
        may_be_done = other.state in ("done", "open")
        if may_be_done and other.at > stored.at and other.place is None and other.name not in journal.used:
            journal.park(
                "changed",
                f"{stored.name!r} did not happen, and a later attempt went on to {other.name!r}, which may be its "
                f"fallback. If so, call skip({journal.link!r}, value=...). If not, call rewind({journal.link!r}, "
                f"forget=[({journal.link!r}, {stored.name!r})]).",
            )


def _not_happened(journal: Journal, name: str, digest: str, stored: Boundary | None) -> Boundary:
    """Return the effect as void, in the generation that it has."""
    void = Boundary(link=journal.link, name=name, kind="effect", state="void", digest=digest)
    return replace(void, generation=stored.generation, at=stored.at) if stored else void


def _check_after_restore(journal: Journal, stored: Boundary, receiver: Receiver) -> Boundary:
    """Put an effect in doubt, or look it up, if the store has gone back and may have lost its record."""
    mark = journal.restore_mark()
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


def _call(journal: Journal, before: Boundary, call: Callable[[str], Any], receiver: Receiver) -> Any:
    """Store the intent, check that the run goes on, call the receiver, and store the result.

    `before` is written back if this call is not applied: an earlier call's doubt is not this one's to clear.
    """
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
    """Store the intent under the attempt's fencing token, again and again until the reply comes in time.

    After a late reply the lease may have lapsed, and another attempt may have made the call. Writing again finds that
    out, and ends this attempt.
    """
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
    """Store the refusals that the body has caught, before its next write.

    That write may be a fallback, so a later attempt must meet the same refusal and not call the receiver again.
    """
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
    """Park if the link has a write whose outcome is not known, other than the one named `but`.

    One that a person has resolved as done is not known to the body until that comes back to it.
    """
    if journal.doubt not in (None, but):
        journal.end(doubt_outcome(journal, consequence))
    if journal.resolved is not None:
        journal.park(
            "changed",
            f"{journal.resolved!r} was resolved as done, and the body has gone another way, as it may after a retry."
            f"{consequence} If its work is done, call skip({journal.link!r}, value=...). To run it with its first "
            f"arguments, call rewind({journal.link!r}). To let it go this way too, call rerun({journal.link!r}).",
        )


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


def park_if_suspect(journal: Journal, name: str) -> None:
    """Park a member that has come back in place of its correction, before it makes a write that it never made."""
    if journal.attempt.link.suspect:
        journal.park(
            "changed",
            f"It has come back to its list in place of a member that has begun its work, and may be another form of "
            f"that. So {name!r} may not start. If it is other business, call rerun({journal.link!r}). If not, call "
            f"skip({journal.link!r}, value=...).",
        )


def doubt_outcome(journal: Journal, consequence: str) -> Outcome:
    """Return the outcome that parks the link over its doubt, with advice for the operator."""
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
    """Park the link, because an effect or block that has happened is now met with other arguments."""
    journal.park(
        "changed",
        f"{name!r} has already happened, with other arguments. Put them back and resume, or, to do it again under a "
        f"new key, call rewind({journal.link!r}, forget=[({journal.link!r}, {name!r})]).",
    )

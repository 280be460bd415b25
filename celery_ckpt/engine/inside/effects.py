"""`effect`: a write to another system, with its intent on record before the call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from celery_ckpt.engine.core import log
from celery_ckpt.engine.inside.journal import Journal
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.copying import replace
from celery_ckpt.model.requests import Outcome
from celery_ckpt.payload.failures import Failure


@dataclass(frozen=True, kw_only=True)
class Receiver:
    """What the caller has told us of the other system."""

    lookup: Callable[[str], Any] | None
    settle: float
    idempotent: bool
    not_applied: tuple[type[BaseException], ...]


def effect(journal: Journal, name: str, call: Callable[[str], Any], arguments: Any, receiver: Receiver) -> Any:
    digest = journal.digest(name, arguments)
    with journal.entering(name, "effect") as (stored, now):
        if stored and stored.state == "open":
            stored = _asked_about(journal, stored, digest, now, receiver)
        if stored and stored.state == "done":
            if stored.digest != digest:
                park_changed(journal, name)
            return journal.decode(name, stored.data)
        if stored and stored.state == "refused":
            _refuse_again(journal, stored, digest, receiver)
        if journal.doubt not in (None, name):
            journal.end(in_doubt(journal, f" So {name!r} may not start."))
        settle_refusals(journal)
        void = Boundary(link=journal.link, name=name, kind="effect", state="void", digest=digest)
        return _called(journal, stored if stored and stored.state == "open" else _after(stored, void), call, receiver)


def _after(stored: Boundary | None, void: Boundary) -> Boundary:
    return replace(void, generation=stored.generation) if stored else void


def _asked_about(journal: Journal, intent: Boundary, digest: str, now: float, receiver: Receiver) -> Boundary:
    """The effect as done, as void, or still open if it is safe to repeat. `now` is from before the question."""
    if receiver.lookup and (value := receiver.lookup(journal.key(intent.name, intent.generation))) is not None:
        return _done(journal, intent, value)[0]
    if receiver.idempotent and intent.digest == digest:
        return intent
    if receiver.lookup is None:
        why = " Its arguments have changed, so it cannot be repeated." if receiver.idempotent else ""
        journal.end(in_doubt(journal, why))
    settled_at = max(intent.until or 0.0, intent.at + receiver.settle)
    if now < settled_at:
        journal.suspend(intent.name, settled_at)
    return replace(intent, state="void", until=None)


def _called(journal: Journal, before: Boundary, call: Callable[[str], Any], receiver: Receiver) -> Any:
    """`before` is what holds if this call is not applied: an earlier call's doubt is not this one's to clear."""
    intent = replace(before, state="open")
    seen = journal.write(intent, lasts=receiver.settle)
    if seen.halted:
        journal.write(before)
        journal.stop_if_halted(seen)
    try:
        value = call(journal.key(intent.name, intent.generation))
    except receiver.not_applied as error:
        journal.write(before)
        if before.state == "void":
            journal.refusals.append(
                replace(before, state="refused", data=journal.engine.codec.sealed(Failure.of(error).encode()))
            )
        raise
    journal.reach("after_work", intent.name)
    # If the call wrote through a transaction that is still open, nobody knows yet whether it happened.
    journal.refuse_uncommitted(intent.name)
    return _done(journal, intent, value)[1]


def _done(journal: Journal, intent: Boundary, value: Any) -> tuple[Boundary, Any]:
    data, value = journal.encode(intent.name, value)
    done = replace(intent, state="done", until=None, data=data)
    journal.write(done, advances=True)
    return done, value


def settle_refusals(journal: Journal) -> None:
    """The write that comes next may be a fallback, so a later attempt must not get another answer."""
    while journal.refusals:
        journal.write(journal.refusals.pop())


def _refuse_again(journal: Journal, refused: Boundary, digest: str, receiver: Receiver) -> NoReturn:
    error = Failure.decode(refused.data, journal.engine.codec).rebuilt(journal.attempt.run_id, journal.link)
    story = (
        f"{refused.name!r} was refused, and the body went on to another write. To try it again, call "
        f"rewind({journal.link!r}, forget=[({journal.link!r}, {refused.name!r})])."
    )
    if refused.digest != digest or not isinstance(error, receiver.not_applied):
        journal.park("changed", story)
    log.info("Run %r: %s", journal.attempt.run_id, story)
    raise error


def in_doubt(journal: Journal, consequence: str) -> Outcome:
    name = journal.doubt or ""
    intent = journal.look((journal.link, name)).found.get((journal.link, name))
    return journal.parking(
        "doubt",
        f"The effect {name!r}, with the key {journal.key(name, intent.generation if intent else 0)}, may or may not "
        f"have happened.{consequence} Ask its receiver, then call "
        f"resolve({journal.link!r}, {name!r}, happened=True, value=...) or happened=False.",
    )


def park_changed(journal: Journal, name: str) -> NoReturn:
    journal.park(
        "changed",
        f"{name!r} has already happened, with other arguments. Put them back and resume, or, to do it again under a "
        f"new key, call rewind({journal.link!r}, forget=[({journal.link!r}, {name!r})]).",
    )

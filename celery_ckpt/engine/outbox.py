"""Passes a stored change on to the broker and the result backend. What fails here, a sweeper repeats."""

from collections.abc import Sequence
from contextlib import suppress

from celery_ckpt.engine import revoking
from celery_ckpt.engine.core import BrokerUnavailable, Engine, Expired, Unsendable, log, this_user
from celery_ckpt.engine.outcomes import sealed
from celery_ckpt.errors import RunParked
from celery_ckpt.model.names import note
from celery_ckpt.model.records import Event, Link, Notice
from celery_ckpt.model.requests import Amendment, Change, Dispatch, Receipt
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.model.transitions import moved
from celery_ckpt.payload.failures import Failure

MAX_DOUBLINGS = 3
MAX_SEND_FAILURES = 3


def backoff(engine: Engine, earlier_sends: int) -> float:
    return engine.settings.resend_after * (1 << min(earlier_sends, MAX_DOUBLINGS))


def deliver(engine: Engine, change: Change) -> None:
    """For a change that a client made."""
    settle(engine, change, publish(engine, change.dispatches))
    engine.courier.drive(change.run.id)


def settle(engine: Engine, change: Change, receipts: Sequence[Receipt], *, in_pool: bool = False) -> None:
    confirm(engine, receipts)
    give_notices(engine, change.run.id, change.notices, in_pool=in_pool)


def ticket_for(engine: Engine, run_id: str, link: Link, stamp: float) -> Ticket:
    return Ticket(
        store=engine.store.identity(),
        namespace=engine.settings.namespace,
        run=run_id,
        link=link.name,
        epoch=link.epoch,
        task_id=link.task_id,
        lane=link.lane or "",
        stamp=stamp,
    )


def publish(engine: Engine, dispatches: Sequence[Dispatch]) -> list[Receipt]:
    receipts = []
    for dispatch in dispatches:
        link = dispatch.link
        ticket = ticket_for(engine, dispatch.run_id, link, dispatch.stamp)
        try:
            receipts.append(Receipt(engine.courier.publish(dispatch, ticket), backoff(engine, link.sends)))
        except Expired:
            with suppress(Exception):
                revoking.task_revoked(engine, ticket, this_user())
        except Exception as error:
            _not_sent(engine, ticket, error)
            if isinstance(error, BrokerUnavailable):
                break
    return receipts


def _not_sent(engine: Engine, ticket: Ticket, error: Exception) -> None:
    failure = Failure.of(error.__cause__ or error if isinstance(error, Unsendable) else error)
    log.warning(
        "Run %r, link %r is stored but not sent; a sweeper will try: %r",
        ticket.run,
        ticket.link,
        engine.codec.shown(failure.summary),
    )
    # Whatever fails here leaves the link in the outbox.
    with suppress(Exception):
        engine.store.not_sent(ticket, engine.codec.sealed(failure.encode()))
        if isinstance(error, Unsendable):
            _park_if_hopeless(engine, ticket, failure)


def _park_if_hopeless(engine: Engine, ticket: Ticket, failure: Failure) -> None:
    seen = engine.store.read(ticket.run, [ticket.link])
    [link] = seen.links
    if (link.state, link.epoch) == ("QUEUED", ticket.epoch) and link.send_failures >= MAX_SEND_FAILURES:
        advice = f"Its message cannot be made: {failure.summary}. Fix the cause, then resume the run."
        error = Failure.of(RunParked(advice, run_id=ticket.run, link=link.name)).encode()
        event = sealed(engine, Event("parked", this_user(), note(advice), link=link.name, error=error))
        parked = moved(link, "PARKED", parked_by="unsendable", error=event.error)
        engine.store.amend(Amendment(seen=seen.run, event=event, cancelled=seen.run.cancelled, links=(parked,)), 0.0)


def confirm(engine: Engine, receipts: Sequence[Receipt]) -> None:
    try:
        if receipts:
            engine.store.sent(receipts)
    except Exception as error:
        log.warning("Could not note %d sent messages, so they may be sent again: %s", len(receipts), error)


def give_notices(engine: Engine, run_id: str, notices: Sequence[Notice], *, in_pool: bool = False) -> int:
    """Returns how many were given."""
    given, begun, told_state = [], [], None
    for notice in notices:
        done = notice.done
        try:
            if notice.kind == "state":
                told_state = engine.courier.announce(run_id)
            elif (parts := engine.courier.parts_of(run_id, notice, in_pool=in_pool)) is None:
                continue
            else:
                while done < len(parts) and parts[done]() is not True:
                    done += 1
        except Exception as error:
            log.warning(
                "Run %r: a notice (%s) was not given; a sweeper will try: %s",
                run_id,
                notice.kind,
                engine.codec.shown(repr(error)),
            )
            begun += [notice._replace(done=done)] if done > notice.done else []
        else:
            given.append(notice)
    try:
        if given or begun:
            engine.store.noticed(run_id, given, told_state, begun)
    except Exception as error:
        log.warning("Run %r: could not note its notices, so they may be given again: %s", run_id, error)
    return len(given)

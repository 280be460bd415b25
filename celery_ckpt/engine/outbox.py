"""Passes a stored change on to the broker and the result backend. What fails here, a sweeper repeats."""

from collections.abc import Sequence
from contextlib import suppress

from celery_ckpt.engine.core import BrokerUnavailable, Engine, Unsendable, log, this_user
from celery_ckpt.errors import RunParked
from celery_ckpt.model.names import note
from celery_ckpt.model.records import Event
from celery_ckpt.model.requests import Amendment, Change, Dispatch, Receipt
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.model.transitions import moved
from celery_ckpt.payload.failures import Failure

MAX_DOUBLINGS = 3
MAX_SEND_FAILURES = 3


def backoff(engine: Engine, earlier_sends: int) -> float:
    return engine.settings.resend_after * (1 << min(earlier_sends, MAX_DOUBLINGS))


def deliver(engine: Engine, change: Change) -> None:
    settle(engine, change, publish(engine, change.dispatches))


def settle(engine: Engine, change: Change, receipts: Sequence[Receipt]) -> None:
    confirm(engine, receipts)
    run = change.run
    if run.announce_at is not None and run.state_revision == run.revision:
        announce(engine, run.id)


def publish(engine: Engine, dispatches: Sequence[Dispatch]) -> list[Receipt]:
    receipts = []
    for dispatch in dispatches:
        link = dispatch.link
        ticket = Ticket(
            store=engine.store.identity(),
            namespace=engine.settings.namespace,
            run=dispatch.run_id,
            link=link.name,
            epoch=link.epoch,
            task_id=link.task_id,
            lane=link.lane or "",
            stamp=dispatch.stamp,
        )
        try:
            receipts.append(Receipt(engine.courier.publish(dispatch, ticket), backoff(engine, link.sends)))
        except Exception as error:
            _not_sent(engine, ticket, error)
            if isinstance(error, BrokerUnavailable):
                break
    return receipts


def _not_sent(engine: Engine, ticket: Ticket, error: Exception) -> None:
    failure = Failure.of(error.__cause__ or error if isinstance(error, Unsendable) else error)
    log.warning(
        "Run %r, link %r is stored but not sent; a sweeper will try: %r", ticket.run, ticket.link, failure.summary
    )
    # Whatever fails here leaves the link in the outbox.
    with suppress(Exception):
        engine.store.not_sent(ticket, failure.encode())
        if isinstance(error, Unsendable):
            _park_if_hopeless(engine, ticket, failure)


def _park_if_hopeless(engine: Engine, ticket: Ticket, failure: Failure) -> None:
    seen = engine.store.read(ticket.run, [ticket.link])
    [link] = seen.links
    if (link.state, link.epoch) == ("QUEUED", ticket.epoch) and link.send_failures >= MAX_SEND_FAILURES:
        advice = f"Its message cannot be made: {failure.summary}. Fix the cause, then resume the run."
        error = Failure.of(RunParked(advice, run_id=ticket.run, link=link.name)).encode()
        parked = moved(link, "PARKED", parked_by="unsendable", error=error)
        event = Event("parked", this_user(), note(advice), link=link.name)
        engine.store.amend(Amendment(seen=seen.run, event=event, cancelled=seen.run.cancelled, links=(parked,)), 0.0)


def confirm(engine: Engine, receipts: Sequence[Receipt]) -> None:
    try:
        if receipts:
            engine.store.sent(receipts)
    except Exception as error:
        log.warning("Could not note %d sent messages, so they may be sent again: %s", len(receipts), error)


def announce(engine: Engine, run_id: str) -> bool:
    try:
        engine.store.announced(run_id, engine.courier.announce(run_id))
    except Exception as error:
        log.warning("Run %r: the result backend was not told; a sweeper will tell it: %r", run_id, error)
        return False
    return True

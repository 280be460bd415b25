"""Passes a stored change on to the broker and the result backend. What fails here, a sweeper repeats."""

from collections.abc import Sequence

from celery_ckpt.engine.core import BrokerUnavailable, Engine, log
from celery_ckpt.model.requests import Change, Dispatch, Receipt
from celery_ckpt.model.ticket import Ticket

MAX_DOUBLINGS = 3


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
            log.warning(
                "Run %r, link %r is stored but not sent; a sweeper will send it: %r",
                ticket.run,
                link.name,
                error,
            )
            if isinstance(error, BrokerUnavailable):
                break
    return receipts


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

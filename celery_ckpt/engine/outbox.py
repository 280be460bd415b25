"""Passes a stored change on to the broker and the result backend. What fails here, a sweeper repeats."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace

from celery_ckpt.engine import deadlines, follow_ups, revoke
from celery_ckpt.engine.admission import Admission
from celery_ckpt.engine.core import BrokerUnavailable, Engine, Expired, Unsendable, current_user, log
from celery_ckpt.engine.outcomes import encrypt_event
from celery_ckpt.errors import RunParked
from celery_ckpt.model.commands import Change, OutboxMessage, PublishConfirm, RunUpdate
from celery_ckpt.model.names import clean_text
from celery_ckpt.model.records import Event, Link, Notice
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.model.transitions import stop_unsent
from celery_ckpt.payload.codec import headers_of
from celery_ckpt.payload.failures import Failure

MAX_DOUBLINGS = 3
MAX_SEND_FAILURES = 3
# The changes that this thread has yet to pass on. One run's may wake the next, in a row of any length.
_pending: ContextVar[deque[tuple[Engine, Change]] | None] = ContextVar("celery_ckpt.pending", default=None)


def backoff(engine: Engine, earlier_sends: int) -> float:
    """Return how long a message may stay unclaimed before it can count as lost. It doubles with each send."""
    return engine.settings.resend_after * (1 << min(earlier_sends, MAX_DOUBLINGS))


def deliver(engine: Engine, change: Change) -> None:
    """Publish a change that a client has made, such as a submission or an action."""
    _send_change(engine, change)
    previous = _pending.set(None)  # links that run here pass their own changes on at once
    try:
        engine.publisher.run_eagerly(change.run.id)
    finally:
        _pending.reset(previous)


def pass_on(engine: Engine, changes: Iterable[Change]) -> None:
    """Publish the changes that a slot, a child run or a deadline has brought about, and those that they lead to."""
    pending = deque((engine, change) for change in changes)
    if (outer := _pending.get()) is not None:
        outer += pending
        return
    previous = _pending.set(pending)
    try:
        while pending:
            _send_change(*pending.popleft())
    finally:
        _pending.reset(previous)


@contextmanager
def leaving_to_a_sweeper(about: str) -> Iterator[None]:
    """Log an error of the block, whose work on a semaphore a sweeper repeats."""
    try:
        yield
    except Exception as error:
        log.warning("Could not take or free a slot for %r; a sweeper will try: %r", about, error)


def _send_change(engine: Engine, change: Change) -> None:
    # The run's state goes first, or it could overwrite what the link then passes to `update_state`.
    send_notices(engine, change.run.id, [notice for notice in change.notices if notice.kind == "state"])
    confirm_sent(engine, publish(engine, change.messages))
    send_notices(engine, change.run.id, [notice for notice in change.notices if notice.kind != "state"])


def ticket_for(engine: Engine, run_id: str, link: Link, stamp: float, store: str | None = None) -> Ticket:
    """Return the ticket for a link's current message. It names the engine's `store`, unless another is given."""
    return Ticket(
        store=engine.store.identity() if store is None else store,
        namespace=engine.settings.namespace,
        run=run_id,
        link=link.name,
        epoch=link.epoch,
        task_id=link.task_id,
        lane=link.lane or "",
        stamp=stamp,
    )


def publish(engine: Engine, messages: Sequence[OutboxMessage]) -> list[PublishConfirm]:
    """Send the messages, and return a confirm for each that the broker took. The rest are blocked, or stay."""
    confirms, admission = [], Admission(engine)
    for message in messages:
        link, is_admitted = message.link, not (message.requests or message.is_new_child)
        if not is_admitted:
            with leaving_to_a_sweeper(message.run_id):
                is_admitted = admission.admits(message)
        if not is_admitted:
            continue
        ticket = ticket_for(engine, message.run_id, link, message.stamp)
        try:
            confirms.append(
                PublishConfirm(engine.publisher.publish(message, ticket), backoff(engine, link.outbox.sends))
            )
        except Expired:
            with suppress(Exception):
                revoke.cancel_revoked_task(engine, ticket, current_user())
        except Exception as error:
            _record_send_failure(engine, ticket, error)
            if isinstance(error, BrokerUnavailable):
                break
    pass_on(engine, admission.changes)
    return confirms


def _record_send_failure(engine: Engine, ticket: Ticket, error: Exception) -> None:
    failure = Failure.of(error.__cause__ or error if isinstance(error, Unsendable) else error)
    log.warning(
        "Run %r, link %r is stored but not sent; a sweeper will try: %r",
        ticket.run,
        ticket.link,
        engine.codec.for_log(failure.summary),
    )
    # Whatever fails here leaves the link in the outbox.
    with suppress(Exception):
        engine.store.record_send_failure(ticket, engine.codec.encrypted(failure.encode()))
        if isinstance(error, Unsendable):
            _park_if_unsendable(engine, ticket, failure)


def _park_if_unsendable(engine: Engine, ticket: Ticket, failure: Failure) -> None:
    snapshot = engine.store.read(ticket.run, [ticket.link])
    [link] = snapshot.links
    if (link.state, link.epoch) == ("QUEUED", ticket.epoch) and link.outbox.send_failures >= MAX_SEND_FAILURES:
        advice = f"Its message cannot be sent: {failure.summary}. Fix the cause, then resume the run."
        error = Failure.of(RunParked(advice, run_id=ticket.run, link=link.name)).encode()
        event = encrypt_event(engine, Event("parked", current_user(), clean_text(advice), link=link.name, error=error))
        run = snapshot.run
        parked = replace(stop_unsent(run, link, "PARKED"), parked_by="unsendable", error=event.error)
        update = RunUpdate(
            expected=run,
            event=event,
            cancelled=run.cancelled,
            ended_by=run.ended_by,
            links=(parked,),
            depends_on=(link,),
        )
        engine.store.update_run(update, 0.0)


def confirm_sent(engine: Engine, confirms: Sequence[PublishConfirm]) -> None:
    """Tell the store that messages are in the broker. If that fails, they are only sent again."""
    try:
        if confirms:
            engine.store.confirm_sent(confirms)
    except Exception as error:
        log.warning("Could not note %d sent messages, so they may be sent again: %s", len(confirms), error)


def send_notices(
    engine: Engine,
    run_id: str,
    notices: Sequence[Notice],
    *,
    in_pool: bool = False,
    on_failure: Callable[[str], None] | None = None,
) -> int:
    """Deliver a run's notices, and take them out of the store. Return how many were delivered.

    Each that fails is logged, or else told to `on_failure`.
    """
    given, begun, told_state = [], [], None
    for notice in notices:
        done = notice.done
        try:
            if notice.kind == "state":
                told_state = engine.publisher.store_run_result(run_id)
            elif notice.kind == "used results":
                blobs = engine.store.drop_used_results(run_id, notice.subject, _blobs_of, engine.settings.grace)
                send_notices(engine, run_id, blobs, on_failure=on_failure)
            elif notice.kind == "blobs":
                _delete_blobs(engine, notice.subject.split())
            elif notice.kind in follow_ups.KINDS:
                for changes in follow_ups.follow_up(engine, run_id, notice):
                    pass_on(engine, changes)
            elif notice.kind == "deadline":
                pass_on(engine, deadlines.enforce(engine, run_id))
                continue  # the write that acts on it takes it out
            elif (parts := engine.publisher.notice_steps(run_id, notice, in_pool=in_pool)) is None:
                continue
            else:
                while done < len(parts) and parts[done]() is not True:
                    done += 1
        except Exception as error:
            why = engine.codec.for_log(repr(error))
            if on_failure:
                on_failure(f"a notice ({notice.kind}) was not given: {why}")
            else:
                log.warning("Run %r: a notice (%s) was not given; a sweeper will try: %s", run_id, notice.kind, why)
            begun += [notice._replace(done=done)] if done > notice.done else []
        else:
            given.append(notice)
    try:
        if given or begun:
            engine.store.confirm_notices(run_id, given, told_state, begun)
    except Exception as error:
        log.warning("Run %r: could not note its notices, so they may be given again: %s", run_id, error)
    return len(given)


def _delete_blobs(engine: Engine, names: list[str]) -> None:
    for name in names:
        if engine.codec.blobs:  # or else pruning removes them, once the setting is back
            engine.codec.blobs.delete(name)


def _blobs_of(values: list[bytes]) -> list[str]:
    return [header["blob"] for header in headers_of(tuple(values)) if "blob" in header]

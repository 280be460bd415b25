"""Publishes links as ordinary Celery messages, and copies a run's outcome to the result backend."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar

from celery.exceptions import SoftTimeLimitExceeded
from kombu.exceptions import EncodeError, OperationalError
from typing_extensions import override

from celery_ckpt.adapter import broker, compat, later_links, overrides, shutdown
from celery_ckpt.adapter.callbacks import Notifier
from celery_ckpt.adapter.context import Contexts, filter_headers, merge_headers, overriding_headers
from celery_ckpt.adapter.first_message import HeldMessage, first_outbox_message
from celery_ckpt.adapter.messages import APPLY_ASYNC, UNDO_FAILED_RUN, MessageBuilder
from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.adapter.protocols import App, Options
from celery_ckpt.adapter.result_backend import copy_run_result
from celery_ckpt.adapter.telemetry import current_run
from celery_ckpt.engine import outbox
from celery_ckpt.engine.core import BrokerUnavailable, Engine, Expired, NoticeStep, Publisher, Unsendable
from celery_ckpt.errors import StoreUnavailable
from celery_ckpt.model.commands import OutboxMessage, Submission
from celery_ckpt.model.graph import tasks_of
from celery_ckpt.model.records import Notice
from celery_ckpt.model.ticket import ANY_STORE, HEADER, Ticket
from celery_ckpt.payload.codec import Codec
from celery_ckpt.store.store import Store

_held: ContextVar[HeldMessage | None] = ContextVar("celery_ckpt.held", default=None)


class CeleryPublisher(Publisher):
    """The engine's way to the app's broker and result backend."""

    interruptions: tuple[type[Exception], ...] = (SoftTimeLimitExceeded,)
    eager = False
    skips_sleeps = False
    engine: Engine

    def __init__(self, app: App, store: Store, codec: Codec, per_message: Collection[str]) -> None:
        self._app = app
        self._store = store
        self._codec = codec
        self.contexts = Contexts(app, codec, per_message, eager=self.eager)
        self.builder = MessageBuilder(app, store, codec, self.contexts)
        self._notifier = Notifier(app, store, codec, self.contexts, eager=self.eager)

    @override
    @contextmanager
    def first_message(self, submission: Submission) -> Iterator[bytes | None]:
        held, context = self._make_first(submission, store=None)
        previous = _held.set(held or _held.get())
        try:
            yield context
        finally:
            _held.reset(previous)

    @override
    def sender_context(self, submission: Submission) -> bytes | None:
        return self._make_first(submission, ANY_STORE)[1]

    def _make_first(self, submission: Submission, store: str | None) -> tuple[HeldMessage | None, bytes | None]:
        """Return a run's first message and its context. No message is made if that is known."""
        message = None if self.eager or submission.context is not None else first_outbox_message(submission)
        if message is None:
            return None, submission.context
        ticket = outbox.ticket_for(self.engine, message.run_id, message.link, 0.0, store)
        held = self._hold(message, ticket, is_first=submission.plan.links[0].name == message.link.name)
        # A scheduler names the tenant in a header, which every first link then has.
        given = overriding_headers(held.headers, LinkOptions.of(message.link, self._codec).headers)
        for link in tasks_of(submission.plan.links):
            if given and not link.plan.after:
                own = LinkOptions.of(link, self._codec).headers
                given = {name: value for name, value in given.items() if name in own and own[name] == value}
        return held, self.contexts.encode(merge_headers({}, held.headers, given))

    def _hold(self, message: OutboxMessage, ticket: Ticket, *, is_first: bool) -> HeldMessage:
        held = HeldMessage(compat.producer_connection(self._app))
        try:
            ticket, send_options = self.builder.build(message, ticket)
        except Exception:
            # The run is stored all the same, and sending its link reports this.
            self._send(message, {"task_id": ticket.task_id, "exchange": "", "routing_key": "", "producer": held})
            return held
        # Without the link's own headers, or an app that adds only what is missing would not show what it adds.
        headers = filter_headers(send_options["headers"], lambda name: name in (HEADER, "ignore_result"))
        held.ticket = ticket if is_first and headers == send_options["headers"] else None
        self._send(message, send_options | {"headers": headers, "producer": held})
        return held

    @override
    def publish(self, message: OutboxMessage, ticket: Ticket) -> Ticket:
        if (held := _held.get()) and held.is_for(ticket):
            with self._sending(message):
                return held.send(self._app, ticket.stamp)
        name = message.link.plan.task
        try:
            if not overrides.is_due(message.link, self._codec):
                ticket, send_options = self.builder.build(message, ticket)
            else:
                self.builder.refuse_expired(message)
                if current_run() == message.run_id:
                    later_links.call_override(self._app, self.engine, ticket)
                    return ticket
                name = APPLY_ASYNC
                ticket, send_options = later_links.delegation(self._app, self.engine, self.contexts, message, ticket)
        except (Expired, StoreUnavailable, SoftTimeLimitExceeded):
            raise
        except Exception as error:
            raise Unsendable from error
        with self._sending(message):
            compat.send_routed(self._app, name, send_options)
        return ticket

    def _send(self, message: OutboxMessage, send_options: Options) -> None:
        compat.send_routed(self._app, message.link.plan.task, send_options)

    @contextmanager
    def _sending(self, message: OutboxMessage) -> Iterator[None]:
        """Turn the block's errors into the engine's."""
        link = message.link
        # A checkpointed link's first message can go unconfirmed: if it is refused, it is sent again.
        is_confirmed = link.plan.kind != "checkpointed" or link.outbox.sends or link.outbox.send_failures
        try:
            with broker.confirming(self._app) if is_confirmed else nullcontext():
                yield
        except (broker.MessageRefused, EncodeError, TypeError, ValueError, LookupError) as error:
            raise Unsendable from error
        except OperationalError as error:
            # Kombu also raises this when the broker refuses one message, which must not hold up the rest.
            if not self._broker_answers():
                raise BrokerUnavailable(str(error)) from error
            raise

    def _broker_answers(self) -> bool:
        with suppress(Exception), self._app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            return True
        return False

    def task_names(self) -> list[str]:
        """Return the names of the tasks that the app has in this process."""
        return list(self._app.tasks)

    @override
    def shutting_down(self) -> bool:
        return not self.eager and (shutdown.has_begun() or compat.is_stopping())

    @override
    def undo_failed_run(self, run_id: str) -> None:
        self._app.loader.import_default_modules()
        self._app.tasks[UNDO_FAILED_RUN].run(self.engine, run_id)

    @override
    def pause(self, seconds: float) -> None:
        time.sleep(seconds)

    @override
    def run_eagerly(self, run_id: str) -> None:
        """Do nothing: workers run the links."""

    @override
    def notice_steps(self, run_id: str, notice: Notice, *, in_pool: bool) -> Sequence[NoticeStep] | None:
        return self._notifier.notice_steps(run_id, notice, in_pool=in_pool or self.eager)

    @override
    def store_run_result(self, run_id: str) -> int:
        return copy_run_result(self._app, self.engine, run_id)

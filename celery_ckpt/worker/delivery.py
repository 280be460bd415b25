"""Defines the two ways in which a link reaches the executor: as a broker's message, or in eager mode."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from celery.result import EagerResult
from typing_extensions import override

from celery_ckpt.adapter import compat, monitors, telemetry
from celery_ckpt.adapter.compat import Trace, Tracer
from celery_ckpt.adapter.context import merge_headers
from celery_ckpt.adapter.protocols import Options, RequestFields
from celery_ckpt.adapter.result import redact_error
from celery_ckpt.engine import outbox
from celery_ckpt.engine.attempt import Attempt, new_claim
from celery_ckpt.engine.core import Engine
from celery_ckpt.model.commands import Claim
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.payload.codec import REDACTED
from celery_ckpt.settings import TaskOptions
from celery_ckpt.worker import lone
from celery_ckpt.worker.current import inside_link
from celery_ckpt.worker.execution import Execution
from celery_ckpt.worker.fuse import Fuser

T = TypeVar("T")


@dataclass(kw_only=True)
class Delivery(ABC, Generic[T]):
    """A link that has reached this process. `T` is what Celery reports when it has run the task."""

    engine: Engine
    ticket: Ticket
    holder: str  # the id by which the worker's heartbeat renews the lease
    worker: str
    revoked: bool = False  # the worker has been told to revoke the run's id

    def claim_for(self, options: TaskOptions) -> Claim:
        """Build the claim that this delivery makes, with the task's crash policy."""
        return new_claim(self.engine, self.ticket, self.holder, self.worker, options)

    @abstractmethod
    def trace(self, execution: Execution) -> T:
        """Have Celery run the task, with its signals and hooks. The task's `__call__` leads to `executor.run`."""

    @abstractmethod
    def confirm_sent(self, attempt: Attempt, report: T) -> T:
        """See that the store learns which messages the last attempt has published. Return the report."""


@dataclass(kw_only=True)
class BrokerDelivery(Delivery[Trace]):
    """A message in a worker's pool, and the links that are fused to it."""

    tracer: Tracer
    request: RequestFields
    lone_canvas: RequestFields | None  # the message's canvas, if this is a lone task's first message
    limited_tasks: list[str] | None  # those that may not be fused. None if this message may not fuse at all
    _fuser: Fuser | None = None

    @override
    def trace(self, execution: Execution) -> Trace:
        attempt, task = execution.attempt, execution.task
        if self._fuser:
            # The main process hears only how the first link ended. The tracer logs the others, and stores results.
            return self._trace(execution, compat.tracer_of(task), self._fuser.request(task, attempt))
        if self.lone_canvas is None:
            execution.canvas = lone.canvas_of(attempt, execution.options.continuation)
        else:
            execution.canvas = self.lone_canvas
            # Only the broker knows whether this first message has been delivered before.
            execution.redelivered |= bool((self.request.get("delivery_info") or {}).get("redelivered"))
        if self.limited_tasks is not None:
            self._fuser = Fuser(task.app, self.limited_tasks, self.request, attempt)
        return self._trace(execution, self.tracer, self.request)

    @override
    def confirm_sent(self, attempt: Attempt, report: Trace) -> Trace:
        # The heartbeat stores many confirms in one write, so they are left to it if it comes before a sweeper would.
        can_wait = self.engine.settings.grace >= 2 * self.engine.settings.heartbeat_interval
        sent = compat.Sent(attempt.confirms or [], time.monotonic())
        if sent.confirms and can_wait and (carrying := compat.attach_sent(report, sent)):
            return carrying
        outbox.confirm_sent(self.engine, sent.confirms)
        return report

    def _trace(self, execution: Execution, tracer: Tracer, request: RequestFields) -> Trace:
        attempt = execution.attempt
        attempt.confirms, execution.fuser = [], self._fuser
        request = merge_headers(request, execution.sender_context or {}, execution.options.headers)
        # Celery would pass over a redelivered task whose id has ever succeeded, so then only the body is told.
        redelivered = execution.redelivered and not execution.task.app.conf.worker_deduplicate_successful_tasks
        request["delivery_info"] = {**(request.get("delivery_info") or {}), "redelivered": redelivered}
        request.update(args=attempt.args, kwargs=attempt.kwargs, retries=attempt.link.retries)
        request.update(execution.request_fields())
        monitors.report_start(execution.task.app, attempt.link)
        with inside_link(execution), telemetry.attempt_span(attempt, request):
            try:
                trace = tracer(request["id"], attempt.args, attempt.kwargs, request)
            except Exception:
                if fused := attempt.take_next_attempt():
                    fused.hand_back("handed over", "a hook of the link before it raised")
                raise
            error = compat.error_of_trace(trace)
            execution.fail_if_not_ended(error)
            compat.release_frames(error)
            return compat.redact_trace(trace, REDACTED, redact_error) if execution.redacts else trace


@dataclass(kw_only=True)
class EagerDelivery(Delivery[EagerResult]):
    """A link that runs in its sender's process: under `apply()`, `task_always_eager` or the sandbox."""

    apply: Callable[..., EagerResult]  # Celery's own `Task.apply`
    options: Options

    @override
    def trace(self, execution: Execution) -> EagerResult:
        attempt, options = execution.attempt, self.options
        attempt.confirms = []
        if execution.sender_context:
            options = options | {"headers": merge_headers({}, execution.sender_context, options.get("headers", {}))}
        with inside_link(execution), telemetry.attempt_span(attempt, {}):
            done = self.apply(attempt.args, attempt.kwargs, retries=attempt.link.retries, **options)
            execution.fail_if_not_ended(done.result)
            return done

    @override
    def confirm_sent(self, attempt: Attempt, report: EagerResult) -> EagerResult:
        return report  # the next link is claimed at once, so there is nothing to resend

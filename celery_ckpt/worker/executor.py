"""Claims a link before Celery's tracer starts, so that a copy which cannot claim reaches nothing."""

import time
from typing import Any

from celery_ckpt.adapter import compat, telemetry
from celery_ckpt.adapter.apps import worker_engine
from celery_ckpt.adapter.context import CORRECTION, DELIVERY, merge_headers
from celery_ckpt.adapter.continuations import CANVAS
from celery_ckpt.adapter.messages import FAILED, ticket_text
from celery_ckpt.adapter.result import redact_error
from celery_ckpt.engine import outbox
from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.engine.core import log
from celery_ckpt.errors import InvalidChain, UnreadableValue, UnstorableValue
from celery_ckpt.model.ticket import HEADER, Ticket
from celery_ckpt.payload.codec import REDACTED
from celery_ckpt.worker import lone
from celery_ckpt.worker.current import current_execution, failing_with
from celery_ckpt.worker.execution import Execution
from celery_ckpt.worker.fuse import LIMITED, Fuser
from celery_ckpt.worker.request import HOLDER, RUN_REVOKED, in_flight_of

_OURS = (HEADER, HOLDER, RUN_REVOKED, DELIVERY, CORRECTION, LIMITED)


def around(task: Any, tracer: compat.Tracer) -> compat.Tracer:
    def trace(task_id: str, args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
        if current_execution.get() is not None:  # a library has wrapped this wrapper, and we that
            return tracer(task_id, args, kwargs, request)
        holder = request.get(HOLDER, "")
        try:
            return _trace(task, tracer, task_id, args, kwargs, request)
        finally:
            # Pools that share this process do not report every way out of a body.
            in_flight_of(task.app).release(holder)

    return trace


def refusing_links(task: Any, tracer: compat.Tracer) -> compat.Tracer:
    """For a task with `ckpt_enabled=False`. It would run with no lease and no key, where the sender expects both."""

    def trace(task_id: str, args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
        if HEADER not in request or any(errback.get("task") == FAILED for errback in request.get("errbacks") or ()):
            return tracer(task_id, args, kwargs, request)
        log.error(
            "Task %s[%s] is a link of a run, but has ckpt_enabled=False here. The message is dropped, and will be "
            "sent again. Enable the task until its runs have ended, or cancel them.",
            *(task.name, task_id),
        )
        return compat.dropped_trace()

    return trace


def _trace(task: Any, tracer: compat.Tracer, task_id: str, args: Any, kwargs: Any, shared: dict[str, Any]) -> Any:
    # A copy without our fields: a task may pass `request.headers` on to others.
    request = {name: value for name, value in shared.items() if name not in _OURS}
    engine, text = worker_engine(task.app), ticket_text(shared, shared.get("callbacks"))
    try:
        ticket = (
            Ticket.decode(text) if text else lone.create_lone_run(engine, task, args, kwargs, request, shared[DELIVERY])
        )
    except UnreadableValue as error:
        log.error("Task %s[%s] is dropped; a sweeper will send it again. %s", task.name, task_id, error)
        return compat.dropped_trace()
    except (UnstorableValue, InvalidChain) as error:
        with failing_with(UnstorableValue(f"{task.name} was not run, because its message cannot be stored: {error}")):
            return tracer(task_id, args, kwargs, request)
    request.pop("ckpt_serializer", None)
    # The store fires the canvas from here on. Under some pools the worker's main thread has the same dict.
    visible = {name: request.get(name) for name in CANVAS}
    for fields in (request, shared):
        fields.update(dict.fromkeys(CANVAS))

    holder, worker = shared.get(HOLDER, ""), request["hostname"]
    execution = Execution.begin(engine, task, ticket, holder, worker, revoked=shared.get(RUN_REVOKED, False))
    if execution is None:
        return compat.dropped_trace()
    attempt = execution.attempt
    execution.canvas = lone.canvas_of(attempt, execution.options.continuation) if text else visible
    # The broker knows whether a lone task's first message has been delivered before. The store knows the rest.
    execution.redelivered |= not text and bool((request.get("delivery_info") or {}).get("redelivered"))
    fuser = Fuser(task.app, shared[LIMITED], request, attempt) if LIMITED in shared else None
    trace = _run(execution, tracer, request, fuser)
    while fuser and attempt.next_attempt:
        attempt = _run_fused(task.app, attempt, attempt.next_attempt, fuser)
    # The heartbeat notes them with many others, if it comes before a sweeper would take them for unsent.
    can_wait = attempt.confirms and engine.settings.grace >= 2 * engine.settings.heartbeat_interval
    if can_wait and (carrying := compat.attach_to_trace(trace, (attempt.confirms, time.monotonic()))):
        return carrying
    outbox.confirm_sent(engine, attempt.confirms or ())
    return trace


def _run(execution: Execution, tracer: compat.Tracer, request: dict[str, Any], fuser: Fuser | None) -> Any:
    attempt = execution.attempt
    attempt.confirms, attempt.next_claim = [], fuser.next_claim if fuser else None
    request = merge_headers(request, execution.sender_context or {}, execution.options.headers)
    # Celery would pass over a redelivered task whose id has ever succeeded, so then only the body is told.
    redelivered = execution.redelivered and not execution.task.app.conf.worker_deduplicate_successful_tasks
    request["delivery_info"] = {**(request.get("delivery_info") or {}), "redelivered": redelivered}
    request.update(args=attempt.args, kwargs=attempt.kwargs, retries=attempt.link.retries)
    with execution.active(), telemetry.attempt_span(attempt, request):
        try:
            trace = tracer(request["id"], attempt.args, attempt.kwargs, request)
        except Exception:
            if attempt.next_attempt:
                attempt.next_attempt.hand_back("handed over", "a hook of the link before it raised")
            raise
        error = compat.error_of_trace(trace)
        execution.failed_outside_body(error)
        compat.release_frames(error)
        return compat.redact_trace(trace, REDACTED, redact_error) if execution.redacts else trace


def _run_fused(app: Any, before: Attempt, attempt: Attempt, fuser: Fuser) -> Attempt:
    """The main process hears only how the first link ended. The tracer logs the others and stores their results."""
    before.next_attempt = None
    task = app.tasks[attempt.link.plan.task]
    if execution := Execution.fused(task, attempt):
        _run(execution, compat.tracer_of(task), fuser.request(task, attempt, before.link.task_id), fuser)
    return attempt

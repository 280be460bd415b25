"""Claims a link before Celery's tracer starts, so that a copy which cannot claim reaches nothing."""

from typing import Any

from celery_ckpt.bridge import compat
from celery_ckpt.bridge.apps import engine_of, options_of
from celery_ckpt.bridge.options import LinkOptions
from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.engine.core import log
from celery_ckpt.errors import UnreadableValue
from celery_ckpt.model.ticket import HEADER, Ticket
from celery_ckpt.worker.execution import Execution, current_execution
from celery_ckpt.worker.request import HOLDER, RUN_REVOKED, holdings_of


def around(task: Any, tracer: compat.Tracer) -> compat.Tracer:
    def trace(task_id: str, args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
        if HEADER not in request or current_execution.get() is not None:
            return tracer(task_id, args, kwargs, request)
        # A copy without our fields: a task may pass `request.headers` on to others.
        request = dict(request)
        header, holder = request.pop(HEADER), request.pop(HOLDER, "")
        try:
            execution = _begin(task, task_id, header, holder, request["hostname"], request.pop(RUN_REVOKED, False))
            return compat.dropped_trace() if execution is None else _run(execution, tracer, task_id, request)
        finally:
            # Pools that share this process do not report every way out of a body.
            holdings_of(task.app).release(holder)

    return trace


def refusing_links(task: Any, tracer: compat.Tracer) -> compat.Tracer:
    """For a task that is not checkpointed. Run as a plain task, a link would record nothing and be sent for ever."""

    def trace(task_id: str, args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
        if HEADER not in request:
            return tracer(task_id, args, kwargs, request)
        log.error(
            "Task %s[%s] is a link of a run, but has ckpt_enabled=False here. The message is dropped, and will be "
            "sent again. Enable the task until its runs have ended, or cancel them.",
            *(task.name, task_id),
        )
        return compat.dropped_trace()

    return trace


def _begin(task: Any, task_id: str, header: str, holder: str, worker: str, revoked: bool) -> Execution | None:
    try:
        ticket = Ticket.decode(header)
    except UnreadableValue as error:
        log.error("Task %s[%s] is dropped; a sweeper will send it again. %s", task.name, task_id, error)
        return None
    attempt = Attempt.begin(engine_of(task.app), ticket, holder, worker, options_of(task), revoked=revoked)
    if attempt is None:
        return None
    try:
        return Execution(task, attempt, LinkOptions.of(attempt.link))
    except UnreadableValue as error:
        attempt.park_unreadable(error)
        return None


def _run(execution: Execution, tracer: compat.Tracer, task_id: str, request: dict[str, Any]) -> Any:
    attempt = execution.attempt
    request.update(args=attempt.args, kwargs=attempt.kwargs, retries=attempt.link.retries)
    with execution.active():
        try:
            trace = tracer(task_id, attempt.args, attempt.kwargs, request)
        except Exception as error:
            execution.failed_outside_body(error)
            raise
        execution.failed_outside_body(compat.error_of_trace(trace))
        return trace

"""Wraps Celery's tracer, so that each message goes to the executor before any signal or hook hears of it."""

from celery_ckpt.adapter import compat, monitors
from celery_ckpt.adapter.apps import worker_engine
from celery_ckpt.adapter.compat import Trace, Tracer
from celery_ckpt.adapter.context import CORRECTION, DELIVERY
from celery_ckpt.adapter.continuations import CANVAS
from celery_ckpt.adapter.messages import FAILED, ticket_text
from celery_ckpt.adapter.protocols import Args, Kwargs, RequestFields, Task
from celery_ckpt.engine.core import log
from celery_ckpt.errors import InvalidChain, RunDamaged, StoreRefused, UnreadableValue, UnstorableValue
from celery_ckpt.model.ticket import HEADER, Ticket
from celery_ckpt.worker import executor, lone
from celery_ckpt.worker.current import current_execution, failing_with
from celery_ckpt.worker.delivery import BrokerDelivery
from celery_ckpt.worker.fuse import LIMITED
from celery_ckpt.worker.request import GIVEN_UP, HOLDER, MONITORED, RUN_REVOKED, in_flight_of

_OURS = (HEADER, GIVEN_UP, HOLDER, MONITORED, RUN_REVOKED, DELIVERY, CORRECTION, LIMITED)


def checkpointing(task: Task, tracer: Tracer) -> Tracer:
    """Return a tracer that runs each of the task's messages as a link."""

    def trace(task_id: str, args: Args, kwargs: Kwargs, request: RequestFields) -> Trace:
        if current_execution.get() is not None:  # a fused link, or a library has wrapped this wrapper and we that
            return tracer(task_id, args, kwargs, request)
        holder = request.get(HOLDER, "")
        try:
            if request.get(GIVEN_UP):
                return compat.dropped_trace()
            with monitors.sending_events(request["hostname"] if request.get(MONITORED) else None):
                return _receive(task, tracer, task_id, args, kwargs, request)
        finally:
            # Pools that share this process do not report every way out of a body.
            in_flight_of(task.app).release(holder)

    return trace


def refusing_links(task: Task, tracer: Tracer) -> Tracer:
    """Return a tracer that drops links, for a task with `ckpt_enabled=False`. They would have no lease and no key."""

    def trace(task_id: str, args: Args, kwargs: Kwargs, request: RequestFields) -> Trace:
        if HEADER not in request or any(errback.get("task") == FAILED for errback in request.get("errbacks") or ()):
            return tracer(task_id, args, kwargs, request)
        log.error(
            "Task %s[%s] is a link of a run, but has ckpt_enabled=False here. The message is dropped, and will be "
            "sent again. Enable the task until its runs have ended, or cancel them.",
            *(task.name, task_id),
        )
        return compat.dropped_trace()

    return trace


def _receive(task: Task, tracer: Tracer, task_id: str, args: Args, kwargs: Kwargs, shared: RequestFields) -> Trace:
    """Read the message's ticket, or store a run for a lone task, and execute the link."""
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
    canvas = {name: request.get(name) for name in CANVAS}
    for fields in (request, shared):
        fields.update(dict.fromkeys(CANVAS))
    delivery = BrokerDelivery(
        engine=engine,
        ticket=ticket,
        holder=shared.get(HOLDER, ""),
        worker=request["hostname"],
        revoked=shared.get(RUN_REVOKED, False),
        tracer=tracer,
        request=request,
        lone_canvas=None if text else canvas,
        limited_tasks=shared.get(LIMITED),
    )
    try:
        return executor.execute(task, delivery) or compat.dropped_trace()
    except (StoreRefused, RunDamaged) as error:
        log.error("Run %r, link %r is dropped, and will be sent again. %s", ticket.run, ticket.link, error)
        return compat.dropped_trace()

"""Stores a run for a lone task: a `CheckpointTask` that was sent by itself, or in a stock canvas."""

import hashlib
import math
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from celery_ckpt.adapter import compat, telemetry
from celery_ckpt.adapter.apps import contexts_of
from celery_ckpt.adapter.context import DELIVERY
from celery_ckpt.adapter.continuations import CANVAS, continuation_of
from celery_ckpt.adapter.messages import lane_of
from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.adapter.protocols import Args, Kwargs, Options, RequestFields, Task
from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.engine.core import Engine, encode_call, retry_while_unavailable
from celery_ckpt.errors import UnknownRun, UnreadableValue
from celery_ckpt.model.commands import Plan, Submission
from celery_ckpt.model.names import KEY_NAMESPACE, MAX_NAME, clean_text, is_name
from celery_ckpt.model.records import Event, Link, LinkPlan
from celery_ckpt.model.ticket import ANY_STORE, Ticket


def delivery_of(request: RequestFields, body: object) -> str:
    """Return the id that a send's copies share.

    A message with no delivery id is a copy only if its task id, name, parent and arguments all match.
    """
    given = request.get(DELIVERY) or (request["id"], request.get("task"), request.get("parent_id"), body)
    return hashlib.sha256(repr(given).encode(errors="replace")).hexdigest()[:32]


def tickets_for(task_name: str, request: RequestFields, delivery: str) -> tuple[Ticket, ...]:
    """Return tickets for the run named by the task id, and for the one to use if another send has taken that."""
    task_id = request["id"] if is_name(request["id"], MAX_NAME - 17) else str(uuid.uuid5(KEY_NAMESPACE, delivery))
    info = request.get("delivery_info") or {}
    route = dict(info) if info.get("exchange") else {"queue": info.get("routing_key"), "priority": info.get("priority")}
    name = task_name.rpartition(".")[2]
    ticket = Ticket(
        store=ANY_STORE, namespace="", run=task_id, link=name, epoch=1, task_id=task_id, lane=lane_of(route), stamp=0.0
    )
    return ticket, replace(ticket, run=f"{task_id}~{delivery[:16]}")


def create_lone_run(
    engine: Engine, task: Task, args: Args, kwargs: Kwargs, request: RequestFields, delivery: str
) -> Ticket:
    """Store a run for a lone task's message unless it has one, and return its ticket.

    Raise `UnstorableValue` or `InvalidChain` if the message cannot be kept.
    """
    tickets = tickets_for(task.name, request, delivery)
    ticket, serializer = tickets[0], request.get("ckpt_serializer") or task.serializer
    options = LinkOptions(
        given=_options(request) | {"serializer": serializer},
        allow_plain=True,
        followed=bool(request.get("chain")),
        continuation=delivery,
        parent_id=request["parent_id"] if is_name(request.get("parent_id")) else None,
        nesting=request.get("replaced_task_nesting") or 0,
    )
    link = Link(
        name=ticket.link,
        plan=LinkPlan(task=task.name, options=options.encode(engine.codec)),
        task_id=ticket.task_id,
        retries=request.get("retries") or 0,
        lane=ticket.lane,
    )
    ignored = task.ignore_result if request.get("ignore_result") is None else request["ignore_result"]
    continuation = continuation_of({**request, "task": task.name, "ignore_result": ignored})
    trace, trace_state = telemetry.submission_span(ticket.run, request)
    submission = partial(
        Submission,
        plan=Plan((link,), {link.name: encode_call(engine.codec, args, kwargs, serializer)}, link.name),
        root_id=request["root_id"] if is_name(request.get("root_id")) else ticket.task_id,
        reply_to=None,
        event=Event("submitted", clean_text(str(request.get("origin") or ""))),
        delivery=delivery,
        context=contexts_of(engine).encode(request),
        trace=trace,
        trace_state=trace_state,
        continuations={delivery: engine.codec.encode(continuation, serializer)[0]},
    )
    return _find_or_create_run(engine, tickets, lambda run_id: submission(run_id=run_id))


def canvas_of(attempt: Attempt, continuation: str | None) -> RequestFields:
    """Return the canvas that a lone task's first message had, for a retry or a recovery."""
    if continuation is None:
        return {}
    engine = attempt.engine
    # If a store that went back has lost the run, the attempt ends at its next write.
    with suppress(UnreadableValue, UnknownRun):
        read = partial(engine.store.values, attempt.run_id, "continuation", [continuation])
        stored = retry_while_unavailable(engine, read)
        fields = engine.codec.decode(stored.get(continuation, b""))
        return {name: fields.get(name) for name in CANVAS}
    return {}


def _options(request: RequestFields) -> Options:
    """Return the options that a retry or a recovery must be sent with, besides its headers."""
    sent = compat.execution_options(request)
    sent["ignore_result"] = request.get("ignore_result")
    names = ("shadow", "expires", "time_limit", "soft_time_limit", "reply_to", "ignore_result")
    kept = (*names, "group_id", "group_index", "stamped_headers", *(sent.get("stamped_headers") or ()))
    options = {name: sent[name] for name in kept if sent.get(name) is not None}
    if "expires" in options:
        options["expires"] = compat.parse_time(options["expires"])
    return options


def _find_or_create_run(engine: Engine, tickets: tuple[Ticket, ...], submission: Callable[[str], Submission]) -> Ticket:
    """Return the ticket of this delivery's run, passing over a task id that another send has taken."""

    def attempt() -> Ticket:
        for ticket in tickets:
            wanted = submission(ticket.run)
            made = engine.store.create(wanted, engine.settings.grace)
            if made or engine.store.run_record(ticket.run).delivery == wanted.delivery:
                break
        return replace(ticket, store=engine.store.identity(), namespace=engine.settings.namespace)

    with suppress(UnknownRun):  # the run that had the id has just been pruned, or lost by a store that went back
        return retry_while_unavailable(engine, attempt, leases=math.inf)
    return retry_while_unavailable(engine, attempt, leases=math.inf)

"""Keeps the stock canvas around a run or a lone task, and sends its parts so that a repeat is recognised."""

import uuid
from collections.abc import Callable

from celery import Signature, signature

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.context import DELIVERY
from celery_ckpt.adapter.protocols import App, Canvas, Headers, Request, RequestFields
from celery_ckpt.model.names import KEY_NAMESPACE

CHAIN_TYPE, GROUP_TYPE, CHORD_TYPE = "celery_ckpt.chain", "celery_ckpt.group", "celery_ckpt.chord"
RUN_TYPES = (CHAIN_TYPE, GROUP_TYPE, CHORD_TYPE)
CANVAS = ("callbacks", "errbacks", "chain", "chord")
# With these, a continuation is as much of a worker's request as Celery needs to go on from it.
_FIELDS = (*CANVAS, "id", "task", "group", "group_index", "root_id", "parent_id", "reply_to", "ignore_result")
# Takes a signature's own headers, and returns those to send it with.
WithContext = Callable[[Headers], Headers]


def continuation_of(request: RequestFields) -> RequestFields:
    """Return the fields of a request that Celery needs to go on with its canvas later."""
    priority = (request.get("delivery_info") or {}).get("priority")
    return {name: request[name] for name in _FIELDS if request.get(name) is not None} | {"priority": priority}


def as_request(app: App, fields: RequestFields, seed: str, with_context: WithContext, *, eager: bool) -> Request:
    """Rebuild a request from a continuation, with stable ids on its callbacks, errbacks and chord."""
    request = compat.make_request(
        fields, correlation_id=fields["id"], delivery_info={"is_eager": eager}, args=(), kwargs={}
    )
    for name in ("callbacks", "errbacks"):
        listed = enumerate(fields.get(name) or ())
        setattr(request, name, [with_stable_ids(app, one, f"{seed}/{name}/{n}", with_context) for n, one in listed])
    if request.chord:
        request.chord = with_stable_ids(app, request.chord, f"{seed}/chord", with_context)
    return request


def with_stable_ids(app: App, sent: Canvas, seed: str, with_context: WithContext) -> Signature:
    """Give a signature's first tasks the run's context, and ids that are the same for the same seed."""
    made = signature(sent, app=app)
    fixed = str(uuid.uuid5(KEY_NAMESPACE, seed))
    kind = made.subtask_type
    if kind == "chain":
        made.tasks = [
            with_stable_ids(app, task, seed, with_context) if not n else task for n, task in enumerate(made.tasks)
        ]
    elif kind in ("group", "chord"):
        members = getattr(made.tasks, "tasks", made.tasks)
        made.tasks = [with_stable_ids(app, member, f"{seed}/{n}", with_context) for n, member in enumerate(members)]
    else:
        made["options"] = made.options | {
            "headers": with_context(made.options.get("headers") or {}) | {DELIVERY: fixed}
        }
        made.options.setdefault("run_id" if kind in RUN_TYPES else "task_id", fixed)
    return made

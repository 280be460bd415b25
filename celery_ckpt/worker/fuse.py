"""Decides whether a worker goes straight on to the next link, and makes the request that its message would have."""

import time
from contextlib import suppress
from dataclasses import replace

from celery_ckpt.adapter.apps import publisher_of
from celery_ckpt.adapter.catalog import options_of
from celery_ckpt.adapter.context import filter_headers
from celery_ckpt.adapter.messages import lane_of
from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.adapter.protocols import App, Options, RequestFields, Task
from celery_ckpt.engine import outbox
from celery_ckpt.engine.attempt import Attempt, new_claim
from celery_ckpt.model.commands import Claim, Inputs, OutboxMessage, Outcome
from celery_ckpt.model.records import Link
from celery_ckpt.planner.links import is_checkpointed

# From the worker's main process, which alone knows of limits that were set while it ran: the tasks that have any.
LIMITED = "ckpt_limited"
# After this long the next link gets a message, so that revokes, other messages and the pool's recycling get a turn.
MAX_SECONDS = 60.0
_TIMINGS = ("time_limit", "soft_time_limit", "countdown", "eta")


class Fuser:
    """Chooses the links that run straight after one message's link, with no message of their own."""

    def __init__(self, app: App, limited: list[str], request: RequestFields, first: Attempt) -> None:
        self._app = app
        self._limited = limited
        self._first, self._request = first, dict(request)
        self._until = time.monotonic() + MAX_SECONDS
        self._inherited: RequestFields = {}
        # Of the link that was last claimed.
        self._options: Options = {}
        self._parent_id = ""

    def next_claim(self, attempt: Attempt, outcome: Outcome) -> Claim | None:
        """Return the claim to make with this commit, or None if the next link needs a message."""
        if attempt.next_link is None or outcome.result is None or outcome.ends_run or attempt.link.revisit:
            return None
        link, task = attempt.next_link[0], self._app.tasks.get(attempt.next_link[0].plan.task)
        if link.plan.kind == "plain" or task is None or not is_checkpointed(task) or link.plan.task in self._limited:
            return None
        # A crash in this link's hooks would park the next one, whose body had not begun.
        if link.plan.delay or link.plan.not_before or link.park_on_crash or options_of(task).on_crash == "park":
            return None
        # A slot is taken for a message.
        if options_of(task).limits or any(member.concurrency for member in link.plan.groups):
            return None
        if time.monotonic() > self._until or attempt.engine.publisher.shutting_down():
            return None
        # Whatever fails here fails again when the link is sent, which reports it.
        with suppress(Exception):
            return self._claim(attempt, task, outcome.result)
        return None

    def _claim(self, attempt: Attempt, task: Task, result: bytes) -> Claim | None:
        assert attempt.next_link
        (link, call), engine, now = attempt.next_link, attempt.engine, attempt.now()
        queued = replace(link, epoch=link.epoch + 1, queued_at=now, due_at=now)
        options = _routed(attempt, queued, Inputs(call, () if link.plan.immutable else (result,)))
        lane = lane_of(options)
        stored = LinkOptions.of(link, engine.codec)
        if not stored.fuse or lane != attempt.link.lane or any(map(options.get, _TIMINGS)):
            return None
        # These are about a message, and a fused link would see the first one's properties.
        first = LinkOptions.of(self._first.link, engine.codec)
        if stored.calls_apply_async or stored.has_transport_options or first.has_transport_options:
            return None
        if not self._inherited:
            # Headers that the app adds when it publishes, such as a tenant's id, are handed on. A link's own are not.
            own = _routed(self._first, self._first.link, self._first.inputs).get("headers", ())
            self._inherited = filter_headers(self._request, lambda name: name not in own)
        self._options, self._parent_id = options, attempt.link.task_id
        ticket = replace(outbox.ticket_for(engine, attempt.run_id, queued, now), lane=lane, fuse=True)
        claim = new_claim(engine, ticket, attempt.holder, attempt.link.worker or "", options_of(task))
        return replace(claim, fused_at=attempt.run.size)

    def request(self, task: Task, attempt: Attempt) -> RequestFields:
        """Return the request that the last claimed link's message would have had."""
        link, options = attempt.link, self._options
        stamps = {name: options[name] for name in options.get("stamped_headers") or ()}
        return {
            **self._inherited,
            "task": link.plan.task,
            "id": link.task_id,
            "correlation_id": link.task_id,
            "properties": {**(self._inherited.get("properties") or {}), "correlation_id": link.task_id},
            "parent_id": self._parent_id,
            "shadow": options.get("shadow"),
            "eta": None,
            "expires": None,
            "argsrepr": options.get("argsrepr", "(<in the store>)"),
            "kwargsrepr": options.get("kwargsrepr", "{<in the store>}"),
            "ignore_result": options.get("ignore_result", task.ignore_result),
            "reply_to": options.get("reply_to", self._inherited.get("reply_to")),
            "stamped_headers": list(stamps) or None,
            "stamps": stamps,
            **options.get("headers", {}),
        }


def _routed(attempt: Attempt, link: Link, inputs: Inputs) -> Options:
    """Return the options that the link's message would have."""
    message = OutboxMessage(
        run_id=attempt.run_id,
        link=link,
        inputs=inputs,
        root_id=attempt.run.root_id,
        parent_id=attempt.link.task_id,
        stamp=attempt.now(),
    )
    return publisher_of(attempt.engine).builder.routed_options(message)

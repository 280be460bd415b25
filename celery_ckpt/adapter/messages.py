"""Builds a link's Celery message, and finds the ticket in a message that has arrived."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from celery import Task as StockTask
from kombu import serialization
from kombu.exceptions import EncodeError

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.context import Contexts
from celery_ckpt.adapter.options import ROUTING, LinkOptions, seconds_to_expiry
from celery_ckpt.adapter.protocols import App, Arguments, Canvas, Headers, Options, Task
from celery_ckpt.adapter.telemetry import current_run
from celery_ckpt.engine.core import Expired, decode_arguments
from celery_ckpt.errors import UnreadableValue
from celery_ckpt.model.commands import OutboxMessage
from celery_ckpt.model.ticket import HEADER, Ticket
from celery_ckpt.payload.codec import Codec, headers_of
from celery_ckpt.store.store import Store

# The tasks through which a plain task reports, as its callback and its errback.
SUCCEEDED, FAILED = "celery_ckpt.succeeded", "celery_ckpt.failed"
# The task that calls errbacks in a worker's pool, for a sweeper.
ERRBACKS = "celery_ckpt.errbacks"
# The task that calls a link's own `apply_async` in a worker's pool, for a sweeper or an operator.
APPLY_ASYNC = "celery_ckpt.apply_async"
# The tasks of the links that stand for a child run, and for its undo.
CHILD_RUN, CHILD_UNDO = "celery_ckpt.child_run", "celery_ckpt.child_undo"
# Is only ever called, by the process that finds such a run at rest.
UNDO_FAILED_RUN = "celery_ckpt.undo_failed_run"
_compact = json.JSONEncoder(separators=(",", ":")).encode


def ticket_text(headers: Headers, callbacks: Sequence[Canvas] | None) -> str | None:
    """Return a message's encoded ticket, or None if it is no link's message.

    The message's callback carries a copy, in case a library has replaced the headers.
    """
    copies = (callback["kwargs"].get("ticket") for callback in callbacks or () if callback.get("task") == SUCCEEDED)
    text, copy = headers.get(HEADER), next(copies, None)
    if text and copy is None:
        with suppress(UnreadableValue):
            if Ticket.decode(text).task_id != headers.get("id"):
                return None  # a task that was sent with a link's headers
    return text or copy


def lane_of(options: Options) -> str:
    """Return the name of the lane, which is the queue and priority, that routed options lead to."""
    return _compact([getattr(value, "name", value) for value in map(options.get, ROUTING)])


class MessageBuilder:
    """Turns a queued link into the arguments of `send_task`."""

    def __init__(self, app: App, store: Store, codec: Codec, contexts: Contexts) -> None:
        self._app = app
        self._store = store
        self._codec = codec
        self._contexts = contexts

    def build(self, message: OutboxMessage, ticket: Ticket) -> tuple[Ticket, Options]:
        """Return the ticket with its lane, and the options to send the link with. Raise `Expired` if it is too late."""
        link = message.link
        task = self._app.tasks.get(link.plan.task)
        stored = LinkOptions.of(link, self._codec)
        options = self._options(message, task, stored)
        call = self._call(message, options.get("serializer"))
        if call is None:
            options.setdefault("argsrepr", "(<in the store>)")
        elif task and "shadow" not in options:
            options["shadow"] = task.shadow_name(*call, options)
        options = self._routed(message, task, call, options)
        ticket = replace(ticket, lane=lane_of(options), fuse=stored.fuse)
        text = ticket.checked().encode()  # what a worker would drop is not sent

        # It is sent as ignored, or this process would subscribe to a result that it never reads.
        # The header then puts the link's own wish back for the worker.
        headers = self._headers(message, options.get("headers", {})) | {
            "ignore_result": options.pop("ignore_result", task and task.ignore_result)
        }
        report_options = {"serializer": options.get("serializer"), "ignore_result": True}
        if link.plan.kind == "plain":
            # Its queue is sure to have a worker, and one that has this app.
            report_options |= dict(zip(ROUTING, json.loads(ticket.lane), strict=True))
        report = {"kwargs": {"ticket": text, "whole": call is not None}, "args": (), "immutable": False}
        return ticket, options | {
            "args": call[0] if call else [],
            "kwargs": call[1] if call else {},
            "headers": headers if link.plan.kind == "plain" else headers | {HEADER: text},
            "link": report | {"options": report_options, "task": SUCCEEDED},
            "link_error": None if link.plan.kind == "checkpointed" else report | {"task": FAILED, "options": {}},
            "task_id": link.task_id,
            "root_id": stored.root_id or message.root_id,
            "parent_id": message.parent_id or stored.parent_id,
            "replaced_task_nesting": stored.nesting,
            "retries": link.retries,
            "task_type": task,
        }

    def routed_options(self, message: OutboxMessage) -> Options:
        """Return the options that a link's message would have. This process must know its task."""
        task = self._app.tasks[message.link.plan.task]
        options = self._options(message, task, LinkOptions.of(message.link, self._codec))
        names_itself = type(task).shadow_name is not StockTask.shadow_name and "shadow" not in options
        call = self._call(message, options.get("serializer")) if names_itself else None
        if call:
            options["shadow"] = task.shadow_name(*call, options)
        return self._routed(message, task, call, options)

    def refuse_expired(self, message: OutboxMessage) -> None:
        """Raise `Expired` if it is too late to send the link."""
        self._options(message, self._app.tasks.get(message.link.plan.task), LinkOptions.of(message.link, self._codec))

    def _headers(self, message: OutboxMessage, own: Headers) -> Headers:
        try:
            context = self._contexts.decode(message.context)
        except UnreadableValue:
            if message.link.plan.kind != "checkpointed":
                raise
            context = {}  # this process has no key, and the link's worker reads the store
        return self._contexts.for_message(context, own, "link" if current_run() == message.run_id else "other")

    def _options(self, message: OutboxMessage, task: Task | None, stored: LinkOptions) -> Options:
        options = (compat.task_defaults(task) if task else stored.defaults) | stored.given
        if "expires" in options:
            options["expires"] = seconds_to_expiry(message.link, options["expires"], message.stamp)
            if options["expires"] is not None and options["expires"] <= 0:
                raise Expired
        return options

    def whole_call(self, message: OutboxMessage) -> Arguments:
        """Return a link's decoded arguments, whatever their size."""
        return decode_arguments(self._codec, message.inputs or self._store.inputs(message.run_id, message.link))

    def _call(self, message: OutboxMessage, serializer: str | None) -> Arguments | None:
        """Return the arguments to put in the message, or None to leave them out.

        A checkpointed link's worker reads them from the store, so its message has only small ones, for monitors.
        """
        if message.link.plan.kind != "checkpointed":
            return self.whole_call(message)
        inputs = message.inputs
        # One that has a size is small only because it is compressed, or in a blob.
        if inputs and not any(
            "size" in found or "key" in found for found in headers_of((inputs.call, *inputs.results))
        ):
            with suppress(UnreadableValue, EncodeError):
                call = self.whole_call(message)
                # The link before may have used a serializer that knows more types.
                serialization.dumps(call, serializer)
                return call
        return None

    def _routed(self, message: OutboxMessage, task: Task | None, call: Arguments | None, options: Options) -> Options:
        link = message.link
        if call is None and compat.routes_need_arguments(self._app):
            call = self.whole_call(message)
        if self._app.conf.task_inherit_parent_priority and "priority" not in options:
            options["priority"] = self._inherited_priority(message)
        routed = compat.route(self._app, options, options.pop("route_name", link.plan.task), call or ((), {}), task)
        if link.lane and link.lane != lane_of(routed):
            # It goes where its first message went, though this process would route it elsewhere.
            routed = compat.expand_destination(
                self._app, routed | dict(zip(ROUTING, json.loads(link.lane), strict=True))
            )
        return routed

    def _inherited_priority(self, message: OutboxMessage) -> object:
        link = message.link
        while link.plan.after:
            [link] = self._store.read(message.run_id, link.plan.after[-1:]).links
            if link.lane:
                return json.loads(link.lane)[ROUTING.index("priority")]
        return None

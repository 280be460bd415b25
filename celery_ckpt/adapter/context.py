"""Stores and restores a run's context: the headers that publishing added for its sender.

These are such things as a tenant, a request id and a trace. They take the place of those that any later publisher would
add.
"""

from collections.abc import Callable, Collection
from copy import deepcopy
from typing import Literal, TypedDict, cast

from kombu.messaging import Producer

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.protocols import App, Headers
from celery_ckpt.errors import InvalidChain, UnstorableValue
from celery_ckpt.model.ticket import HEADER
from celery_ckpt.payload.codec import Codec

DELIVERY = "ckpt_delivery"
# Carries a `Correction` from a signature's options to the producer. It does not go to the broker.
CORRECTION = "ckpt_context"
# Tracers keep a copy of some headers under this one, which Celery then shows as `request.headers`.
_COPY = "headers"
_OURS = frozenset((HEADER, DELIVERY, CORRECTION, "ckpt_serializer"))
_SET_BY_US = _OURS | {"ignore_result"}
# Sentry's and RabbitMQ's, which describe one message.
_PER_MESSAGE = ("sentry-task-enqueued-time", "x-death", "x-first-death-", "x-last-death-", "x-delivery-count")
# A tracer's, which name the span of the attempt that publishes.
_TRACING = ("traceparent", "tracestate", "baggage", "sentry-trace")

# Who publishes: a link of the run, a lone task going on with its stock canvas, or anyone else.
Sender = Literal["link", "stock canvas", "other"]


class Correction(TypedDict):
    """How to fix a message's headers once the app's `before_task_publish` handlers have had them."""

    context: Headers
    own: Headers  # given with the signature or by its route
    publisher: Sender
    per_message: list[str]


class Contexts:
    """Stores contexts, and applies them to messages."""

    def __init__(self, app: App, codec: Codec, per_message: Collection[str], *, eager: bool) -> None:
        self._app = app
        self._codec = codec
        self._per_message = sorted(per_message)
        self._eager = eager

    def encode(self, headers: Headers) -> bytes:
        """Encode the context in a message's headers."""
        context = filter_headers(headers, lambda name: _is_context(name, self._per_message))
        try:
            return self._codec.records.encode(context, "json")[0] if context else b""
        except UnstorableValue as error:
            raise InvalidChain(
                f"The headers {', '.join(sorted(context))} cannot be stored: {error} "
                "Or name in ckpt_per_message_headers those that later links do not need."
            ) from None

    def decode(self, stored: bytes | None) -> Headers | None:
        """Decode a run's context, or return None if it is not known. Raise `UnreadableValue` if a key is missing."""
        return None if stored is None else dict(self._codec.records.decode(stored)) if stored else {}

    def for_message(self, context: Headers | None, own: Headers, sender: Sender) -> Headers:
        """Return the `headers` option for a message of a run."""
        if context is None:
            return own
        headers = own if sender == "stock canvas" else merge_headers({}, context, own)
        if self._eager:
            return headers
        compat.wrap_publishing(self._app, _send_corrected)
        correction = Correction(context=context, own=own, publisher=sender, per_message=self._per_message)
        return deepcopy(headers) | {CORRECTION: correction}


def filter_headers(headers: Headers, is_kept: Callable[[str], bool]) -> Headers:
    """Return the headers whose names are kept, and the same of a tracer's copy."""
    if not isinstance(copy := headers.get(_COPY), dict):
        return {name: value for name, value in headers.items() if is_kept(name)}
    kept = {name: value for name, value in headers.items() if name != _COPY and is_kept(name)}
    copy = {name: value for name, value in copy.items() if is_kept(name)}
    return kept | {_COPY: copy} if copy else kept


def merge_headers(headers: Headers, context: Headers, own: Headers) -> Headers:
    """Put the context over a message's headers, and the message's own over that."""
    own = {name: value for name, value in own.items() if name not in _SET_BY_US}
    found = {**headers, **context, **own}
    copies = [one[_COPY] for one in (headers, context, own) if isinstance(one.get(_COPY), dict)]
    if copies:
        # A task may pass `request.headers` on, and what it sends is no part of its link.
        copy = {name: value for one in (*copies, own) for name, value in one.items()}
        found[_COPY] = {name: value for name, value in copy.items() if name not in _SET_BY_US and name != _COPY}
    return found


def overriding_headers(context: Headers, own: Headers) -> Headers:
    """Return those of a link's own headers that replace the context's. As on stock Celery, what it sends has them."""
    return {name: value for name, value in own.items() if name in context and name != _COPY}


def switched_headers(context: Headers, own: Headers) -> Headers:
    """Return those of a new run's context that its sender may have set on purpose, such as another tenant.

    `own` is the context of the sender's run.
    """
    return {
        name: value
        for name, value in context.items()
        if isinstance(value, str | int | None) and value != own.get(name) and name not in _TRACING
    }


def is_app_header(name: str, per_message: Collection[str]) -> bool:
    """Return whether a header is the app's own, and not one that differs from message to message."""
    return name != _COPY and _is_context(name, per_message)


def _is_context(name: str, per_message: Collection[str]) -> bool:
    return not (name in compat.REQUEST_FIELDS or name in _OURS or name in per_message or name.startswith(_PER_MESSAGE))


def _send_corrected(send: Callable[..., object], producer: Producer, *args: object, **options: object) -> object:
    headers = cast(Headers, options.get("headers") or {})
    if CORRECTION not in headers:
        return send(producer, *args, **options)
    options["headers"] = filter_headers(headers, lambda name: name != CORRECTION)
    return send(_CorrectingProducer(producer, headers[CORRECTION]), *args, **options)


class _CorrectingProducer:
    """Corrects a task's headers after every `before_task_publish` handler has had them."""

    def __init__(self, producer: Producer, correction: Correction) -> None:
        self._producer = producer
        self._correction = correction

    def __getattr__(self, name: str) -> object:
        return getattr(self._producer, name)

    def publish(self, body: object, **options: object) -> object:
        if "task" in (headers := cast(Headers, options.get("headers") or {})):  # and not its `task-sent` event
            options["headers"] = self._corrected(headers)
        return self._producer.publish(body, **options)

    def _corrected(self, headers: Headers) -> Headers:
        context, sender = self._correction["context"], self._correction["publisher"]
        if sender == "stock canvas":
            # A lone task's context has the headers that were given for it alone too, and Celery does not pass those on.
            added = {*headers, *(headers[_COPY] if isinstance(headers.get(_COPY), dict) else ())}
            context = filter_headers(context, added.__contains__)
        elif sender == "other":
            headers = filter_headers(headers, lambda name: not _is_context(name, self._correction["per_message"]))
        return merge_headers(headers, context, self._correction["own"])

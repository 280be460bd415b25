"""Makes sure that the broker has taken a message, and tells a refusal that is for good from one that may pass.

RabbitMQ tells a sender of a refusal only on a connection with publisher confirms. Those cost a round trip and a write
to disk, so they are for the messages inside `confirming`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from amqp.exceptions import ContentTooLarge, FrameError, PreconditionFailed
from kombu import pools
from kombu.message import Message
from kombu.messaging import Producer

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.protocols import App

# The body or the headers are too large, or the queue was declared with other arguments.
_AMQP_REFUSALS = (PreconditionFailed, ContentTooLarge, FrameError)
_SQS_REFUSALS = ("InvalidParameterValue", "InvalidMessageContents", "MissingParameter")
_KEPT_PROPERTIES = ("correlation_id", "reply_to", "priority", "delivery_mode")

_confirming = ContextVar("celery_ckpt.confirming", default=False)


class MessageRefused(Exception):
    """The broker will never take this message, though it takes others."""


@contextmanager
def confirming(app: App) -> Iterator[None]:
    """Have each task that the block sends wait until the broker has taken it, or else raise."""
    compat.wrap_send_task(app, _send_confirmed)
    previous = _confirming.set(True)
    try:
        yield
    finally:
        _confirming.reset(previous)


@contextmanager
def acquire_producer(app: App, given: Producer | None = None) -> Iterator[Producer]:
    """Yield a producer for one message. Inside `confirming`, a refusal that is for good raises `MessageRefused`."""
    connection = given.connection if given else compat.producer_connection(app)
    options = connection.transport_options or {}
    if _confirming.get() and connection.transport.driver_name == "py-amqp" and not options.get("confirm_publish"):
        with_confirms = connection.clone(transport_options=options | {"confirm_publish": True})
        acquired = pools.producers[with_confirms].acquire(block=True)
    else:
        acquired = app.producer_or_acquire(given)
    try:
        with acquired as producer:
            yield producer
    except Exception as error:
        # Without confirms, a refusal is of some earlier message.
        if _confirming.get() and (_is_for_good(error) or _is_for_good(error.__cause__)):
            raise MessageRefused(f"The broker refuses it: {error}") from None
        raise


def send_copy(app: App, message: Message, queue: str, timeout: float) -> None:
    """Put a copy of a message that has come from RabbitMQ at the end of a queue. Its count of deliveries is 0."""
    with confirming(app), acquire_producer(app) as producer:
        producer.publish(
            message.body,
            exchange="",
            routing_key=queue,
            headers={name: value for name, value in message.headers.items() if name != "x-delivery-count"},
            content_type=message.content_type,
            content_encoding=message.content_encoding,
            compression=message.headers.get("compression"),  # kombu has decompressed the body
            retry=True,
            retry_policy={"max_retries": 1},
            timeout=timeout,
            **{name: message.properties[name] for name in _KEPT_PROPERTIES if name in message.properties},
        )


def _send_confirmed(send_task: Callable[..., object], app: App, *args: object, **options: object) -> object:
    given = options.get("producer")
    if not (_confirming.get() and isinstance(given, Producer | None)) or options.get("connection"):
        return send_task(*args, **options)
    with acquire_producer(app, given) as producer:
        return send_task(*args, **options | {"producer": producer})


def _is_for_good(error: BaseException | None) -> bool:
    response = getattr(error, "response", None)  # botocore's, which only SQS needs
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    return isinstance(error, _AMQP_REFUSALS) or code in _SQS_REFUSALS

"""Makes sure that the broker has taken a message, and tells a refusal that is for good from one that may pass.

RabbitMQ tells a sender of a refusal only on a connection with publisher confirms. Those cost a round trip and a write
to disk, so they are for the messages inside `confirming`.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import cast

from amqp.exceptions import AccessRefused, ContentTooLarge, FrameError, PreconditionFailed
from amqp.spec import Basic
from kombu import pools
from kombu.connection import Connection
from kombu.message import Message
from kombu.messaging import Producer

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.context import DELIVERY
from celery_ckpt.adapter.protocols import App, Headers
from celery_ckpt.engine.core import BrokerUnavailable, log

_SQS_REFUSALS = ("InvalidParameterValue", "InvalidMessageContents", "MissingParameter")
_KEPT_PROPERTIES = ("correlation_id", "reply_to", "priority", "delivery_mode")
_PROMPTLY = {"retry": True, "retry_policy": {"max_retries": 1}, "timeout": 2.0}

# Inside `confirming`, the task id and the delivery id of each message that the block has sent.
_sent: ContextVar[list[tuple[object, object]] | None] = ContextVar("celery_ckpt.sent", default=None)
# Those of blocks that then failed. A group whose last member meets a full queue is sent again and again.
_sent_before_a_failure: deque[tuple[object, object]] = deque(maxlen=1000)


class MessageRefused(Exception):
    """The broker will never take this message, though it takes others."""


@contextmanager
def confirming(app: App) -> Iterator[None]:
    """Have each task that the block sends wait until the broker has taken it, or else raise."""
    compat.wrap_send_task(app, _send_confirmed)
    sent: list[tuple[object, object]] = []
    previous = _sent.set(sent)
    try:
        yield
    except Exception:
        _sent_before_a_failure.extend(sent)
        raise
    finally:
        _sent.reset(previous)


@contextmanager
def acquire_producer(app: App, given: Producer | None = None) -> Iterator[Producer]:
    """Yield a producer for one message. Inside `confirming`, a refusal that is for good raises `MessageRefused`."""
    connection, is_confirming = given.connection if given else compat.producer_connection(app), _sent.get() is not None
    on_rabbitmq = is_confirming and connection.transport.driver_name == "py-amqp"
    acquired = _unblocked(app, given, connection) if on_rabbitmq else app.producer_or_acquire(given)
    try:
        with acquired as producer:
            yield producer
    except Exception as error:
        # Without confirms, a refusal is of some earlier message.
        if is_confirming and (_is_for_good(error) or _is_for_good(error.__cause__)):
            raise MessageRefused(f"The broker refuses it: {error}") from None
        raise


def check_unblocked(app: App) -> None:
    """Raise `BrokerUnavailable` if RabbitMQ takes no messages now."""
    with confirming(app), acquire_producer(app):
        pass


def declare_reply_queue(app: App) -> None:
    """Declare the queue for this thread's results, if the backend has one. Celery does so as it sends a task."""
    if not (queue := compat.reply_queue(app)):
        return
    try:
        with confirming(app), acquire_producer(app) as producer, _dropped_on_error(producer):
            producer.maybe_declare(queue)
    except Exception as error:
        log.warning("The rpc:// queue was not declared, so AsyncResult may miss this run's end: %r", error)


def send_copy(app: App, message: Message, queue: str) -> None:
    """Put a copy of a message that has come from RabbitMQ at the end of a queue. Its count of deliveries is 0."""
    with confirming(app), acquire_producer(app) as producer, _dropped_on_error(producer):
        producer.publish(
            message.body,
            exchange="",
            routing_key=queue,
            headers={name: value for name, value in message.headers.items() if name != "x-delivery-count"},
            content_type=message.content_type,
            content_encoding=message.content_encoding,
            compression=message.headers.get("compression"),  # kombu has decompressed the body
            **_PROMPTLY,
            **{name: message.properties[name] for name in _KEPT_PROPERTIES if name in message.properties},
        )


@contextmanager
def _unblocked(app: App, given: Producer | None, connection: Connection) -> Iterator[Producer]:
    """Yield a producer with confirms, once RabbitMQ has confirmed a message that goes to no queue.

    Under a memory or disk alarm it reads nothing more. A real message would wait there, unconfirmed, and so would the
    copy from each sweeper. All of them would arrive when the alarm ends.
    """
    options = connection.transport_options or {}
    if options.get("confirm_publish"):
        acquired = app.producer_or_acquire(given)
    else:
        with_confirms = compat.connection_like(connection, options | {"confirm_publish": True})
        acquired = pools.producers[with_confirms].acquire(block=True)
    with acquired as producer:
        try:
            # A user who may not write to the default exchange has had an answer all the same.
            with _dropped_on_error(producer), suppress(AccessRefused):
                producer.publish("-", routing_key="celery_ckpt.nowhere", delivery_mode="transient", **_PROMPTLY)
        except Exception as error:
            raise BrokerUnavailable(f"RabbitMQ is down, or has a memory or disk alarm: {error!r}") from None
        yield producer


@contextmanager
def _dropped_on_error(producer: Producer) -> Iterator[None]:
    try:
        yield
    except Exception:
        producer.connection.collect()  # kombu would close it, and wait for a blocked broker to agree
        raise


def _send_confirmed(send_task: Callable[..., object], app: App, *args: object, **options: object) -> object:
    given, sent = options.get("producer"), _sent.get()
    if sent is None or not isinstance(given, Producer | None) or options.get("connection"):
        return send_task(*args, **options)
    ids = (options.get("task_id"), cast(Headers, options.get("headers") or {}).get(DELIVERY))
    if ids in _sent_before_a_failure:
        return app.AsyncResult(str(ids[0]))
    with acquire_producer(app, given) as producer:
        result = send_task(*args, **options | {"producer": producer})
    sent += [ids] if all(ids) else []
    return result


def _is_for_good(error: BaseException | None) -> bool:
    if isinstance(error, PreconditionFailed):  # over a queue's arguments, it passes when a deploy is done
        return bool(error.method_sig == Basic.Publish)
    response = getattr(error, "response", None)  # botocore's, which only SQS needs
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    return isinstance(error, ContentTooLarge | FrameError) or code in _SQS_REFUSALS

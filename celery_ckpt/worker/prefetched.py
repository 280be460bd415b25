"""Looks after the messages that wait in a worker for a slot.

RabbitMQ closes the channel over one that waits out `consumer_timeout`. Requeuing it would count as a failed delivery,
and a quorum queue drops a message after twenty of those. So it is acknowledged, and a new one takes its place. The
request stays in the pool's queue: of the two, one will claim.
"""

from celery import bootsteps
from kombu.asynchronous.timer import Entry

from celery_ckpt.adapter import broker, compat
from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.compat import Consumer
from celery_ckpt.engine.core import log
from celery_ckpt.worker.request import in_flight_of, requests

PREFETCH_LEASES = 4


class Prefetched(bootsteps.StartStopStep):  # type: ignore[misc]
    """The consumer's step that gives waiting messages back."""

    requires = ("celery.worker.consumer.connection:Connection",)
    _timer: Entry | None = None

    def start(self, consumer: Consumer) -> None:
        """On RabbitMQ, start the timer."""
        if consumer.connection.transport.driver_type == "amqp":
            lease = engine_of(consumer.app).settings.lease
            self._timer = consumer.timer.call_repeatedly(lease, _give_back, (consumer, lease))

    def stop(self, consumer: Consumer) -> None:
        """Let others resend the waiting messages, because the broker was lost or the worker is shutting down."""
        if self._timer is not None:
            self._timer.cancel()
        in_flight_of(consumer.app).forget_waiting()

    shutdown = stop


def _give_back(consumer: Consumer, lease: float) -> None:
    may_copy = True
    for request in list(requests):
        if request.waited_for() <= PREFETCH_LEASES * lease:
            continue
        if compat.is_rate_limited(consumer, request.type):
            # Each copy would spend a token of the rate limit. The store resends it if this worker dies.
            if not request.lone:
                request.acknowledge()
        elif not request.lone:
            request.let_go()  # the store resends it
        elif may_copy:
            try:
                queue = compat.queue_of(consumer, request.message)
                broker.send_copy(consumer.app, request.message, queue, timeout=max(1.0, lease / 4))
            except Exception as error:
                log.warning("Task %s[%s] could not go back to its queue: %r", request.type, request.id, error)
                may_copy = False  # this holds up the event loop
            else:
                request.let_go()

"""Looks after the messages that wait in a worker for a slot.

RabbitMQ closes the channel over one that waits out `consumer_timeout`. Requeuing it would count as a failed delivery,
and a quorum queue drops a message after twenty of those. So it is acknowledged, and a new one takes its place.
"""

import time

from celery import bootsteps
from kombu.asynchronous.timer import Entry

from celery_ckpt.adapter import broker, compat
from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.compat import Consumer
from celery_ckpt.engine.core import log
from celery_ckpt.worker.request import LinkRequest, in_flight_of, requests

PREFETCH_LEASES = 4
_PAUSE_AFTER_A_FAILURE = 30.0  # each can hold up the event loop for seconds


class Prefetched(bootsteps.StartStopStep):  # type: ignore[misc]
    """The consumer's step that gives waiting messages back."""

    requires = ("celery.worker.consumer.connection:Connection",)
    _timer: Entry | None = None
    _copy_again_at = 0.0

    def start(self, consumer: Consumer) -> None:
        """On RabbitMQ, start the timer."""
        if consumer.connection.transport.driver_type == "amqp":
            lease = engine_of(consumer.app).settings.lease
            self._timer = consumer.timer.call_repeatedly(lease, self._give_back, (consumer, PREFETCH_LEASES * lease))

    def stop(self, consumer: Consumer) -> None:
        """Let others resend the waiting messages, because the broker was lost or the worker is shutting down."""
        if self._timer is not None:
            self._timer.cancel()
        in_flight_of(consumer.app).forget_waiting()

    shutdown = stop

    def _give_back(self, consumer: Consumer, timeout: float) -> None:
        for request in list(requests):
            if request.waited_for() <= timeout:
                continue
            if compat.is_rate_limited(consumer, request.type):
                # Each copy would spend a token of the rate limit. The store resends it if this worker dies.
                if request.is_resent:
                    request.acknowledge()
            elif request.is_resent or self._copy(consumer, request):
                request.let_go()

    def _copy(self, consumer: Consumer, request: LinkRequest) -> bool:
        if time.monotonic() < self._copy_again_at:
            return False
        try:
            broker.send_copy(consumer.app, request.message, compat.queue_of(consumer, request.message))
        except Exception as error:
            log.warning("Task %s[%s] could not go back to its queue: %r", request.type, request.id, error)
            self._copy_again_at = time.monotonic() + _PAUSE_AFTER_A_FAILURE
            return False
        return True

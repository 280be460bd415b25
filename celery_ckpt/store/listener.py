"""Wakes the threads that wait for runs when the store announces that one has ended or stopped.

An announcement is only a hint to read the run, and may be lost, so waiters poll as well. The threads of a process share
one connection and take turns to read it, so there is no thread to start or to lose in a fork.
"""

import hashlib
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from celery_ckpt.errors import StoreUnavailable
from celery_ckpt.model.records import RunRecord
from celery_ckpt.store.backend import Backend, Subscriber

log = logging.getLogger("celery_ckpt")

# The thread that reads the connection subscribes for newcomers this often.
_TURN = 0.05
_TRY_AGAIN_AFTER = 10.0


def is_announced(run: RunRecord) -> bool:
    """Return whether a run's end is announced. A lone task's sender waits at the result backend instead."""
    return run.delivery is None


def channel_of(store: str, run_id: str) -> str:
    """Return the channel of one run. A frozen listener is then sent too little to block the server."""
    return f"ckpt_{hashlib.sha256(f'{store} {run_id}'.encode()).hexdigest()[:32]}"


@dataclass(eq=False)
class Waiter:
    """One thread's wait for one channel."""

    channel: str
    is_subscribed: bool = False
    woken: threading.Event = field(default_factory=threading.Event)


class Listener:
    """The waiters of one process."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._waiters: dict[Waiter, None] = {}
        self._turn = threading.Lock()  # its holder alone uses the connection
        self._subscriber: Subscriber | None = None
        self._channels: set[str] = set()
        self._connect_at = 0.0

    @contextmanager
    def waiting_for(self, channel: str) -> Iterator[Waiter]:
        """Yield a waiter, to pass to `wait`."""
        waiter = Waiter(channel)
        self._waiters[waiter] = None
        try:
            yield waiter
        finally:
            del self._waiters[waiter]
            # The last to leave unsubscribes, also for any who left while it had the turn.
            while self._channels and not self._waiters and not self._turn.locked():
                self._take_turn(None, 0.0)
            for other in list(self._waiters)[:1]:  # someone must go on reading
                other.woken.set()

    def wait(self, waiter: Waiter, seconds: float) -> None:
        """Return after `seconds`, or once the run is worth reading: it was announced, or is newly subscribed to."""
        until = time.monotonic() + seconds
        self._take_turn(waiter, until)
        waiter.woken.wait(max(0.0, until - time.monotonic()))
        waiter.woken.clear()

    def close(self) -> None:
        """Close the connection, unless a thread is reading it."""
        if self._turn.acquire(blocking=False):
            try:
                self._disconnect()
            finally:
                self._turn.release()

    def _take_turn(self, waiter: Waiter | None, until: float) -> None:
        """Read the connection for all waiters until this one is woken, unless another thread does or there is none."""
        if time.monotonic() < self._connect_at or not self._turn.acquire(blocking=False):
            return
        try:
            self._subscriber = self._subscriber or self._backend.subscriber()
            if self._subscriber is None:
                self._connect_at = time.monotonic() + _TRY_AGAIN_AFTER
                return
            self._subscribe(self._subscriber)
            while waiter and not waiter.woken.is_set() and (left := until - time.monotonic()) > 0:
                announced = self._subscriber.receive(min(left, _TURN))
                for one in list(self._waiters):
                    if one.channel in announced:
                        one.woken.set()
                self._subscribe(self._subscriber)
        except StoreUnavailable as error:
            log.debug("Polling, since nothing can be heard from the store: %s", error)
            self._connect_at = time.monotonic() + _TRY_AGAIN_AFTER
            self._disconnect()
        except BaseException:  # a signal handler may have raised in the middle of a round trip
            self._disconnect()
            raise
        finally:
            self._turn.release()

    def _subscribe(self, subscriber: Subscriber) -> None:
        waiters = list(self._waiters)
        wanted = {waiter.channel for waiter in waiters}
        if wanted != self._channels:
            subscriber.change(wanted - self._channels, self._channels - wanted)
            self._channels = wanted
        for waiter in waiters:
            if not waiter.is_subscribed:
                waiter.is_subscribed = True
                waiter.woken.set()  # its run may have ended just before

    def _disconnect(self) -> None:
        subscriber, self._subscriber, self._channels = self._subscriber, None, set()
        for waiter in list(self._waiters):
            waiter.is_subscribed = False
            waiter.woken.set()
        if subscriber:
            subscriber.close()

"""Wakes the threads that wait for runs when the store announces that one has ended or stopped.

An announcement is only a hint to read the run, and may be lost, so waiters poll as well. One thread listens for all of
a process's waiters while there are any, so none of them is held up by a connection that hangs.
"""

import hashlib
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from celery_ckpt.errors import StoreUnavailable
from celery_ckpt.model.records import RunRecord
from celery_ckpt.store.backend import CONNECTION_LIFETIME, Backend, Subscriber

log = logging.getLogger("celery_ckpt")

# The thread looks for new waiters this often. Until then they poll.
_LOOK_EVERY = 0.05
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
        self._lock = threading.Lock()  # over the next two
        self._waiters: set[Waiter] = set()
        self._is_listening = False
        # The listening thread's, while there is one.
        self._subscriber: Subscriber | None = None
        self._channels: set[str] = set()
        self._connect_at = 0.0  # when to replace the connection, or to try for one

    @contextmanager
    def waiting_for(self, channel: str) -> Iterator[Waiter]:
        """Yield a waiter, to pass to `wait`."""
        waiter = Waiter(channel)
        try:
            yield waiter
        finally:
            with self._lock:
                self._waiters.discard(waiter)

    def wait(self, waiter: Waiter, seconds: float) -> None:
        """Return after `seconds`, or once the run is worth reading: it was announced, or is newly subscribed to."""
        with self._lock:
            self._waiters.add(waiter)
            if not self._is_listening and (self._subscriber or time.monotonic() >= self._connect_at):
                with suppress(RuntimeError):  # no thread can be started
                    threading.Thread(target=self._listen, name="celery_ckpt-listener", daemon=True).start()
                    self._is_listening = True
        waiter.woken.wait(seconds)
        waiter.woken.clear()

    def close(self) -> None:
        """Close the connection, or have the thread that is using it do so."""
        with self._lock:
            self._connect_at = 0.0
            if not self._is_listening:
                self._disconnect()

    def _listen(self) -> None:
        try:
            while self._has_work():
                self._listen_once()
        except Exception as error:
            log.debug("Polling, since nothing can be heard from the store: %s", error)
            self._disconnect()
            self._connect_at = time.monotonic() + _TRY_AGAIN_AFTER
            with self._lock:
                self._is_listening = False
                self._wake(list(self._waiters))

    def _has_work(self) -> bool:
        """Return whether the thread must go on. If not, the next waiter starts another."""
        if time.monotonic() >= self._connect_at:
            self._disconnect()
        with self._lock:
            self._is_listening = bool(self._waiters or self._channels)
            return self._is_listening

    def _listen_once(self) -> None:
        if self._subscriber is None:
            if (subscriber := self._backend.subscriber()) is None:
                raise StoreUnavailable("it announces nothing to this process.")
            self._subscriber, self._connect_at = subscriber, time.monotonic() + CONNECTION_LIFETIME
        with self._lock:
            waiters = list(self._waiters)
        wanted = {waiter.channel for waiter in waiters}
        added = wanted - self._channels
        if wanted != self._channels:
            self._subscriber.change(added, self._channels - wanted)
            self._channels = wanted
        for waiter in waiters:
            if waiter.channel in added or not waiter.is_subscribed:
                waiter.is_subscribed = True
                waiter.woken.set()  # its run may have ended just before
        if wanted and (announced := self._subscriber.receive(_LOOK_EVERY)):
            with self._lock:
                self._wake([waiter for waiter in self._waiters if waiter.channel in announced])

    def _wake(self, waiters: list[Waiter]) -> None:
        """Wake waiters and forget them. One that waits again is subscribed anew."""
        for waiter in waiters:
            self._waiters.discard(waiter)
            waiter.is_subscribed = False
            waiter.woken.set()

    def _disconnect(self) -> None:
        subscriber, self._subscriber, self._channels = self._subscriber, None, set()
        if subscriber:
            with suppress(Exception):
                subscriber.close()

"""Runs a function at intervals, in a thread of the worker's main process."""

import os
import threading
import time
from collections.abc import Callable

from celery_ckpt.engine.core import log
from celery_ckpt.errors import CheckpointError

_FORK_TIMEOUT = 2.0
_LOG_EVERY = 30.0


class PeriodicThread(threading.Thread):
    """Calls `work` every `interval` seconds, or as often as `pause` says, and at once if it returns True."""

    def __init__(
        self,
        name: str,
        work: Callable[[], bool],
        interval: float,
        done: threading.Event,
        pause: Callable[[], float] | None = None,
    ) -> None:
        super().__init__(name=f"celery_ckpt-{name}", daemon=True)
        self._work = work
        self._interval = interval
        self._done = done
        self._pause_after_work = pause
        self._woken = threading.Event()
        self._busy = threading.Lock()
        self._paused = False
        self._logged_at: float | None = None

    def wake(self) -> None:
        """Have the next call come now."""
        self._woken.set()

    def start(self) -> None:
        """Start the thread, and have each fork wait until it is idle."""
        # A child inherits every lock that this thread holds, in kombu too, and nobody would free it.
        os.register_at_fork(before=self._pause, after_in_parent=self._carry_on)
        super().start()

    def run(self) -> None:
        """Do the work until `done` is set. An error is logged, and the work is tried again."""
        while not self._done.is_set():
            next_at = time.monotonic() + self._interval
            self._woken.clear()
            with self._busy:
                more = self._work_once()
            if self._pause_after_work:
                next_at = time.monotonic() + self._pause_after_work()
            self._woken.wait(0.001 if more else max(0.001, next_at - time.monotonic()))

    def _work_once(self) -> bool:
        try:
            more = self._work()
        except Exception as error:
            if self._logged_at is None or time.monotonic() - self._logged_at > _LOG_EVERY:
                self._logged_at = time.monotonic()
                unexpected = not isinstance(error, CheckpointError)
                log.error("%s failed and will keep trying: %s", self.name, error, exc_info=unexpected)
            return False
        if self._logged_at is not None:
            self._logged_at = None
            log.info("%s works again.", self.name)
        return more

    def _pause(self) -> None:
        # After this timeout the thread is waiting on the network, where it holds no lock that a child needs.
        self._paused = self.is_alive() and self._busy.acquire(timeout=min(_FORK_TIMEOUT, self._interval))

    def _carry_on(self) -> None:
        if self._paused:
            self._paused = False
            self._busy.release()

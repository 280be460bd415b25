"""Reports a link's progress from a thread of its own, so that reporting costs a loop nothing."""

import threading
from contextlib import suppress

from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.errors import CheckpointError
from celery_ckpt.model.commands import BoundaryWrite
from celery_ckpt.model.records import Progress

INTERVAL = 0.25


class ProgressReporter:
    """Writes an attempt's latest progress to the store, at most a few times a second."""

    def __init__(self, attempt: Attempt) -> None:
        self.latest: Progress | None = None
        self._attempt = attempt
        self._by_body = False
        self._news = threading.Event()
        self._closed = threading.Event()

    def report(self, done: float, total: float | None, *, by_body: bool = False) -> None:
        """Note the latest figures. A loop's own reports are ignored once the body has made one."""
        self._by_body |= by_body
        if by_body or not self._by_body:
            first, self.latest = self.latest is None, Progress(done, total)
            self._news.set()
            if first:
                threading.Thread(target=self._write, name="celery_ckpt-progress", daemon=True).start()

    def close(self) -> None:
        """Stop writing. The attempt's outcome carries the last figures."""
        self._closed.set()
        self._news.set()

    def _write(self) -> None:
        attempt, engine = self._attempt, self._attempt.engine
        while self._news.wait() and not self._closed.is_set():
            self._news.clear()
            write = BoundaryWrite(attempt.stored_link, engine.settings.lease, progress=self.latest)
            with suppress(CheckpointError):
                engine.store.save_boundary(attempt.run_id, write)
            if self._closed.wait(INTERVAL):
                return

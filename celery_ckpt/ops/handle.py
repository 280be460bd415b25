"""Implements the reading half of `Run`, which works as an `AsyncResult` does."""

import math
import time
from typing import Any

from celery import Celery, current_app
from celery.exceptions import TimeoutError as CeleryTimeoutError

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.result import RunResult, read_run_result
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import StoreUnavailable
from celery_ckpt.model.names import validate_run_id
from celery_ckpt.model.records import RunRecord
from celery_ckpt.model.states import LIVE_STATES, RunState
from celery_ckpt.ops.status import entry_of, status_of
from celery_ckpt.ops.views import HistoryEntry, RunStatus


def _pause(waited: float, first: RunRecord, latest: RunRecord) -> float:
    """Return how long to wait before the next poll. It is short only when the run may be about to end."""
    pace = waited / max(1, latest.tally["SUCCESS"] - first.tally["SUCCESS"])
    return max(0.002, waited / 32, min(waited, pace * latest.tally["PENDING"] / 2))


class RunHandle:
    """A run's id, and the methods that read the run from the store."""

    _applied = False  # made by `apply()`, and kept in memory

    def __init__(self, id: str, app: Celery | None = None) -> None:
        self.id = validate_run_id(id)
        self.app = app or current_app

    @property
    def state(self) -> RunState:
        """The run's state: STARTED, WAITING, PARKED, FAILURE, REVOKED, IGNORED or SUCCESS."""
        return self._engine.store.read(self.id, ()).run.state

    @property
    def result(self) -> Any:
        """The last link's result, or the exception that `get()` would raise. None while the run is going."""
        found = self._run_result()
        return found.value if found.error is None else found.error

    @property
    def traceback(self) -> str | None:
        """The traceback of the error that stopped the run, as text, or None."""
        return self._run_result().traceback

    def ready(self) -> bool:
        """Return whether the run has ended or stopped, so that `get()` would not wait."""
        return self.state not in LIVE_STATES

    def successful(self) -> bool:
        """Return whether the run has ended in success."""
        return self.state == "SUCCESS"

    def failed(self) -> bool:
        """Return whether the run has stopped because a link failed."""
        return self.state == "FAILURE"

    def get(
        self,
        timeout: float | None = None,
        propagate: bool = True,
        interval: float = 0.25,
        *,
        disable_sync_subtasks: bool = True,
    ) -> Any:
        """Wait for the run to end or stop, and return its last link's result.

        A failed run raises its link's exception, a parked one `RunParked`, one whose link raised `Ignore` `RunStopped`,
        and a cancelled one Celery's `TaskRevokedError`. With `propagate=False` the exception is returned. After
        `timeout` seconds this raises Celery's `TimeoutError`, and the run goes on. `interval` is the longest pause
        between polls.
        """
        began = time.monotonic()
        deadline = math.inf if timeout is None else began + timeout
        engine = self._engine
        found = read_run_result(engine.store, engine.codec, self.id)
        first = found.run
        while found.run.state in LIVE_STATES:
            if disable_sync_subtasks:
                compat.assert_may_block()
            left = deadline - time.monotonic()
            if left <= 0:
                raise CeleryTimeoutError(f"run {self.id!r} has not ended after {timeout} s. It goes on.")
            time.sleep(min(_pause(time.monotonic() - began, first, found.run), interval, left))
            try:
                engine.publisher.run_eagerly(self.id)
                found = read_run_result(engine.store, engine.codec, self.id)
            except StoreUnavailable:
                # The store answered at first, so this is an outage, which the run outlasts too.
                if time.monotonic() >= deadline:
                    raise
        if found.error is None:
            return found.value
        if propagate:
            raise found.error
        return found.error

    def status(self) -> RunStatus:
        """Return the run and all its links as they are at one moment, with the reason for its state."""
        return status_of(self._engine, self._engine.store.read(self.id))

    def history(self) -> list[HistoryEntry]:
        """Return every attempt's start and end and every operator action, oldest first."""
        return [entry_of(self._engine, event) for event in self._engine.store.history(self.id)]

    @property
    def _engine(self) -> Engine:
        return engine_of(self.app, eager=self._applied)

    def _run_result(self) -> RunResult:
        engine = self._engine
        return read_run_result(engine.store, engine.codec, self.id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunHandle) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[type["RunHandle"], tuple[str]]:
        return type(self), (self.id,)

    def __str__(self) -> str:
        return self.id

    def __repr__(self) -> str:
        return f"<Run: {self.id!r}>"

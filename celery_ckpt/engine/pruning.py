"""Removes runs whose retention has passed, with their blobs and atomic records."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from celery_ckpt.engine.core import Engine, log
from celery_ckpt.errors import UnknownRun
from celery_ckpt.model.names import run_key
from celery_ckpt.model.records import RunRecord, Shelf
from celery_ckpt.payload.failures import Failure

BATCH = 50
# Deletes a run's atomic records, given their database's label and the run's key.
Eraser = Callable[[str, str], None]


class Pruner:
    def __init__(self, engine: Engine, erase: Eraser) -> None:
        self._engine = engine
        self._erase = erase
        periods: dict[Shelf, float | None] = {
            "own": 0.0,
            "run": engine.settings.retention,
            "task": engine.settings.task_retention,
        }
        self._periods = {shelf: period for shelf, period in periods.items() if period is not None}

    def sweep(self) -> bool:
        """Returns whether more work is waiting."""
        self._engine.store.backend.tidy()
        return sum(self.prune(run_id, self.is_due) for run_id in self.due(BATCH)) >= BATCH

    def due(self, limit: int) -> Iterator[str]:
        for shelf, period in self._periods.items():
            yield from self._engine.store.shelved(shelf, period, limit)

    def is_due(self, run: RunRecord, now: float) -> bool:
        return run.shelf in self._periods and (run.shelved_at or 0.0) + self._periods[run.shelf] <= now

    def prune(self, run_id: str, may: Callable[[RunRecord, float], bool]) -> bool:
        """The store's rows go last, so that after a crash another worker finds what is left to do."""
        engine, key = self._engine, run_key(self._engine.settings.namespace, run_id)
        with suppress(UnknownRun):
            databases = engine.store.begin_pruning(run_id, may)
            if databases is None:
                return False
            try:
                if engine.codec.blobs:
                    engine.codec.blobs.delete(key)
                for label in databases:
                    self._erase(label, key)
            except Exception as error:
                log.warning("Run %r is half pruned, and a worker will try again: %s", run_id, Failure.of(error).summary)
                return False
            engine.store.end_pruning(run_id)
            return True
        return False

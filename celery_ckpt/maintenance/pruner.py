"""Removes runs whose retention has passed, with their blobs and atomic records.

A run may have been imported into another store, which shares both. Nothing that its copy can need is removed.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress

from celery_ckpt.engine.core import Engine, log, new_turns
from celery_ckpt.errors import RunDamaged, UnknownRun
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.names import idempotency_key, run_key
from celery_ckpt.model.records import RunRecord, Shelf
from celery_ckpt.payload.codec import headers_of
from celery_ckpt.payload.failures import Failure
from celery_ckpt.store.backend import batches

BATCH = 50


class Pruner:
    """The work of the pruner thread, and of `celery ckpt prune`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._turns = new_turns(engine, "prune")
        periods: dict[Shelf, float | None] = {
            "own": 0.0,
            "run": engine.settings.retention,
            "task": engine.settings.task_retention,
        }
        self._periods = {shelf: period for shelf, period in periods.items() if period is not None}

    def sweep(self) -> bool:
        """Prune a batch of the runs that are due. Return whether more work is waiting."""
        self._engine.store.backend.compact()
        gone = 0
        for run_id in self.due(BATCH, self._turns.skipped()):
            with self._turns.working_on(run_id):
                gone += self.prune(run_id, self.is_due)
        return gone >= BATCH

    def due(self, limit: int, skipped: Collection[str] = ()) -> Iterator[str]:
        """Yield the ids of runs whose retention has passed, up to `limit` of each retention class."""
        for shelf, period in self._periods.items():
            yield from self._engine.store.backend.shelved(shelf, period, limit, skipped)

    def is_due(self, run: RunRecord, now: float) -> bool:
        """Return whether a run's retention has passed."""
        return run.shelf in self._periods and (run.shelved_at or 0.0) + self._periods[run.shelf] <= now

    def prune(self, run_id: str, may: Callable[[RunRecord, float], bool]) -> bool:
        """Remove a run if `may` allows it, and return whether it is gone, whoever removed it.

        The store's rows go last, so that after a crash another worker finds what is left to do.
        """
        engine = self._engine
        with suppress(UnknownRun):
            if self.is_still_needed(run := engine.store.run_record(run_id)):
                engine.store.postpone_pruning(run)
                return False
            if (begun := engine.store.begin_pruning(run_id, may)) is None:
                return engine.store.run_record(run_id).pruned == "done"
            try:
                self._delete_blobs(run_id)
                self.delete_records(run_id, engine.store.atomics(run_id))
            except RunDamaged as error:
                log.warning("Some blobs or atomic records of a pruned run may be left: %s", error)
            except UnknownRun:
                raise
            except Exception as error:
                log.warning("Run %r is half pruned, and a worker will try again: %s", run_id, Failure.of(error).summary)
                return False
            engine.store.end_pruning(begun)
        return True

    def is_still_needed(self, run: RunRecord) -> bool:
        """Return whether a run has an ancestor that may still go on."""
        for _ in run.texts_above:  # one for each ancestor
            parents = self._engine.store.backend.records([] if run.pruned else [run.parent_run or ""])
            if not parents or parents[0].pruned:
                break
            if not (run := parents[0]).has_ended:
                return True
        return False

    def delete_records(self, run_id: str, atomics: Sequence[Boundary]) -> None:
        """Delete the records of the blocks that are done, and of earlier generations. A copy may go on with others."""
        keys, namespace = defaultdict(list), self._engine.settings.namespace
        for atomic in atomics:
            for generation in range(atomic.generation + (atomic.state == "done")):
                keys[atomic.database or ""].append(
                    idempotency_key(namespace, run_id, atomic.link, atomic.name, generation)
                )
        for label, its_keys in keys.items():
            for some in batches(its_keys):
                self._engine.databases.erase_records(label, some)

    def _delete_blobs(self, run_id: str) -> None:
        engine, blobs = self._engine, self._engine.codec.blobs
        if blobs is None:
            return
        blobs.delete(engine.blob_folder(run_id))
        # Format 1 gave a run the same folder in every store.
        shared = run_key(engine.settings.namespace, run_id)
        if names := blobs.names_in(shared):
            own = names & {header.get("blob") for header in headers_of(tuple(engine.store.stored_values(run_id)))}
            for name in [shared] if own == names else own:
                blobs.delete(name)

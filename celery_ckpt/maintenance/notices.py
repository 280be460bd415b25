"""Delivers the notices that their writers have left, apart from the sweeper because a result backend may block."""

from functools import partial

from celery_ckpt.engine import outbox
from celery_ckpt.engine.core import Engine, new_turns
from celery_ckpt.store.store import Store

BATCH = 100


class NoticeSender:
    """The work of the notifier thread."""

    def __init__(self, engine: Engine, store: Store) -> None:
        """Start a sender. `store` does not wait long for a lock. The engine's does, so no notice is given twice."""
        self._store = store
        self._engine = engine
        self._turns = new_turns(engine, "give the notices of")

    def sweep(self) -> bool:
        """Deliver a batch of each run's notices that are due. Return whether more work is waiting."""
        engine, turns, given = self._engine, self._turns, 0
        due = self._store.backend.with_notices(BATCH, turns.skipped())
        for run_id in due:
            with turns.working_on(run_id):
                notices = self._store.take_notices(run_id, BATCH, engine.settings.grace)
                given += outbox.send_notices(engine, run_id, notices, on_failure=partial(turns.set_aside, run_id))
        turns.end_batch(due, was_full=len(due) == BATCH, has_moved=bool(given))
        return turns.has_more or given >= BATCH

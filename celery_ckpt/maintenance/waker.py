"""Looks at each semaphore when it is due: a rate has its next start, or a slot may have been left unused."""

from celery_ckpt.engine import outbox, slots
from celery_ckpt.engine.core import Engine, new_turns

BATCH = 100
# How soon a worker whose tasks have rates hears of the first link that one has blocked.
_RATE_POLL = 0.1


class Waker:
    """The work of the waker thread. It is apart from the sweeper because rates need a finer clock."""

    def __init__(self, engine: Engine, *, has_rates: bool) -> None:
        self._engine = engine
        self._turns = new_turns(engine, "wake the waiters for the key of")
        self._longest = min(_RATE_POLL, engine.settings.sweep_interval) if has_rates else engine.settings.sweep_interval
        self.pause = self._longest  # until the next sweep

    def sweep(self) -> bool:
        """Look at the semaphores that are due. Return whether there were any."""
        engine, turns = self._engine, self._turns
        self.pause = engine.settings.sweep_interval  # if the store is away
        skipped = turns.skipped()
        found = [one for one in engine.store.backend.next_semaphores(BATCH + len(skipped)) if one[0] not in skipped]
        self.pause = min([self._longest, *(due_in for _, due_in in found)])
        for key, due_in in found:
            if due_in <= 0:
                with turns.working_on(key):
                    outbox.pass_on(engine, slots.sweep(engine, key))
        return self.pause <= 0

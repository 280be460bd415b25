"""Implements the fast path, which makes a claim, a boundary's write or a commit in one round trip.

It runs the same function from `transactions.py` as a whole transaction does, but on a cached read. The backend applies
the writes only if the rows are unchanged. A whole transaction decides every refusal, and all that the cache lacks.
"""

import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from celery_ckpt.store.backend import Backend, LinkKey, Shortcut
from celery_ckpt.store.draft import Draft, OutOfSight, Sight
from celery_ckpt.store.view import RunView

T = TypeVar("T")

# How long the store's time is carried forward on this machine's clock.
MAX_AGE = 0.1
# A sight this young is as good as a read: the answer to that would be as old by the time it was acted on.
CURRENT_FOR = 0.001
# How many links are read ahead by a process that is running one after another.
AHEAD = 16
MAX_SIGHTS = 100


class _NotApplied(OutOfSight):
    pass


class Quick:
    """The fast path's cache of runs, and its one way to write."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # A thread takes a sight out while it works with it.
        self._sights: OrderedDict[LinkKey, Sight] = OrderedDict()

    def change(self, run_id: str, link: str, work: Callable[[RunView], T], ahead: int = 1) -> T:
        """Do `work` on a run, as `Backend.on_run` does. It must be safe to repeat once it has been written."""
        if shortcut := self._backend.shortcut():
            known = self._sights.pop((run_id, link), None)
            if known and time.monotonic() - known.asked_at < MAX_AGE:
                with suppress(OutOfSight):
                    return self._drafted(shortcut, known, work)
            else:
                known = None
            # Twice, because a heartbeat or the note that its message was sent may have touched the link meanwhile.
            for _ in range(2):
                if (sight := self.glance(run_id, link, AHEAD if known else ahead)) is None:
                    break
                try:
                    return self._drafted(shortcut, sight, work)
                except OutOfSight as problem:
                    if not isinstance(problem, _NotApplied) or sight.record.tally["STARTED"] > 1:
                        break
        return self._backend.on_run(run_id, work, write=True, first=[link])

    def glance(self, run_id: str, link: str = "", ahead: int = 0) -> Sight | None:
        """Read a run, a link and those that follow it in one round trip. Return None if the fast path cannot."""
        asked_at, shortcut = time.monotonic(), self._backend.shortcut()
        sight = shortcut.glance(run_id, link, ahead) if shortcut else None
        if sight is None or sight.record.pruned or sight.record.needs_newer_release:
            return None
        sight.asked_at, sight.answered_at = asked_at, time.monotonic()
        return sight

    def current(self, run_id: str, link: str) -> Sight | None:
        """Return the cached run if it is under 1 ms old."""
        sight = self._sights.get((run_id, link))
        return sight if sight and time.monotonic() - sight.answered_at < CURRENT_FOR else None

    def forget(self) -> None:
        """Empty the cache."""
        self._sights = OrderedDict()

    def _drafted(self, shortcut: Shortcut, sight: Sight, work: Callable[[RunView], T]) -> T:
        draft = Draft(sight)
        result = work(draft)
        if not draft.saved:
            raise OutOfSight  # only a write checks the sight, so a refusal that was worked out from it proves nothing
        asked_at = time.monotonic()
        if (now := shortcut.apply(draft)) is None:
            raise _NotApplied
        sight = draft.applied()
        sight.now, sight.asked_at, sight.answered_at = now, asked_at, time.monotonic()
        going = [name for name, link in draft.saved.items() if link.state in ("QUEUED", "STARTED")]
        if len(going) == 1:
            sights = self._sights
            sights[sight.record.id, going[0]] = sight
            if len(sights) > MAX_SIGHTS:
                with suppress(KeyError):
                    sights.popitem(last=False)
        return result

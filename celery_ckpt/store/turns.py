"""Decides which runs a sweep passes over, so that a wide or a sick run holds up no other."""

import logging
import math
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from celery_ckpt.errors import CheckpointError, StoreRefused, StoreUnavailable, UnknownRun
from celery_ckpt.store.backend import Locked

log = logging.getLogger("celery_ckpt")

# A round ends after so many runs, since a query names each that it skips.
_MAX_ROUND = 1000
_MAX_SET_ASIDE = 10_000


class Turns:
    """One sweep's memory. Each run gets one batch in a round, and one that fails is set aside with a back-off."""

    def __init__(self, what: str = "sweep", first_wait: float = 1.0, longest_wait: float = 60.0) -> None:
        """Start with no memory. `what` is the sweep's verb, for the log."""
        self._what = what
        self._first_wait, self._longest_wait = first_wait, longest_wait
        self._served: set[str] = set()
        self._round_has_moved = False
        self._set_aside: dict[str, tuple[float, float]] = {}  # until when, and for how long
        self.has_more = False  # the next batch should come at once

    def skipped(self) -> list[str]:
        """Return the ids of the runs that the next batch leaves out."""
        waiting = list(filter(self.is_set_aside, self._set_aside))
        return sorted({*self._served, *waiting[:_MAX_SET_ASIDE]})

    def is_set_aside(self, run_id: str) -> bool:
        """Return whether a run's back-off has yet to pass."""
        return time.monotonic() < self._set_aside.get(run_id, (-math.inf,))[0]

    def end_batch(self, run_ids: Collection[str], *, was_full: bool, has_moved: bool) -> None:
        """Note whose turn a batch was. Others come first after a full one, and a short one ends the round."""
        self._round_has_moved |= has_moved
        if was_full and len(self._served) < _MAX_ROUND:
            self._served.update(run_ids)
            self.has_more = True
        else:
            self.has_more = bool(self._served) and self._round_has_moved
            self._served, self._round_has_moved = set(), False

    @contextmanager
    def working_on(self, run_id: str) -> Iterator[None]:
        """Set the run aside if the block fails. Only an outage of the whole store is raised."""
        try:
            yield
        except UnknownRun:
            pass
        except (Locked, StoreRefused) as error:
            self.set_aside(run_id, error)
        except StoreUnavailable:
            raise
        except Exception as error:
            self.set_aside(run_id, error, is_unexpected=not isinstance(error, CheckpointError))

    def set_aside(self, run_id: str, why: object, *, is_unexpected: bool = False) -> None:
        """Leave a run out for twice as long as the last time. Only the first time is logged."""
        now = time.monotonic()
        # One that has not failed again for so long has been mended, or is gone. A new dict, as threads may share this.
        known = {run: wait for run, wait in self._set_aside.items() if now < wait[0] + self._longest_wait}
        if run_id not in known:
            log.error("Cannot %s run %r, and will try again: %s", self._what, run_id, why, exc_info=is_unexpected)
        wait = min(2 * known[run_id][1], self._longest_wait) if run_id in known else self._first_wait
        self._set_aside = known | {run_id: (now + wait, wait)}

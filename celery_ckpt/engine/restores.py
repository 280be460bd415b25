"""Notices a store that has lost writes which it had acknowledged, and marks it as restored."""

import logging
import os
import random
import select
from contextlib import suppress
from itertools import zip_longest
from typing import NamedTuple

from pydantic_core import from_json, to_json

from celery_ckpt.errors import RunDamaged, RunPruned, UnknownRun
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.records import RunRecord
from celery_ckpt.store.backend import PULSE_SLOTS
from celery_ckpt.store.store import Store

log = logging.getLogger("celery_ckpt")

# A store loses its last writes, and takes longer than this to come back. So only the last before each pause is checked.
_PAUSE = 0.1
_CLOCK_STEP = 1e-4


class Write(NamedTuple):
    """A write that the store has acknowledged, with enough to look for it again."""

    at: float
    kind: str  # "revision", or the state of an effect
    run: str
    created_at: float
    named: bool
    revision: int
    effect: tuple[str, str] | None


class RestoreWatch:
    """One worker's memory of what the store has acknowledged.

    Each heartbeat's pulse stands for all that came before it. The pool reports later writes through a pipe.
    """

    def __init__(self, who: str) -> None:
        self._who = who
        self._slot = random.SystemRandom().randrange(PULSE_SLOTS)
        self._pulsed_at = 0.0
        self._pipe: tuple[int, int] | None = None
        self._unchecked: list[Write] = []

    def open(self) -> None:
        """Start listening. A worker calls this before it forks its pool."""
        self._pipe = self._pipe or os.pipe()
        for end in self._pipe:
            os.set_blocking(end, False)

    def remember(self, run: RunRecord, effect: Boundary | None = None) -> None:
        """Remember the write that made this revision of the run, or that stored this effect."""
        if self._pipe:
            at, kind, key = (effect.at, effect.state, effect.key) if effect else (run.updated_at, "revision", None)
            write = Write(at, kind, run.id, run.created_at, run.named, run.revision, key)
            line = to_json(write) + b"\n"
            # A longer one could mix with another child's. What does not fit is left to the pulse.
            if len(line) <= select.PIPE_BUF:
                with suppress(BlockingIOError):
                    os.write(self._pipe[1], line)

    def beat(self, store: Store) -> None:
        """Write a pulse, and mark the store if the last one or a write since then is gone."""
        self._unchecked += self._reported()
        while (at := store.backend.pulse(self._slot, self._pulsed_at)) is None:
            self._mark(store, self._pulsed_at)
            self._pulsed_at = 0.0
        self._pulsed_at = at
        if lost := [write.at for write in _last_before_pauses(self._unchecked) if _is_lost(store, write)]:
            self._mark(store, max(lost))
        self._unchecked = []

    def check(self, store: Store) -> None:
        """Mark the store if the last pulse is gone. A sweeper calls this before it sends what may have run."""
        last = self._pulsed_at
        if store.backend.pulsed_at(self._slot) < last:
            self._mark(store, last)

    def _reported(self) -> list[Write]:
        text = b""
        with suppress(BlockingIOError):
            while self._pipe:
                text += os.read(self._pipe[0], 1 << 16)
        return [Write(*from_json(line)) for line in text.splitlines()]

    def _mark(self, store: Store, lost_at: float) -> None:
        store.mark_restored(self._who, lost_at)
        log.error(
            "The store has gone back: it has lost writes that it acknowledged to this worker. It is marked as "
            "restored, so unfinished runs ask or park before they pay. When you have checked them, run: "
            "celery -A app ckpt db restored --clear"
        )


def _last_before_pauses(writes: list[Write]) -> list[Write]:
    """Pick the last write of each kind before each pause. A result may be stored over its lost intent."""
    ordered = sorted(writes, key=lambda write: (write.kind, write.at))
    return [
        write
        for write, following in zip_longest(ordered, ordered[1:])
        if following is None or following.kind != write.kind or following.at - write.at > _PAUSE
    ]


def _is_lost(store: Store, write: Write) -> bool:
    try:
        if write.effect:
            key = (write.effect[0], write.effect[1])
            stored = store.boundaries(write.run, [key]).get(key)
            is_kept = stored is not None and stored.at > write.at - _CLOCK_STEP
        else:
            events = store.history(write.run, range(write.revision, write.revision + 1))
            is_kept = any(abs(event.at - write.at) < _CLOCK_STEP for event in events)
        # An id that is not the caller's own may have been pruned, and then used again.
        return not is_kept and (write.named or store.run_record(write.run).created_at == write.created_at)
    except RunDamaged:
        return False
    except UnknownRun as error:
        return write.named and not isinstance(error, RunPruned)

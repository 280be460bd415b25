"""Blocks a thread until a run ends or stops, for `get()`."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from celery_ckpt.adapter.result import RunResult, read_run_result
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import StoreUnavailable
from celery_ckpt.model.records import RunRecord
from celery_ckpt.store.listener import channel_of, is_announced

_LONGEST_PAUSE = 60.0


def wait_for_end(
    engine: Engine, run: RunRecord, deadline: float, interval: float, before_pause: Callable[[], None], *, listens: bool
) -> RunResult:
    """Return a live run's result, or at the `deadline` the run as it then is.

    While the store would announce its end, it is read only every `interval` seconds. Otherwise it is polled faster.
    """
    began, found, listener = time.monotonic(), RunResult(run), engine.store.listener
    listens = listens and is_announced(run) and not engine.publisher.eager
    with listener.waiting_for(channel_of(engine.store.identity(), run.id)) if listens else nullcontext() as waiter:
        sleep = partial(listener.wait, waiter) if waiter else time.sleep
        while found.run.is_live:
            before_pause()
            if (left := deadline - time.monotonic()) <= 0:
                break
            pause = interval if waiter and waiter.is_subscribed else _pause(time.monotonic() - began, run, found.run)
            sleep(min(pause, interval, left, _LONGEST_PAUSE))
            try:
                engine.publisher.run_eagerly(run.id)
                found = read_run_result(engine.store, engine.codec, run.id)
            except StoreUnavailable:
                # The store answered at first, so this is an outage, which the run outlasts too.
                if time.monotonic() >= deadline:
                    raise
    return found


def _pause(waited: float, first: RunRecord, latest: RunRecord) -> float:
    """Return how long to wait before the next poll. It is short only when the run may be about to end."""
    pace = waited / max(1, latest.tally["SUCCESS"] - first.tally["SUCCESS"])
    return max(0.002, waited / 32, min(waited, pace * latest.tally["PENDING"] / 2))

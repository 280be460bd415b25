"""The benchmarks' app, with the CPU time of each stage of a link added up over a worker's children."""

import time
from collections.abc import Callable
from functools import wraps
from multiprocessing import RawArray
from typing import Any

from celery import Celery
from celery.backends.base import Backend
from celery.signals import worker_process_init

from benchmarks.apps import app
from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.store.sql.dialects.postgres import Postgres
from celery_ckpt.worker import executor
from celery_ckpt.worker.execution import Execution

STAGES = {
    "Celery sends the next message": (Celery, "send_task"),
    "Celery stores the result": (Backend, "mark_as_done"),
    "the driver and its pool": (Postgres, "call"),
    "the claim: its request and its records": (executor, "claim"),
    "decoding arguments": (executor, "prepare"),
    "the body, and encoding its result": (Execution, "call"),
    "the commit: its request and its records": (Attempt, "commit"),
    "building the message, and ending the run": (Attempt, "publish"),
}
_seconds = RawArray("d", len(STAGES))
_inner = [0.0]


def _timed(place: int, work: Callable[..., Any]) -> Callable[..., Any]:
    """Time that is spent in another stage counts only there."""

    @wraps(work)
    def timed(*args: Any, **kwargs: Any) -> Any:
        began = time.thread_time()
        _inner.append(0.0)
        try:
            return work(*args, **kwargs)
        finally:
            spent = time.thread_time() - began
            _seconds[place] += spent - _inner.pop()
            _inner[-1] += spent

    return timed


@worker_process_init.connect
def time_stages(**_: Any) -> None:
    for place, (owner, name) in enumerate(STAGES.values()):
        setattr(owner, name, _timed(place, getattr(owner, name)))


@app.task(name="stages")
def stages() -> dict[str, float]:
    return dict(zip(STAGES, _seconds, strict=True))

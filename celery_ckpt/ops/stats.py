"""What checkpoints cost, by task."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.errors import UnknownRun
from celery_ckpt.ops.queries import Filter, each_run


@dataclass
class TaskStats:
    task: str = ""
    links: int = 0
    bytes_stored: int = 0
    work_seconds: float = 0.0
    checkpoint_seconds: float = 0.0
    costs_more_than_it_protects: bool = False


def task_stats(app: Any, wanted: Filter, runs: int) -> list[TaskStats]:
    """Over the newest `runs` that match, with the most bytes first."""
    engine = engine_of(app)
    by_task: dict[str, TaskStats] = defaultdict(TaskStats)
    for run in islice(each_run(engine, wanted), runs):
        with suppress(UnknownRun):
            for link in engine.store.read(run.id).links:
                if link.checkpoint_seconds and link.kind != "plain":
                    stats = by_task[link.task]
                    stats.links += 1
                    stats.bytes_stored += link.stored_bytes
                    stats.work_seconds += link.work_seconds
                    stats.checkpoint_seconds += link.checkpoint_seconds
    for task, stats in by_task.items():
        stats.task, stats.costs_more_than_it_protects = task, stats.checkpoint_seconds > stats.work_seconds
    return sorted(by_task.values(), key=lambda stats: -stats.bytes_stored)

"""Reads Prometheus metrics and per-task costs from the store. One process can serve them for all workers."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

from celery import Celery

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.protocols import App
from celery_ckpt.engine.core import Engine
from celery_ckpt.engine.deadlines import OVERDUE
from celery_ckpt.errors import InvalidSetting, RunDamaged, UnknownRun
from celery_ckpt.model.states import RUN_STATES, RunState
from celery_ckpt.ops.queries import UNFINISHED, Filter, each_run, is_overdue, stuck_since

if TYPE_CHECKING:
    from prometheus_client.core import Metric

_SAMPLE_RUNS, _SAMPLE_SIZE, _LIVE_RUNS, _SEARCHED_RUNS = 20, 200, 50, 5000


class MetricsCollector:
    """A Prometheus collector of an app's runs, which reads the store at each scrape.

    prometheus_client.REGISTRY.register(MetricsCollector(app))
    """

    def __init__(self, app: Celery) -> None:
        self._app = app

    def describe(self) -> list["Metric"]:
        """Return no metrics, so that registering the collector does not need the store."""
        return []

    def collect(self) -> Iterator["Metric"]:
        """Yield the current metrics."""
        from prometheus_client.core import Metric

        engine = engine_of(self._app)
        counts = engine.store.backend.counts()
        # A scrape that sets its own `namespace`, as on Kubernetes, renames ours.
        ours = dict.fromkeys(("namespace", "ckpt_namespace"), engine.settings.namespace)

        def family(kind: str, name: str, meaning: str, label: str | None, values: dict[str, float]) -> Metric:
            made = Metric(f"celery_ckpt_{name}", meaning, kind)
            for key, value in values.items():
                sample = f"{made.name}_total" if kind == "counter" else made.name
                made.add_sample(sample, ours | {label: key} if label else ours, value)
            return made

        by_state: dict[str, float] = {state: counts.get(state, 0) for state in RUN_STATES}
        crashes: dict[str, float] = {"requeued": counts.get("recoveries", 0), "stopped": counts.get("unrecovered", 0)}
        stuck: dict[str, float] = {state: _oldest_stuck(engine, state) for state in ("STARTED", "PARKED", "FAILURE")}
        yield family("gauge", "runs", "Runs in the store.", "state", by_state)
        yield family("gauge", "oldest_stuck_run_seconds", "For how long; 0 if none.", "state", stuck)
        restored = {"": float(engine.store.backend.restore_mark().is_set)}
        yield family("gauge", "store_restored", "1 while it has the mark.", None, restored)
        # A store in which no deadline has ever passed is spared the search.
        overdue: dict[str, float] = {
            state: _count_overdue(engine, state) if counts.get(OVERDUE) else 0.0 for state in UNFINISHED
        }
        yield family("gauge", "overdue_runs", "Unfinished runs past their deadline.", "state", overdue)
        yield family("counter", "recoveries", "Attempts that vanished.", "outcome", crashes)
        yield family("summary", "checkpoint_seconds", "For an attempt, in recent runs.", "quantile", _latency(engine))


def exposition(app: App) -> bytes:
    """Return the metrics in Prometheus's text format."""
    try:
        from prometheus_client import CollectorRegistry, generate_latest
    except ImportError:
        raise InvalidSetting("Metrics need celery_ckpt's `metrics` extra, or: pip install prometheus-client") from None
    registry = CollectorRegistry()
    registry.register(MetricsCollector(app))
    return generate_latest(registry)


@dataclass
class TaskStats:
    """What one task's checkpoints have cost, beside its work."""

    task: str = ""
    links: int = 0
    bytes_stored: int = 0
    work_seconds: float = 0.0
    checkpoint_seconds: float = 0.0
    costs_more_than_it_protects: bool = False


def task_stats(app: App, wanted: Filter, runs: int) -> list[TaskStats]:
    """Sum each task's costs over the newest `runs` that match. The task with the most bytes comes first."""
    engine = engine_of(app)
    by_task: dict[str, TaskStats] = defaultdict(TaskStats)
    for run in islice(each_run(engine, wanted), runs):
        with suppress(UnknownRun, RunDamaged):
            for link in engine.store.read(run.id).links:
                if link.cost.checkpoint_seconds and link.plan.kind != "plain":
                    stats = by_task[link.plan.task]
                    stats.links += 1
                    stats.bytes_stored += link.cost.stored_bytes
                    stats.work_seconds += link.cost.work_seconds
                    stats.checkpoint_seconds += link.cost.checkpoint_seconds
    for task, stats in by_task.items():
        stats.task, stats.costs_more_than_it_protects = task, stats.checkpoint_seconds > stats.work_seconds
    return sorted(by_task.values(), key=lambda stats: -stats.bytes_stored)


def percentiles(values: list[float]) -> dict[str, float]:
    """Return the median and the 99th percentile, under "0.5" and "0.99", or nothing for no values."""
    ordered = sorted(values)
    return {str(share): ordered[int(share * len(ordered))] for share in (0.5, 0.99) if ordered}


def _oldest_stuck(engine: Engine, state: RunState) -> float:
    now = engine.store.backend.now()
    oldest = now
    for run in engine.store.runs(state, _LIVE_RUNS, oldest_first=True):
        with suppress(UnknownRun, RunDamaged):
            oldest = min(oldest, stuck_since(engine, run, now) or now)
    return now - oldest


def _count_overdue(engine: Engine, state: RunState) -> float:
    now = engine.store.backend.now()
    return sum(is_overdue(run, now) for run in engine.store.runs(state, _SEARCHED_RUNS))


def _latency(engine: Engine) -> dict[str, float]:
    seconds: list[float] = []
    for run in engine.store.runs(None, _SAMPLE_RUNS):
        with suppress(UnknownRun, RunDamaged):
            links = engine.store.read(run.id).links if run.size <= _SAMPLE_SIZE else ()
            seconds += [link.cost.checkpoint_seconds / link.attempts for link in links if link.cost.checkpoint_seconds]
    return percentiles(seconds)

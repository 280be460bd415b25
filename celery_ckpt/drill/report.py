"""Works out what a drill found. Repeats and latencies come from its workers' log, not from the store."""

from dataclasses import dataclass
from typing import NamedTuple

from celery_ckpt.engine.core import Engine
from celery_ckpt.ops.metrics import percentiles
from celery_ckpt.ops.status import reason_of


class LogLine(NamedTuple):
    """One thing that happened in a drill's worker: a fault point, a kill, or the end of an attempt."""

    at: float
    what: str
    run_id: str
    link: str
    boundary: str | None


EventLog = list[LogLine]
_COMMITS = ("committed", "replaced")


@dataclass
class Report:
    """A drill's figures. docs/how-to/testing.md describes each."""

    runs: int
    kills: int
    interrupted: int
    resumed_share: float | None
    committed_repeated: int
    duplicate_effects: int | None
    checkpoint_latency_ms: dict[str, float | None]
    oldest_resumable_seconds: float | None
    kill_to_resume_seconds: dict[str, float | None]
    unfinished: list[dict[str, object]]


def report(engine: Engine, ids: list[str], log: EventLog) -> Report:
    """Work out a drill's report from its runs and its workers' log."""
    snapshots = {run_id: engine.store.read(run_id) for run_id in ids}
    finished = {run_id for run_id in ids if snapshots[run_id].run.state in ("SUCCESS", "IGNORED")}
    crashed = {run_id for run_id in ids if any(event.action == "crashed" for event in engine.store.history(run_id))}
    interrupted = crashed | ({line.run_id for line in log if line.what == "killed"} & set(ids))
    renewable = {(run_id, link.name) for run_id in ids for link in snapshots[run_id].links if link.result.renewable}
    delays, ages = _resumptions(log)
    return Report(
        runs=len(ids),
        kills=sum(line.what == "killed" for line in log),
        interrupted=len(interrupted),
        resumed_share=len(interrupted & finished) / len(interrupted) if interrupted else None,
        committed_repeated=_repeats([line for line in log if (line.run_id, line.link) not in renewable]),
        duplicate_effects=None,
        checkpoint_latency_ms=_median_and_p99([1000 * seconds for seconds in _latencies(log)]),
        oldest_resumable_seconds=round(max(ages), 3) if ages else None,
        kill_to_resume_seconds=_median_and_p99(delays),
        unfinished=[
            {"index": index, "state": snapshots[run_id].run.state, "reason": reason_of(engine, snapshots[run_id])}
            for index, run_id in enumerate(ids)
            if run_id not in finished
        ],
    )


def _repeats(log: EventLog) -> int:
    worked, done, repeats = set(), set(), 0
    for _, what, *place in log:
        key = tuple(place)
        if what in ("after_body", "after_work"):
            repeats += key in done
            worked.add(key)
        elif what == "before_renewal":  # a step whose ttl has passed, or whose arguments have changed
            done.discard(key)
        elif what in (*_COMMITS, "after_record") and key in worked:
            done.add(key)
    return repeats


def _latencies(log: EventLog) -> list[float]:
    began, found = {}, []
    for at, what, *place in log:
        if what in ("after_body", "after_work"):
            began[tuple(place)] = at
        elif what == "after_claim":
            began = {key: at for key, at in began.items() if list(key[:2]) != place[:2]}
        elif what in (*_COMMITS, "after_record") and tuple(place) in began:
            found.append(at - began.pop(tuple(place)))
    return found


def _resumptions(log: EventLog) -> tuple[list[float], list[float]]:
    """Return, for each kill, how long its link took to start again, and its run's oldest checkpoint's age."""
    first: dict[str, float] = {}
    killed, delays, ages = {}, [], []
    for at, what, run_id, link, _ in log:
        if what in (*_COMMITS, "after_record"):
            first.setdefault(run_id, at)
        elif what == "killed":
            killed[run_id, link] = at
        elif what == "after_claim" and (run_id, link) in killed:
            delays.append(at - killed.pop((run_id, link)))
            ages += [at - first[run_id]] if run_id in first else []
    return delays, ages


def _median_and_p99(values: list[float]) -> dict[str, float | None]:
    found = percentiles(values)
    return {name: round(found[share], 3) if found else None for name, share in (("median", "0.5"), ("p99", "0.99"))}

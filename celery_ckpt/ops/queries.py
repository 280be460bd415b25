"""Lists and filters runs."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice, product, starmap

from celery_ckpt.adapter.apps import engine_of, publisher_of
from celery_ckpt.adapter.protocols import App
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import InvalidAction, RunDamaged, UnknownRun
from celery_ckpt.model.commands import Search
from celery_ckpt.model.graph import counted_links
from celery_ckpt.model.names import is_name
from celery_ckpt.model.records import Link, RunRecord, Snapshot, minute_of
from celery_ckpt.model.states import LINK_LISTINGS, RUN_STATES, LinkState, RunState
from celery_ckpt.model.tags import tag_term
from celery_ckpt.ops.causes import UNRESOLVED, failed_links
from celery_ckpt.ops.status import summary_of
from celery_ckpt.ops.views import RunSummary
from celery_ckpt.payload.failures import Failure

UNFINISHED: tuple[RunState, ...] = ("STARTED", "WAITING", "PARKED", "REVOKED", "FAILURE")
# In multiples of ckpt_resend_after.
STUCK_AFTER = 10
# A page reads no more links than this to show a run whole.
LARGE_RUN = 100


@dataclass(frozen=True, kw_only=True)
class Filter:
    """Which runs to pick. A run must match every field that is set."""

    states: tuple[RunState, ...] = ()
    task: str | None = None  # its whole name, or its last parts if no task has just that name
    exact_task: bool = False
    link: str | None = None
    at: str | None = None  # a link that the run has reached and not passed
    prefix: str | None = None
    older_than: float | None = None  # seconds since it was submitted
    newer_than: float | None = None
    stuck: bool = False
    tolerated: bool = False
    lone: bool | None = None
    tags: tuple[tuple[str, str], ...] = ()
    parent_run: str | None = None
    updated_within: float | None = None  # seconds
    error: str | None = None  # the id of a failed link's cause, or part of its error


def list_runs(app: App, wanted: Filter, *, limit: int = 50, after: str | None = None) -> list[RunSummary]:
    """Return a page of the runs that match, newest first. `after` is a summary's `cursor`."""
    engine = engine_of(app)
    found = islice(each_run(engine, wanted, after, min(limit + 2, 500)), limit)
    return [summary_of(run, _error_of(engine, run)) for run in found]


def _error_of(engine: Engine, run: RunRecord) -> str | None:
    """Return the error of a run's first failed link, or else of its first parked one."""
    stopped: tuple[LinkState, ...] = ("FAILURE", "PARKED")
    with suppress(UnknownRun, RunDamaged):
        for state in [state for state in stopped if run.tally[state]][:1]:
            for link in engine.store.sample(run.id, [state], 1).links:
                failure = Failure.decode(link.error, engine.codec)
                return failure.summary if state == "FAILURE" else failure.message.removeprefix(f"run {run.id!r}, ")
    return None


def summarize(app: App, run_id: str) -> RunSummary:
    """Return one run as a listing has it, even if it is damaged."""
    return summary_of(engine_of(app).store.run_record(run_id))


def each_run(engine: Engine, wanted: Filter, after: str | None = None, page: int = 200) -> Iterator[RunRecord]:
    """Yield the records of the runs that match, newest first."""
    if not all(
        is_name(text) for text in (wanted.task, wanted.link, wanted.at, wanted.prefix, wanted.parent_run) if text
    ):
        return
    now, cursor = engine.store.backend.now(), _cursor(after)
    states = wanted.states or (UNRESOLVED if wanted.error else UNFINISHED if wanted.stuck else ())
    failed = {one.run for one in failed_links(engine, states)[0] if one.matches(wanted.error)} if wanted.error else None

    def listing(state: RunState | None, task: str | None) -> Iterator[RunRecord]:
        searches = _by_time(_search_of(wanted)._replace(task=task), wanted, now)
        return chain.from_iterable(engine.store.each_run(state, one, cursor, page) for one in searches)

    listings = starmap(listing, product(dict.fromkeys(states or [None]), _tasks_named(engine, wanted)))
    merged = heapq.merge(*listings, key=lambda run: (run.created_at, run.id), reverse=True)
    for run_id, (run, *_) in groupby(() if failed == set() else merged, key=lambda run: run.id):
        if failed is not None and run_id not in failed:
            continue
        if wanted.updated_within is not None and run.updated_at < now - wanted.updated_within:
            continue
        if wanted.lone not in (None, run.delivery is not None) or (wanted.tolerated and not run.tolerated):
            continue
        with suppress(UnknownRun, RunDamaged):
            if (not wanted.at or _is_at(engine, run, wanted.at)) and (not wanted.stuck or is_stuck(engine, run, now)):
                yield run


def count_matches(engine: Engine, wanted: Filter) -> Counter[RunState]:
    """Count the runs in each state that have a filter's tags, task, prefix and parent."""
    backend, search, states = engine.store.backend, _search_of(wanted), wanted.states or RUN_STATES
    # The store keeps count of all its runs.
    found = backend.counts() if search == Search() else backend.count_runs(states, search)
    return +Counter({state: found.get(state, 0) for state in states})


def _tasks_named(engine: Engine, wanted: Filter) -> list[str | None]:
    """Return the whole names that a filter's task may stand for, among those that workers have or this app has."""
    if not wanted.task or wanted.exact_task:
        return [wanted.task or None]
    known = {*engine.store.tasks(), *publisher_of(engine).task_names()}
    return [wanted.task, *(name for name in known if name.endswith(f".{wanted.task}") and wanted.task not in known)]


def _search_of(wanted: Filter) -> Search:
    """Return what the store is to look for, times aside."""
    tags = tuple(tag_term(*pair) for pair in dict.fromkeys(wanted.tags))
    link = wanted.link or wanted.at or None
    return Search(wanted.prefix or "", wanted.task or None, link, tags=tags, parent=wanted.parent_run)


def _by_time(search: Search, wanted: Filter, now: float) -> Iterator[Search]:
    """Yield searches that together cover a filter's times, the one for the newest runs first."""
    since = 0.0 if wanted.newer_than is None else now - wanted.newer_than
    until = None if wanted.older_than is None else now - wanted.older_than
    if wanted.updated_within is None:
        yield search._replace(created_since=since or None, created_by=until)
        return
    # The runs stored since that minute began, and then the older ones that have changed since.
    minute = minute_of(max(0.0, now - wanted.updated_within))
    yield search._replace(created_since=max(since, 60.0 * minute), created_by=until)
    before = math.nextafter(60.0 * minute, -math.inf)
    yield search._replace(created_since=since, created_by=min(before, until or before), changed_since=minute)


def is_stuck(engine: Engine, run: RunRecord, now: float, *, sampled: bool = False) -> bool:
    """Return whether a run needs a person, is overdue, or has a link that no worker takes up."""
    return stuck_since(engine, run, now, sampled=sampled) is not None


def read_sampled(engine: Engine, run: RunRecord) -> Snapshot:
    """Return a snapshot of a run, with only the first few links in each state if it is large."""
    return engine.store.read(run.id) if run.size <= LARGE_RUN else engine.store.sample(run.id, LINK_LISTINGS, 5)


def stuck_since(engine: Engine, run: RunRecord, now: float, *, sampled: bool = False) -> float | None:
    """Return the time since which a run has been stuck, or None if it is not, or no link that is `sampled` shows it."""
    if run.damage:
        return None if run.cancelled else run.updated_at
    if is_overdue(run, now):
        return run.deadline
    if run.state != "STARTED":
        has_stopped = run.state != "REVOKED" and not run.has_ended and (run.tally["PARKED"] or run.tally["FAILURE"])
        return run.updated_at if has_stopped and run.state != "IGNORED" else None
    if now - run.created_at < engine.settings.lease and not (run.tally["PARKED"] or run.tally["FAILURE"]):
        return None
    try:
        snapshot = read_sampled(engine, run) if sampled else engine.store.read(run.id)
    except RunDamaged:
        return run.updated_at
    links = [
        link
        for link in counted_links(snapshot)
        if link.state in ("PARKED", "FAILURE") or is_stalled(engine, snapshot, link)
    ]
    return min((link.lease.until or max(link.finished_at or 0.0, link.due_at or 0.0) for link in links), default=None)


def is_overdue(run: RunRecord, now: float) -> bool:
    """Return whether a run is past its deadline, and has neither ended nor been cancelled by a person."""
    return run.is_overdue(now) and not run.has_ended and (not run.cancelled or run.on_deadline == "cancelled")


def is_stalled(engine: Engine, snapshot: Snapshot, link: Link) -> bool:
    """Return whether a link's lease has lapsed, or it has been queued for much longer than it should."""
    if link.state == "STARTED":
        return (link.lease.until or 0.0) < snapshot.now
    waited = snapshot.now - (link.due_at or 0.0)
    return link.state == "QUEUED" and not snapshot.run.halted and waited > STUCK_AFTER * engine.settings.resend_after


def counts(app: App) -> dict[str, int]:
    """Return the number of runs in each state, and the counts of crashes."""
    return engine_of(app).store.backend.counts()


def _is_at(engine: Engine, run: RunRecord, name: str) -> bool:
    return any(link.state not in ("PENDING", "SUCCESS") for link in engine.store.read(run.id, [name]).links)


def _cursor(text: str | None) -> tuple[float, str] | None:
    if not text:
        return None
    created_at, _, run_id = text.partition(":")
    with suppress(ValueError):
        if 0 <= float(created_at) < 1e11:
            return float(created_at), bytes.fromhex(run_id).decode()
    raise InvalidAction("That is no cursor. Use the `cursor` of the last run that was listed.")

"""Gathers what the command line and the dashboard show of a run beyond its status."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, islice

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.protocols import App
from celery_ckpt.errors import RunDamaged, UnknownRun
from celery_ckpt.model.names import validate_run_id
from celery_ckpt.model.states import LINK_LISTINGS, LIVE_STATES, LinkListing
from celery_ckpt.ops.pending import once_stored
from celery_ckpt.ops.queries import LARGE_RUN, is_stalled, is_stuck, read_sampled
from celery_ckpt.ops.status import entry_of, link_status, reason_of, status_of, summary_of, time_of
from celery_ckpt.ops.unmatched import Unmatched, unmatched_in
from celery_ckpt.ops.views import HistoryEntry, LinkStatus, RunStatus, RunSummary

_BREAKS = ("resume", "rewind", "rerun", "skip", "resolve", "accept_inputs", "crashed", "undo", "redo")
_RECENT_EVENTS = 250


@dataclass(frozen=True)
class RunDetails:
    """A run's status, history and graph. Unless it `is_whole`, they have only some of its links."""

    status: RunStatus
    summary: RunSummary
    is_whole: bool
    now: datetime
    history: list[HistoryEntry]  # its latest
    after: Mapping[str, tuple[str, ...]]  # the graph, with its joins, in reading order
    last_break: datetime | None  # when the run last went on after a break, if that is in `history`
    stalled: frozenset[str]
    unmatched: list[Unmatched]
    restored_at: datetime | None  # the mark of a restored store, if it covers this run
    is_live: bool  # it has no outcome yet

    def has_reused(self, link: LinkStatus) -> bool:
        """Return whether a link had committed when the run last went on after a break."""
        is_done = link.state == "SUCCESS" and not link.skipped
        return bool(is_done and link.finished_at and self.last_break and link.finished_at < self.last_break)


def run_details(app: App, run_id: str, *, sampled: bool = False, decrypts: bool = True) -> RunDetails:
    """Read a run's details. If it is large and `sampled`, the cost does not grow with it, unless members are unmatched.

    Their arguments are left out if they are encrypted, unless it `decrypts`.
    """
    engine = engine_of(app)
    run = once_stored(engine, validate_run_id(run_id), lambda: engine.store.read(run_id, ())).run
    snapshot = read_sampled(engine, run) if sampled else engine.store.read(run_id)
    is_whole = not sampled or run.size <= LARGE_RUN
    if not is_whole and any(link.unmatched and not link.committed for link in snapshot.links):
        snapshot, is_whole = engine.store.read(run_id), True
    run, mark = snapshot.run, engine.store.backend.restore_mark()
    events = engine.store.history(run_id, range(max(0, run.revision - _RECENT_EVENTS) + 1, run.revision + 1))
    return RunDetails(
        status=status_of(engine, snapshot),
        summary=summary_of(run),
        is_whole=is_whole,
        now=time_of(snapshot.now),
        history=[entry_of(engine, event) for event in events],
        after={link.name: link.plan.after for link in snapshot.links},
        last_break=max((time_of(event.at) for event in events if event.action in _BREAKS), default=None),
        stalled=frozenset(link.name for link in snapshot.links if is_stalled(engine, snapshot, link)),
        unmatched=unmatched_in(engine, snapshot, engine.codec if decrypts else engine.codec.without_keys),
        is_live=run.is_live,
        restored_at=time_of(mark.at) if mark.covers(run) and run.state != "SUCCESS" else None,
    )


def summary_of_run(app: App, run_id: str) -> RunSummary:
    """Return a run as a listing has it, without reading its links."""
    return summary_of(engine_of(app).store.read(validate_run_id(run_id), ()).run)


def page_of_links(
    app: App, run_id: str, listing: LinkListing | None, containing: str, offset: int, limit: int
) -> list[LinkStatus]:
    """Return some of the links whose names contain a text: of one listing, or of all with the most urgent first."""
    engine = engine_of(app)
    snapshot = engine.store.page_of_links(run_id, [listing] if listing else LINK_LISTINGS, containing, offset, limit)
    return [link_status(engine, snapshot, link) for link in snapshot.links]


def page_of_history(app: App, run_id: str, link: str | None, offset: int, limit: int) -> list[HistoryEntry]:
    """Return some of a link's history, or of the run's, newest first."""
    engine = engine_of(app)
    return [entry_of(engine, event) for event in engine.store.page_of_events(run_id, link, offset, limit)]


def child_runs(app: App, links: list[LinkStatus]) -> dict[str, RunSummary]:
    """Return by id the child runs that these links have sent."""
    ids = {link.child_run for link in links if link.child_run and link.attempts}
    return {run.id: summary_of(run) for run in engine_of(app).store.backend.records(ids)}


def needing_attention(app: App, limit: int) -> list[tuple[RunSummary, str | None]]:
    """Return runs with their reasons: the parked, and then those that are stuck on their way."""
    engine = engine_of(app)
    now = engine.store.backend.now()
    live = (run for state in LIVE_STATES for run in engine.store.runs(state, 5 * limit, oldest_first=True))
    stalled = (run for run in live if is_stuck(engine, run, now, sampled=True))
    found = []
    for run in islice(chain(engine.store.runs("PARKED", limit), stalled), limit):
        with suppress(UnknownRun, RunDamaged):
            found.append((summary_of(run), reason_of(engine, read_sampled(engine, run))))
    return found

"""Gathers what the command line and the dashboard show of a run beyond its status."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, islice

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.protocols import App
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import RunDamaged, UnknownRun, UnreadableValue
from celery_ckpt.model import actions
from celery_ckpt.model.boundaries import ALL_KINDS, KEPT_ON_REWIND, BoundaryKind
from celery_ckpt.model.names import clean_text, idempotency_key, validate_run_id
from celery_ckpt.model.states import LIVE_STATES
from celery_ckpt.ops.pending import once_stored
from celery_ckpt.ops.queries import Filter, each_run, is_stalled, is_stuck
from celery_ckpt.ops.run import Run
from celery_ckpt.ops.status import cursor_of, entry_of, reason_of, status_of, summary_of, time_of
from celery_ckpt.ops.unmatched import Unmatched, unmatched_in
from celery_ckpt.ops.views import HistoryEntry, LinkStatus, RunStatus, RunSummary
from celery_ckpt.payload.codec import headers_of

_BREAKS = ("resume", "rewind", "rerun", "skip", "resolve", "accept_inputs", "crashed", "undo", "redo")
_MAX_SHOWN = 64 * 1024
MAX_BOUNDARIES = 200


@dataclass(frozen=True)
class RunDetails:
    """A run's status, history and graph."""

    status: RunStatus
    now: datetime
    history: list[HistoryEntry]
    after: Mapping[str, tuple[str, ...]]  # the graph, with its joins, in reading order
    reused: frozenset[str]  # links that had committed when the run last went on after a break
    stalled: frozenset[str]
    unmatched: list[Unmatched]
    restored_at: datetime | None  # the mark of a restored store, if it covers this run
    is_live: bool  # it has no outcome yet


@dataclass(frozen=True)
class BoundaryStatus:
    """A boundary as an operator sees it. Only effects and atomic blocks have a `key`."""

    link: str
    name: str
    kind: str
    state: str
    key: str | None
    at: datetime


@dataclass(frozen=True)
class LinkDetails:
    """A link's values and boundaries."""

    texts: Mapping[str, str]  # its arguments and result, as text
    boundaries: list[BoundaryStatus]  # the newest
    counts: Mapping[str, int]


def acting_as(app: App, run_id: str, who: str) -> Run:
    """Return a `Run` whose actions go into history under another name than this process's user."""
    run = Run(run_id, app)
    run._actor = clean_text(who)
    return run


def hold_to(run: Run, revision: int) -> None:
    """Refuse the run's actions from here on if, since this revision, anything has happened to a link that they change.

    An action on the whole run counts too, such as a cancel. What other links have done does not.
    """
    run._shown = revision


def run_details(app: App, run_id: str) -> RunDetails:
    """Read a run's status, history and graph."""
    engine = engine_of(app)
    snapshot = once_stored(engine, validate_run_id(run_id), lambda: engine.store.read(run_id))
    events = engine.store.history(run_id, range(1, snapshot.run.revision + 1))
    last_break = max((event.at for event in events if event.action in _BREAKS), default=0.0)
    reused = (link for link in snapshot.links if link.committed and (link.finished_at or last_break) < last_break)
    mark = engine.store.backend.restore_mark()
    return RunDetails(
        status=status_of(engine, snapshot),
        now=time_of(snapshot.now),
        history=[entry_of(engine, event) for event in events],
        after={link.name: link.plan.after for link in snapshot.links},
        reused=frozenset(link.name for link in reused),
        stalled=frozenset(link.name for link in snapshot.links if is_stalled(engine, snapshot, link)),
        unmatched=unmatched_in(engine, snapshot),
        is_live=snapshot.run.is_live,
        restored_at=time_of(mark.at) if mark.covers(snapshot.run) and snapshot.run.state != "SUCCESS" else None,
    )


def effects_of(app: App, run_id: str) -> list[BoundaryStatus]:
    """Return a run's open effects and atomic blocks, and then its newest ones."""
    return _boundaries(engine_of(app), run_id, None, KEPT_ON_REWIND)[0]


def link_details(app: App, run_id: str, name: str) -> LinkDetails:
    """Read a link's arguments, result and boundaries, for display."""
    engine = engine_of(app)
    actions.find_link(engine.store.read(validate_run_id(run_id)), name)
    found = engine.store.small_values(run_id, [(name, "call"), (name, "retry"), (name, "result")], _MAX_SHOWN)
    labels = {"call": "Arguments", "retry": "Arguments of its retry", "result": "Result"}
    values = {label: _text(engine, found[name, kind]) for kind, label in labels.items() if (name, kind) in found}  # type: ignore[index]
    return LinkDetails(values, *_boundaries(engine, run_id, [name], ALL_KINDS))


def needing_attention(app: App, limit: int) -> list[tuple[RunSummary, str | None]]:
    """Return runs with their reasons: the parked, then those that are stuck on their way, then the failed."""
    engine = engine_of(app)
    now = engine.store.backend.now()
    live = (run for state in LIVE_STATES for run in engine.store.runs(state, 5 * limit, oldest_first=True))
    stalled = (run for run in live if is_stuck(engine, run, now))
    found = []
    with suppress(UnknownRun, RunDamaged):
        for run in islice(
            chain(engine.store.runs("PARKED", limit), stalled, engine.store.runs("FAILURE", limit)), limit
        ):
            found.append((summary_of(run), reason_of(engine, engine.store.read(run.id))))
    return found


def waiting_links(app: App, limit: int, after: str | None) -> tuple[list[tuple[RunStatus, LinkStatus]], str | None]:
    """Return the links that wait for a signal, from the newest runs on, and the cursor of the next page."""
    engine = engine_of(app)
    found: list[tuple[RunStatus, LinkStatus]] = []
    # A run with one link waiting may have another that runs, has failed or is parked.
    for run in each_run(engine, Filter(states=("WAITING", "STARTED", "PARKED", "FAILURE")), after):
        if run.tally["WAITING"]:
            with suppress(UnknownRun, RunDamaged):
                status = status_of(engine, engine.store.read(run.id))
                found += [(status, link) for link in status.links if link.awaits][:limit]
        if len(found) >= limit:
            return found, cursor_of(run)
    return found, None


def _boundaries(
    engine: Engine, run_id: str, links: Collection[str] | None, kinds: Collection[BoundaryKind]
) -> tuple[list[BoundaryStatus], Counter[str]]:
    listed = engine.store.list_boundaries(run_id, links, kinds)
    listed.sort(key=lambda one: (one.state == "open", one.at), reverse=True)
    shown = []
    for one in listed[:MAX_BOUNDARIES]:
        key = idempotency_key(engine.settings.namespace, run_id, one.link, one.name, one.generation)
        known_as = key if one.kind in KEPT_ON_REWIND else one.digest if one.kind == "send" else None
        shown.append(BoundaryStatus(one.link, one.name, one.kind, one.state, known_as, time_of(one.at)))
    return shown, Counter(one.kind for one in listed)


def _text(engine: Engine, stored: bytes | None) -> str:
    if stored is None or any(header.get("size", 0) > _MAX_SHOWN for header in headers_of(stored)):
        return "(too large to show)"
    try:
        text = repr(engine.codec.for_display.decode(stored))
    except UnreadableValue as error:
        return f"(not shown: {error})"
    return text

"""Lists the links that wait for a signal."""

from collections import defaultdict
from contextlib import suppress

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.protocols import App
from celery_ckpt.errors import RunDamaged, UnknownRun
from celery_ckpt.model.states import RunState
from celery_ckpt.ops.status import link_status, summary_of
from celery_ckpt.ops.views import LinkStatus, RunSummary

# A run with one link waiting may have another that runs, has stopped or has raised `Ignore`.
_STATES: tuple[RunState, ...] = ("WAITING", "STARTED", "PARKED", "FAILURE", "IGNORED")


def waiting_links(app: App, offset: int, limit: int) -> tuple[list[tuple[RunSummary, LinkStatus]], bool]:
    """Return a page of them with their runs, the latest to ask first, and whether more follow."""
    engine, by_run = engine_of(app), defaultdict(list)
    found: dict[tuple[str, str], tuple[RunSummary, LinkStatus]] = {}
    listed = engine.store.backend.stopped_links("awaiting", _STATES, offset + limit + 1)[offset:]
    for one in listed[:limit]:
        by_run[one.run].append(one.link)
    for run_id, names in by_run.items():
        with suppress(UnknownRun, RunDamaged):
            snapshot = engine.store.read(run_id, names)
            links = (link_status(engine, snapshot, link) for link in snapshot.links)
            found |= {(run_id, link.name): (summary_of(snapshot.run), link) for link in links if link.awaits}
    return [found[one[:2]] for one in listed[:limit] if one[:2] in found], len(listed) > limit

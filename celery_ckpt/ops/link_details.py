"""Reads a link's values and a run's boundaries for the dashboard. What is encrypted or large stays hidden."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.protocols import App
from celery_ckpt.engine.core import Engine, decode_result
from celery_ckpt.errors import InvalidAction, UnreadableValue
from celery_ckpt.model.boundaries import KEPT_ON_REWIND, Boundary
from celery_ckpt.model.commands import Inputs, Result
from celery_ckpt.model.graph import tasks_of
from celery_ckpt.model.names import idempotency_key, is_name, validate_run_id
from celery_ckpt.model.records import Link, Snapshot
from celery_ckpt.ops.status import link_status, summary_of, time_of
from celery_ckpt.ops.values import is_whole
from celery_ckpt.ops.views import LinkStatus, RunSummary
from celery_ckpt.payload.codec import headers_of

_MAX_SHOWN = 64 * 1024


@dataclass(frozen=True)
class Shown:
    """A user's value, or why it is `hidden`."""

    value: Any = None
    hidden: str | None = None


@dataclass(frozen=True)
class BoundaryStatus:
    """A boundary as an operator sees it. `key` is an effect's or a block's idempotency key, or a sent run's id."""

    link: str
    name: str
    kind: str
    state: str
    key: str | None
    began_at: datetime | None
    ended_at: datetime | None
    result: Shown | None


@dataclass(frozen=True)
class LinkDetails:
    """A link with its run, as they were at `now`."""

    run: RunSummary
    link: LinkStatus
    now: datetime
    values: dict[str, Shown]  # by what each is


def link_details(app: App, run_id: str, name: str) -> LinkDetails:
    """Read a link, what it is called with, and what it has returned."""
    engine = engine_of(app)
    snapshot, link = _read_link(engine, run_id, name)
    inputs, result = engine.store.values_of(run_id, link, _MAX_SHOWN)
    values = _inputs(engine, inputs)
    if link.result.dropped:
        values["Result"] = Shown(hidden="dropped, by ckpt_keep_result")
    elif link.committed or link.is_tolerated:
        values["Result"] = _shown(engine, result)
    return LinkDetails(summary_of(snapshot.run), link_status(engine, snapshot, link), time_of(snapshot.now), values)


def find_link(app: App, run_id: str, name: str) -> LinkStatus:
    """Return one link's status, without reading the others."""
    engine = engine_of(app)
    return link_status(engine, *_read_link(engine, run_id, name))


def page_of_boundaries(
    app: App, run_id: str, link: str | None, offset: int, limit: int, *, writes: bool
) -> list[BoundaryStatus]:
    """Return some of a link's boundaries, or of the run's: its effects, blocks and sends, or else the others.

    They are in the order of their names, or of their times if they are fewer than `limit` in all.
    """
    engine = engine_of(app)
    found = engine.store.page_of_boundaries(run_id, link, offset, limit, writes=writes, max_size=_MAX_SHOWN)
    if not offset and len(found) < limit:
        found.sort(key=lambda one: one.at)
    return [_boundary_status(engine, run_id, one) for one in found]


def _read_link(engine: Engine, run_id: str, name: str) -> tuple[Snapshot, Link]:
    snapshot = engine.store.read(validate_run_id(run_id), [name] if is_name(name) else [])
    for link in tasks_of(snapshot.links):
        return snapshot, link
    raise InvalidAction(f"It has no link named {name!r}. A rewind may have dropped it.", run_id=run_id)


def _inputs(engine: Engine, inputs: Inputs | None) -> dict[str, Shown]:
    """Return what the body gets: the results before it and then its own arguments, and any keywords."""
    call = _shown(engine, inputs.call if inputs else None)
    if inputs is None or call.hidden:
        return {"Input": call}
    before, (args, kwargs) = [_shown(engine, result) for result in inputs.results], call.value
    if hidden := next((one for one in before if one.hidden), None):
        values = {"Input from the link before": hidden, "Its own arguments": Shown(args)}
    else:
        values = {"Input": Shown([*(one.value for one in before), *args])}
    return values | ({"Keyword arguments": Shown(kwargs)} if kwargs else {})


def _boundary_status(engine: Engine, run_id: str, one: Boundary) -> BoundaryStatus:
    key = idempotency_key(engine.settings.namespace, run_id, one.link, one.name, one.generation)
    began_at = one.at if one.state == "open" else one.began_at
    has_result = one.state == "done" and one.kind in (*KEPT_ON_REWIND, "step", "wait", "signal")
    return BoundaryStatus(
        one.link,
        one.name,
        one.kind,
        one.state,
        key=key if one.kind in KEPT_ON_REWIND else one.digest if one.kind == "send" else None,
        began_at=time_of(began_at) if began_at else None,
        ended_at=None if one.state == "open" else time_of(one.at),
        result=_shown(engine, one.data) if has_result else None,
    )


def _shown(engine: Engine, stored: Result | None) -> Shown:
    headers = headers_of(stored or b"")
    if any("key" in header for header in headers):
        return Shown(hidden="encrypted")
    if stored is None or sum(header.get("size", 0) for header in headers) > _MAX_SHOWN:
        return Shown(hidden="too large to show")
    if not is_whole(stored):
        return Shown(hidden="not stored yet, or dropped")
    try:
        return Shown(decode_result(engine.codec.for_display, stored))
    except UnreadableValue as error:
        return Shown(hidden=f"not shown: {error}")

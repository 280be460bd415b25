"""Records to rows and back."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import sqlalchemy as sa

from celery_ckpt.model.records import PLAN_FIELDS, Event, Lane, Link, Notice, RunRecord
from celery_ckpt.model.states import LINK_STATES

_PART = 512 * 1024
_TALLY = {state: f"links_{state.lower()}" for state in LINK_STATES}
_RUN = [field.name for field in fields(RunRecord) if field.name != "tally"]
_LINK = [field.name for field in fields(Link)]
_PROGRESS = [name for name in _LINK if name not in PLAN_FIELDS]
_EVENT = [field.name for field in fields(Event)]


def run_row(run: RunRecord) -> dict[str, Any]:
    tally = {column: run.tally[state] for state, column in _TALLY.items()}
    return {name: getattr(run, name) for name in (*_RUN, "notice_at", "listing", "shelf", "shelved_at")} | tally


def run_of(row: sa.RowMapping) -> RunRecord:
    tally = {state: row[column] for state, column in _TALLY.items()}
    found = {name: row[name] for name in _RUN}
    found.update(continuations=tuple(row["continuations"]), notices=tuple(Notice(*notice) for notice in row["notices"]))
    return RunRecord(tally=tally, **found)


def link_row(link: Link) -> dict[str, Any]:
    return {name: getattr(link, name) for name in _LINK}


def progress_row(link: Link) -> dict[str, Any]:
    return {name: getattr(link, name) for name in _PROGRESS}


def link_of(row: sa.RowMapping) -> Link:
    found = {name: row[name] for name in _LINK}
    found.update(after=tuple(row["after"]), successors=tuple(row["successors"]))
    return Link(**found)


def event_row(event: Event) -> dict[str, Any]:
    return {name: getattr(event, name) for name in _EVENT}


def event_of(row: sa.RowMapping) -> Event:
    return Event(**{name: row[name] for name in _EVENT})


def lane_of(row: sa.RowMapping) -> Lane:
    return Lane(row["name"], row["mark"], row["probes"], row["probe_at"])


def parts(data: bytes | None) -> Iterator[dict[str, Any]]:
    """So that no statement meets MySQL's max_allowed_packet."""
    for part, start in enumerate(range(0, len(data or b"") or 1, _PART)):
        yield {"part": part, "data": data and data[start : start + _PART]}


def changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in after.items() if before[name] != value}

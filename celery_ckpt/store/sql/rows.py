"""Records to rows and back."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import sqlalchemy as sa

from celery_ckpt.model.copying import built, differences
from celery_ckpt.model.records import PLAN_FIELDS, Event, Lane, Link, Notice, RunRecord
from celery_ckpt.model.states import LINK_STATES

_PART = 512 * 1024
_TALLY = {state: f"links_{state.lower()}" for state in LINK_STATES}
_RUN = [field.name for field in fields(RunRecord) if field.name != "tally"]
_EVENT = [field.name for field in fields(Event)]
_LINK = [field.name for field in fields(Link)]


def run_row(run: RunRecord) -> dict[str, Any]:
    row = vars(run) | {"notice_at": run.notice_at, "listing": run.listing, "shelf": run.shelf}
    del row["tally"]
    return row | {column: run.tally[state] for state, column in _TALLY.items()} | {"shelved_at": run.shelved_at}


def run_of(row: Mapping[Any, Any]) -> RunRecord:
    found = {name: row[name] for name in _RUN}
    found.update(continuations=tuple(row["continuations"]), told=tuple(row["told"] or ()))
    found.update(notices=tuple(map(Notice.of, row["notices"])))
    return built(RunRecord, found | {"tally": {state: row[column] for state, column in _TALLY.items()}})


def count_changes(before: RunRecord, after: RunRecord) -> list[tuple[str, int]]:
    """Successful runs are too many to count when asked."""
    succeeded = (after.listing == "SUCCESS") - (before.listing == "SUCCESS")
    return [("SUCCESS", succeeded)] if succeeded else []


def progress_changes(before: Link, after: Link) -> dict[str, Any]:
    return {name: value for name, value in differences(vars(before), vars(after)).items() if name not in PLAN_FIELDS}


def link_of(row: Mapping[Any, Any]) -> Link:
    found = {name: row[name] for name in _LINK}
    found.update(after=tuple(row["after"]), successors=tuple(row["successors"]))
    return built(Link, found)


def event_of(row: sa.RowMapping) -> Event:
    return Event(**{name: row[name] for name in _EVENT})


def lane_of(row: sa.RowMapping) -> Lane:
    return Lane(row["name"], row["mark"], row["probes"], row["probe_at"])


def split_parts(data: bytes | None) -> Iterator[dict[str, Any]]:
    """So that no statement meets MySQL's max_allowed_packet."""
    for part, start in enumerate(range(0, len(data or b"") or 1, _PART)):
        yield {"part": part, "data": data and data[start : start + _PART]}

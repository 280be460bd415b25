"""Converts runs to SQL rows and back, and splits large values. Other records are stored just as `formats` has them."""

from collections.abc import Iterator

import sqlalchemy as sa

from celery_ckpt.model.formats import RUN, Row
from celery_ckpt.model.records import RunRecord
from celery_ckpt.model.states import LINK_STATES

_PART = 512 * 1024
_TALLY = {state: f"links_{state.lower()}" for state in LINK_STATES}


def run_row(run: RunRecord) -> Row:
    """Return a run's row: its fields, a column for each count of links, and the columns that are only indexed."""
    row = RUN.dump(run) | {column: run.tally[state] for state, column in _TALLY.items()}
    del row["tally"]
    return row | {"notice_at": run.notice_at, "listing": run.listing, "shelf": run.shelf, "shelved_at": run.shelved_at}


def run_of(row: Row | sa.RowMapping) -> RunRecord:
    """Build a run's record from its row."""
    return RUN.load({**row, "tally": {state: row[column] for state, column in _TALLY.items()}})


def count_changes(before: RunRecord, after: RunRecord) -> list[tuple[str, int]]:
    """Return how a change moves the count of successful runs, which are too many to count on demand."""
    succeeded = (after.listing == "SUCCESS") - (before.listing == "SUCCESS")
    return [("SUCCESS", succeeded)] if succeeded else []


def split_parts(data: bytes | None) -> Iterator[Row]:
    """Split a value into numbered parts, so that no statement meets MySQL's max_allowed_packet."""
    for part, start in enumerate(range(0, len(data or b"") or 1, _PART)):
        yield {"part": part, "data": data and data[start : start + _PART]}

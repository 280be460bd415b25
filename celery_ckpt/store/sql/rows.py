"""Converts runs to SQL rows and back, and splits large values. Other records are stored just as `formats` has them."""

from collections.abc import Iterator

import sqlalchemy as sa

from celery_ckpt.model.damage import loading, stand_in
from celery_ckpt.model.formats import DAMAGE, LINK, RUN, Row
from celery_ckpt.model.records import Link, RunRecord
from celery_ckpt.model.states import LINK_STATES

TIMERS = ("lease_until", "send_at", "sent_at", "resend_at")
_INDEXED = ("notice_at", "listing", "shelf", "shelved_at", "changed_minute")
_PART = 512 * 1024
TALLY = {state: f"links_{state.lower()}" for state in LINK_STATES}


def run_row(run: RunRecord) -> Row:
    """Return a run's row: its fields, a column for each count of links, and the columns that are only indexed."""
    row = RUN.dump(run) | {column: run.tally[state] for state, column in TALLY.items()}
    del row["tally"]
    return row | {name: getattr(run, name) for name in _INDEXED}


def run_of(row: Row | sa.RowMapping) -> RunRecord:
    """Build a run's record from its row, or a stand-in if that is damaged."""
    try:
        return RUN.load({**row, "tally": {state: row[column] for state, column in TALLY.items()}})
    except DAMAGE as error:
        return stand_in(row["id"], error, row["listing"], row["created_at"], row["format"])


def link_of(run_id: str, row: Row | sa.RowMapping) -> Link:
    """Build a link from its row, or raise `RunDamaged`."""
    with loading(run_id):
        return LINK.load(row)


def split_parts(data: bytes | None) -> Iterator[Row]:
    """Split a value into numbered parts, so that no statement meets MySQL's max_allowed_packet."""
    for part, start in enumerate(range(0, len(data or b"") or 1, _PART)):
        yield {"part": part, "data": data and data[start : start + _PART]}

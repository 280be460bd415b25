"""Defines a pending run: one that `within` has written to the app's database, and that is yet to be stored.

Its row commits or rolls back with the app's own rows. The row is a stored format.
"""

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from celery_ckpt.errors import UnreadableValue
from celery_ckpt.model.boundaries import AppDatabase
from celery_ckpt.model.commands import Plan, RunOptions, Submission
from celery_ckpt.model.formats import DAMAGE, EVENT, LINK, Field, Row, StoredForm, bytes_as_json, bytes_from_json
from celery_ckpt.model.records import FORMAT

PENDING_TABLE = "ckpt_pending_runs"


class PendingRow(NamedTuple):
    """A row of the table of pending runs."""

    id: str  # sorts by when it was written
    namespace: str  # a key, as no collation takes two of those for one
    run: str  # the run's key
    data: bytes


@dataclass(frozen=True, kw_only=True)
class PendingRun:
    """A submission, and the arguments of `engine.submit.submit` for it."""

    submission: Submission
    resume: bool
    compare: bool
    written_at: float  # by its sender's clock

    def encode(self) -> bytes:
        """Return a row's `data`."""
        row = _FORM.dump(self)
        row |= {"format": FORMAT, "links": [*map(LINK.dump, row["links"])], "event": EVENT.dump(row["event"])}
        # As pairs, since a link may have any name.
        row |= {name: list(row[name].items()) for name in ("calls", "continuations")}
        return zlib.compress(json.dumps(row, separators=(",", ":"), default=bytes_as_json).encode())

    @classmethod
    def decode(cls, data: bytes) -> "PendingRun":
        """Read a row's `data`. Raise `UnreadableValue` if it is damaged, or from a later format."""
        try:
            row: Row = json.loads(zlib.decompress(data), object_hook=bytes_from_json)
            if row["format"] > FORMAT:
                raise UnreadableValue(
                    f"It has format {row['format']} and this reads up to {FORMAT}. Upgrade celery_ckpt."
                )
            return _FORM.load(row)
        except (*DAMAGE, zlib.error):
            raise UnreadableValue(
                f"Its row of {PENDING_TABLE} is damaged. Send its run again, and delete it."
            ) from None


# What it leaves out is only for a lone task, a child run, a replan, or an override that its sender calls.
_FORM = StoredForm(
    PendingRun,
    resume="resume",
    compare="compare",
    written_at="written_at",
    submission=StoredForm(
        Submission,
        run_id="run_id",
        plan=StoredForm(
            Plan,
            links=Field("links", load=lambda rows: tuple(map(LINK.load, rows))),
            calls=Field("calls", load=dict),
            last="last",
            shares_errbacks="shares_errbacks",
        ),
        root_id="root_id",
        reply_to="reply_to",
        event=Field("event", load=EVENT.load),
        named="named",
        trace="trace",
        trace_state=Field("trace_state", None),
        retention="retention",
        context="context",
        continuations=Field("continuations", load=dict),
        parent_run="parent_run",
        trusted_since="trusted_since",
        options=StoredForm(
            RunOptions,
            tags="tags",
            exclusive="exclusive",
            undo_on_failure="undo_on_failure",
            deadline="deadline",
            cancel_on_deadline="cancel_on_deadline",
        ),
    ),
)


class PendingTable(Protocol):
    """The pending runs of one named database. Its errors are `StoreUnavailable`."""

    name: str

    def is_in_memory(self) -> bool:
        """Return whether only the caller's own connection can reach it, as in a test."""

    def create(self) -> None:
        """Create the table if it is missing, unless only the app's own migrations can."""

    def prepare(self) -> None:
        """Create the table if it is missing and that is allowed. Raise `InvalidSetting` if it stays missing."""

    def rows(self, namespace: str, limit: int, *, run: str | None = None, after: str = "") -> list[PendingRow]:
        """Return committed rows in the order of their ids, from `after` on. A missing table has none."""

    def delete(self, ids: Sequence[str]) -> None:
        """Delete rows."""


class AppTransaction(Protocol):
    """The caller's open transaction on a named database."""

    name: str

    def add(self, row: PendingRow, on_commit: Callable[[PendingTable], None]) -> None:
        """Insert a row. `on_commit` follows a commit that can be seen, though the row may not be in it."""


class AppDatabases(Protocol):
    """The ways to the app's own databases."""

    def open(self, using: object) -> AppDatabase:
        """Return the database that a block's `using` stands for."""

    def find(self, label: str) -> list[AppDatabase]:
        """Return every database that a block with this label may have committed in."""

    def erase_records(self, label: str, keys: Sequence[str]) -> None:
        """Delete atomic records from the databases with this label."""

    def pending_tables(self) -> list[PendingTable]:
        """Return each named database's table, unless it is in memory. Raise `InvalidSetting` for a bad name."""

    def transaction_of(self, within: object) -> AppTransaction:
        """Return the transaction that a user's `within` stands for."""

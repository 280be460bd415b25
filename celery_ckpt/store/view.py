"""Defines `RunView`, the reads and writes that a transaction can make on one run."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from celery_ckpt.model.boundaries import Boundary, BoundaryKey, BoundaryKind
from celery_ckpt.model.records import Event, Link, RunRecord, ValueKey


class RunView(Protocol):
    """One run inside a transaction. Reads see the transaction's own writes."""

    record: RunRecord

    def now(self) -> float:
        """Return the store's time."""

    def links(self, names: Collection[str] | None) -> list[Link]:
        """Return those of the named links that exist, or all links, in the order that they were added."""

    def names(self) -> list[str]:
        """Return the names of all links, in that order. Some may have been dropped if the run is `reshaped`."""

    def values(self, keys: Collection[ValueKey], limit: int | None = None) -> dict[ValueKey, bytes | None]:
        """Return those of the values that exist. One of more than `limit` bytes is given as None."""

    def boundaries(self, keys: Collection[BoundaryKey]) -> dict[BoundaryKey, Boundary]:
        """Return those of the boundaries that exist, with their data."""

    def list_boundaries(self, links: Collection[str] | None, kinds: Collection[BoundaryKind]) -> list[Boundary]:
        """Return boundaries without their data, in no order. This may cost as much as the run is large."""

    def save_boundaries(self, changed: Mapping[BoundaryKey, Boundary | None]) -> None:
        """Write boundaries. None drops one."""

    def task_id(self, link: str) -> str:
        """Return a link's current task id."""

    def events(self, revisions: range) -> list[Event]:
        """Return the events of these revisions, oldest first."""

    def ending_of(self, token: str) -> str | None:
        """Return the action of the event that ended the attempt with this fencing token, if it has ended."""

    def unblock(self, names: Sequence[str]) -> list[Link]:
        """Take one from each link's `blockers`. Return only those now at zero, since a wide join is costly to load."""

    def add_links(self, added: Sequence[Link]) -> None:
        """Add links, in the positions from the record's `size` on."""

    def save_link(self, before: Link, after: Link | None) -> None:
        """Write a link's state, never its plan. None drops the link."""

    def value_keys(self) -> list[ValueKey]:
        """Return the keys of all the run's values."""

    def add_values(self, added: Mapping[ValueKey, bytes]) -> None:
        """Store values under keys that have none."""

    def drop_values(self, keys: Collection[ValueKey]) -> None:
        """Delete those of the values that exist."""

    def save_run(self, after: RunRecord) -> None:
        """Write the run's record, and make it this view's `record`."""

    def log(self, event: Event, token: str | None = None) -> None:
        """Keep the event under the run's current revision."""

    def count(self, name: str, amount: int) -> None:
        """Add to one of the namespace's counters."""

    def log_all(self, history: Sequence[Event]) -> None:
        """Keep a whole history, from the first revision on."""

    def erase(self, tombstone: RunRecord | None) -> None:
        """Remove all of the run, and leave only this record, if any."""

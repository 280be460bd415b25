"""Defines `RunView`, the reads that can be made of one run."""

from collections.abc import Collection
from typing import Protocol

from celery_ckpt.model.boundaries import Boundary, BoundaryKey, BoundaryKind
from celery_ckpt.model.records import Event, Link, RunRecord, ValueKey
from celery_ckpt.model.states import LinkListing


class RunView(Protocol):
    """One run, to be read. A record that cannot be loaded raises `RunDamaged`."""

    record: RunRecord

    def now(self) -> float:
        """Return the store's time."""

    def latest_record(self) -> RunRecord:
        """Return a record that is no older than anything which the view has read."""

    def links(self, names: Collection[str] | None) -> list[Link]:
        """Return those of the named links that exist, or all links, in the order that they were added."""

    def names(self) -> list[str]:
        """Return the names of all links, in that order. Some may have been dropped if the run is `reshaped`."""

    def values(self, keys: Collection[ValueKey], limit: int | None = None) -> dict[ValueKey, bytes | None]:
        """Return those of the values that exist. One of more than `limit` bytes is given as None."""

    def boundaries(self, keys: Collection[BoundaryKey], limit: int | None = None) -> dict[BoundaryKey, Boundary]:
        """Return those of the boundaries that exist, with their data unless that is more than `limit` bytes."""

    def list_boundaries(self, links: Collection[str] | None, kinds: Collection[BoundaryKind]) -> list[Boundary]:
        """Return boundaries without their data, in no order. This may cost as much as the run is large."""

    def listed(self, listing: LinkListing, limit: int, *, last: bool = False) -> list[str]:
        """Return the names of the first links in a listing, or of the last. Joins are in none.

        This and the next two go by an index, so their cost does not grow with the run. They are only for display.
        """

    def boundary_keys(self, link: str | None, limit: int, *, writes: bool) -> list[BoundaryKey]:
        """Return in order the first keys of a link's boundaries, or the run's: of the `WRITES`, or else of the rest."""

    def events_of(self, link: str, offset: int, limit: int) -> list[Event]:
        """Return some of a link's events, newest first."""

    def fingerprinted(self) -> list[Link]:
        """Return the links that have a fingerprint of their inputs."""

    def task_id(self, link: str) -> str:
        """Return a link's current task id."""

    def events(self, revisions: range) -> list[Event]:
        """Return the events of these revisions, oldest first."""

    def ending_of(self, token: str) -> str | None:
        """Return the action of the event that ended the attempt with this fencing token, if it has ended."""

    def value_keys(self) -> list[ValueKey]:
        """Return the keys of all the run's values. The view must be of the `whole` run."""

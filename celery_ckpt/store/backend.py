"""What a kind of database must provide: records, atomic changes to them, and indexes by time.

A backend holds no rule about runs. It sees one namespace and takes its time from the server. A change is
durable when it returns, and `StoreUnavailable` means that it may or may not have happened. It writes to no run
that needs a newer release, and leaves those out of what it finds due.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeVar

from celery_ckpt.errors import RunPruned, UnknownRun
from celery_ckpt.model.boundaries import Boundary, BoundaryKey, BoundaryKind
from celery_ckpt.model.commands import Search
from celery_ckpt.model.records import FORMAT, Event, Lane, Link, Listing, RestoreMark, RunRecord, Shelf, ValueKey

if TYPE_CHECKING:
    from celery_ckpt.store.quick import Shortcut

T = TypeVar("T")

LinkKey = tuple[str, str]  # run id, link name
Timer = Literal["lease_until", "send_at"]
# Given a link's key, the link and the time: what it should become, or None to leave it.
LinkUpdate = Callable[[LinkKey, Link, float], Link | None]
PULSE_SLOTS = 1000


class NewerRun(UnknownRun):
    """The run needs a newer release. To this one's workers it is as good as absent."""


class Hazard(NamedTuple):
    text: str
    certain: bool = False  # it takes no crash for it to lose runs


class RunView(Protocol):
    """One run inside a transaction. Reads see the transaction's own writes."""

    record: RunRecord

    def now(self) -> float: ...

    def links(self, names: Collection[str] | None) -> list[Link]:
        """Those that exist of the named links, or all links, in the order that they were added."""

    def names(self) -> list[str]:
        """Of all links, in that order. Some may have been dropped if the run is `reshaped`."""

    def values(self, keys: Collection[ValueKey], limit: int | None = None) -> dict[ValueKey, bytes | None]:
        """Those that exist. One of more than `limit` bytes is None."""

    def boundaries(self, keys: Collection[BoundaryKey]) -> dict[BoundaryKey, Boundary]:
        """Those that exist, with their data."""

    def list_boundaries(self, links: Collection[str] | None, kinds: Collection[BoundaryKind]) -> list[Boundary]:
        """Without their data, and in no order. It may cost as much as the run is large."""

    def save_boundaries(self, changed: Mapping[BoundaryKey, Boundary | None]) -> None:
        """None drops one."""

    def task_id(self, link: str) -> str: ...

    def events(self, revisions: range) -> list[Event]: ...

    def ending_of(self, token: str) -> str | None:
        """The action of the event that was logged with this token."""

    def unblock(self, names: Sequence[str]) -> list[Link]:
        """Take one from each link's `blockers`. Returns only those at zero: a wide join is costly to load."""

    def add_links(self, added: Sequence[Link]) -> None:
        """In the positions from the record's `size` on."""

    def save_link(self, before: Link, after: Link | None) -> None:
        """Write its progress, never its plan. None drops it."""

    def value_keys(self) -> list[ValueKey]: ...

    def add_values(self, added: Mapping[ValueKey, bytes]) -> None: ...

    def drop_values(self, keys: Collection[ValueKey]) -> None: ...

    def save_run(self, after: RunRecord) -> None: ...

    def log(self, event: Event, token: str | None = None) -> None:
        """Keep the event under the run's current revision."""

    def count(self, name: str, amount: int) -> None: ...

    def log_all(self, history: Sequence[Event]) -> None:
        """Keep a whole history, from the first revision on."""

    def erase(self, tombstone: RunRecord | None) -> None:
        """Remove all of the run, and leave only this record, if any."""


class Backend(Protocol):
    def identity(self) -> str:
        """A random id, fixed when the store was created. The first call checks or migrates the schema."""

    def upgrade(self) -> str:
        """Bring the schema up to date whatever `ckpt_auto_migrate` says, and return its version."""

    def upgrade_script(self) -> str:
        """What `upgrade` would run, as SQL."""

    def close(self) -> None: ...

    def now(self) -> float: ...

    def pulse(self, slot: int, last: float) -> float | None:
        """Write a later time to the slot, and return it. None if the slot has gone back to before `last`.

        It stalls or fails whenever a renewal would. Slots are numbered from 0 to PULSE_SLOTS, and may be shared.
        """

    def pulsed_at(self, slot: int) -> float:
        """The slot's time, or 0."""

    def format_1_pulse(self) -> object:
        """Something that each heartbeat of a worker of format 1 changes."""

    def restore_mark(self) -> RestoreMark: ...

    def change_restore_mark(self, change: Callable[[RestoreMark, float], RestoreMark | None]) -> bool:
        """`change` gets the mark and the time, and returns None to leave it. False if it did."""

    def limit_waiting(self, seconds: float) -> None:
        """Give up on a lock after this long, where the server would not free it by itself."""

    def create_run(self, record: Callable[[float], RunRecord], work: Callable[[RunView], T]) -> T | None:
        """Add the record, made from the time, and do `work` on it in the same transaction. None if its id is taken."""

    def on_run(
        self,
        run_id: str,
        work: Callable[[RunView], T],
        *,
        write: bool,
        first: Collection[str] | None = (),
        pruned: bool = False,
    ) -> T:
        """Do `work` as if nothing else touched the run. It may be called again, so it has no other effect.

        `first` names the links that it will read, or is None for all. Raises `UnknownRun`, and `RunPruned` unless
        `pruned` is set. A write raises `NewerRun` too.
        """

    def shortcut(self) -> "Shortcut | None":
        """A quicker way than `on_run` to make the common changes, where this database and driver have one."""

    def records(self, ids: Collection[str]) -> list[RunRecord]:
        """Those that exist."""

    def update_links(self, keys: Collection[LinkKey], change: LinkUpdate) -> list[tuple[LinkKey, Link]]:
        """Change links without changing their state, each atomically, and return those that changed.

        It never waits. A link that someone else is writing is passed over, since they are dealing with it.
        """

    def expired(self, timer: Timer, limit: int) -> list[tuple[LinkKey, Link]]:
        """Links whose timer has run out, the earliest first."""

    def overdue(self, lane: str, sent_before: float | None, limit: int) -> list[LinkKey]:
        """Links of the lane whose `resend_at` has come, and that were sent before a time if one is given."""

    def overdue_lanes(self) -> list[Lane]:
        """Lanes that have an overdue link."""

    def add_lanes(self, names: Iterable[str]) -> None:
        """Keep those that exist as they are."""

    def change_lane(self, name: str, change: Callable[[Lane, float], Lane | None]) -> bool: ...

    def with_notices(self, limit: int) -> list[str]:
        """Ids of runs whose `notice_at` has come."""

    def tasks(self) -> dict[str, bool]:
        """The task names that workers have, and whether they checkpoint each."""

    def save_tasks(self, named: Mapping[str, bool]) -> None: ...

    def runs(self, listing: Listing | None, limit: int, search: Search) -> list[RunRecord]:
        """Newest first. With no listing, all but those that were pruned."""

    def shelved(self, shelf: Shelf, age: float, limit: int) -> list[str]:
        """Ids of runs whose `shelved_at` is at least this long ago."""

    def counts(self) -> dict[str, int]:
        """Runs by state, and what `count` has counted. Its cost does not grow with successful runs."""

    def compact(self) -> None:
        """Housekeeping, which some worker should do every few seconds."""

    def forget_namespace(self) -> None:
        """Remove what is kept of a namespace that has no runs left."""

    def hazards(self) -> list[Hazard]:
        """The server's settings under which it can lose a write that it has acknowledged."""


def unknown_run(run_id: str, store: str, namespace: str) -> UnknownRun:
    return UnknownRun(
        f"No such run in {store}, namespace {namespace!r}. Check the id, ckpt_store_url and ckpt_namespace.",
        run_id=run_id,
    )


def check_usable(run: RunRecord, *, write: bool, pruned: bool) -> None:
    """Raise what `on_run` does for a run that it has found."""
    if run.pruned and not pruned:
        raise RunPruned(
            "It has ended and was pruned, and its id stays taken. Use a new id for new work.", run_id=run.id
        )
    if write and run.needs_newer_release:
        raise NewerRun(newer_release_advice(run), run_id=run.id)


def newer_release_advice(run: RunRecord) -> str:
    return f"It has format {run.format}, and this version of celery_ckpt knows only up to {FORMAT}. Upgrade it here."


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    """Lists short enough for any server's limit on parameters."""
    rest = iter(items)
    while batch := list(islice(rest, 500)):
        yield batch

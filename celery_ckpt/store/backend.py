"""Defines what a kind of database must provide: records, guarded operations on them, and indexes by time.

A backend sees one namespace, and takes its time from the server. A change is durable when it returns, and
`StoreUnavailable` means that it may or may not have happened. It writes to no run that needs a newer release, and
leaves those out of what it finds due.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Literal, NamedTuple, Protocol, TypeVar

from celery_ckpt.errors import RunPruned, StoreUnavailable, UnknownRun
from celery_ckpt.model.boundaries import Boundary, BoundaryKey
from celery_ckpt.model.commands import BoundaryRead, BoundaryWrite, Change, Claim, Claimed, Search
from celery_ckpt.model.damage import damage_error
from celery_ckpt.model.records import FORMAT, Lane, Link, Listing, Progress, RestoreMark, RunRecord, Shelf
from celery_ckpt.model.semaphores import Semaphore
from celery_ckpt.model.states import RunState
from celery_ckpt.model.writes import RunWrite
from celery_ckpt.store.view import RunView

T = TypeVar("T")

LinkKey = tuple[str, str]  # run id, link name
Timer = Literal["lease_until", "send_at"]
# Given a link's key, the link and the time: what it should become, or None to leave it.
LinkUpdate = Callable[[LinkKey, Link, float], Link | None]
Late = Literal["late"]
# Links that have failed and are not tolerated, and links that wait for a signal.
Stop = Literal["failed", "awaiting"]
PULSE_SLOTS = 1000


class NewerRun(UnknownRun):
    """The run needs a newer release. To this one's workers it is as good as absent."""


# After a failover, the old primary may answer reads for ever, and only a new connection finds the new one.
CONNECTION_LIFETIME = 60.0


class Locked(StoreUnavailable):
    """Someone else has held a row's lock for longer than this call may wait. Nothing was written."""


class Hazard(NamedTuple):
    """A setting under which runs can be lost."""

    text: str
    certain: bool = False  # it takes no crash for it to lose runs


class StoppedLink(NamedTuple):
    """A link, and when it stopped. Each of a link's failures has another time."""

    run: str
    link: str
    at: float
    run_state: RunState


class BulkRecords(Protocol):
    """The records of bulk actions. Each has a head, and any number of other named parts."""

    def heads(self) -> tuple[list[str], float]:
        """Return the head of every bulk action, and the time."""

    def read(self, bulk_id: str, parts: Collection[str]) -> tuple[dict[str, str], float]:
        """Return the head and those of the parts that exist, at one moment, and the time."""

    def write(self, bulk_id: str, head: str | None, parts: Mapping[str, str]) -> bool:
        """Store new parts and a new head, all or none, if the head is still this one. None is for a new id."""

    def erase(self, bulk_id: str, head: str) -> None:
        """Remove a bulk action, if its head is still this one."""


class Subscriber(Protocol):
    """A connection that hears announcements."""

    def change(self, add: Collection[str], drop: Collection[str]) -> None:
        """Subscribe to some channels and leave others. What is announced after this returns is heard."""

    def receive(self, timeout: float) -> Collection[str]:
        """Return the channels that have had an announcement, waiting so long for the first."""

    def close(self) -> None:
        """Close the connection."""


class Backend(Protocol):
    """One namespace of one database."""

    bulk: BulkRecords

    def identity(self) -> str:
        """Return the random id that the store got when it was created. The first call checks or migrates the schema."""

    def upgrade(self) -> str:
        """Bring the schema up to date whatever `ckpt_auto_migrate` says, and return its version."""

    def upgrade_script(self) -> str:
        """Return what `upgrade` would run, as SQL."""

    def close(self) -> None:
        """Close this process's connections."""

    def now(self) -> float:
        """Return the server's time, in seconds since 1970."""

    def pulse(self, slot: int, last: float) -> float | None:
        """Write a later time to a worker's slot, and return it. Return None if the slot has gone back to before `last`.

        It stalls or fails whenever a renewal would. Slots are numbered from 0 to PULSE_SLOTS, and may be shared.
        """

    def pulsed_at(self, slot: int) -> float:
        """Return a slot's time, or 0."""

    def format_1_pulse(self) -> object:
        """Return a value that changes with each heartbeat of a worker of format 1."""

    def restore_mark(self) -> RestoreMark:
        """Return the mark that says whether the store has gone back."""

    def change_restore_mark(self, change: Callable[[RestoreMark, float], RestoreMark | None]) -> bool:
        """Replace the mark atomically with `change(mark, now)`. Return False if that gives None."""

    def limit_waiting(self, seconds: float) -> None:
        """Give up on a lock after this long, where the server would not free it by itself."""

    def claim(self, claim: Claim) -> Claimed | Late | None:
        """Start an attempt if `may_claim` allows it, unless it `came_late`. A repeat finds its token, and succeeds.

        This and the next two are the guarded operations. Each raises what `check_usable` does, or `UnknownRun`.
        """

    def save_boundary(self, run_id: str, write: BoundaryWrite) -> BoundaryRead | None:
        """Store a running attempt's write. Return None if its token has lost the link, or a later write came first."""

    def change_run(self, write: RunWrite) -> Change | None:
        """Apply a write, and move on the links that it releases or wakes. Return None if a precondition fails."""

    def announce(self, channel: str) -> None:
        """Wake those who have subscribed to a channel, if the server has a way to. This stores nothing."""

    def subscriber(self) -> Subscriber | None:
        """Open a connection that hears announcements. Return None where there can be none."""

    def read_boundary(self, run_id: str, link: str, token: str, key: BoundaryKey | None) -> BoundaryRead | None:
        """Read a boundary for a running attempt, in one round trip. Return None if `token` has lost the link."""

    def read_record(self, run_id: str) -> tuple[RunRecord, float]:
        """Return a run's record, even a pruned or damaged one, and the time, in one round trip."""

    def read_progress(self, run_id: str) -> tuple[RunRecord, dict[str, Progress | None]]:
        """Return a run's record as `read_record` does, and its running links' reports, in one round trip.

        Those links are found by their leases, so the cost does not grow with the run.
        """

    def read_run(
        self,
        run_id: str,
        work: Callable[[RunView], T],
        *,
        first: Collection[str] | None = (),
        whole: bool = False,
        pruned: bool = False,
    ) -> T:
        """Call `work` with a view of a run. The links that are `first`, or all for None, are as old as its record.

        With `whole`, everything is. `pruned` is as in `check_usable`.
        """

    def erase_run(self, run_id: str, tombstone: RunRecord | None) -> None:
        """Remove a run whose pruning has begun, and leave only this record, if any."""

    def give_up_run(self, record: RunRecord) -> None:
        """Replace a damaged run's record, and stop its links' timers."""

    def records(self, ids: Collection[str]) -> list[RunRecord]:
        """Return the records of those of the runs that exist."""

    def going(self, ids: Collection[str]) -> set[str]:
        """Return those of the runs that are in one of the `LIVE_STATES`, without reading their records."""

    def read_links(self, keys: Collection[LinkKey]) -> dict[LinkKey, Link]:
        """Return those of the links that exist and are not damaged, whatever their runs."""

    def stopped_links(self, stop: Stop, states: Collection[RunState], limit: int | None) -> list[StoppedLink]:
        """Return the latest links that have stopped in this way, in runs that are in these states. None is for all."""

    def update_links(
        self, keys: Collection[LinkKey], change: LinkUpdate, *, only_queued: bool = False
    ) -> list[tuple[LinkKey, Link]]:
        """Change links without changing their state, each atomically, and return those that changed.

        It never waits. It passes over a link that is damaged, or that someone else is writing and so dealing with.
        With `only_queued`, it need not even load the links that are not queued.
        """

    def expired(self, timer: Timer, limit: int, skipped: Collection[str]) -> list[LinkKey]:
        """Return the links whose timer has run out, the earliest first, except those of the `skipped` runs."""

    def overdue(self, lane: str, sent_before: float | None, limit: int, skipped: Collection[str]) -> list[LinkKey]:
        """Return the lane's links whose `resend_at` has come, and that were sent before a time if one is given."""

    def overdue_lanes(self) -> list[Lane]:
        """Return the lanes that have an overdue link."""

    def add_lanes(self, names: Iterable[str]) -> None:
        """Add the lanes that do not exist yet."""

    def change_lane(self, name: str, change: Callable[[Lane, float], Lane | None]) -> bool:
        """Replace a lane atomically with `change(lane, now)`. Return False if that gives None."""

    def change_semaphores(self, keys: Sequence[str], change: Callable[[list[Semaphore], float], T]) -> T:
        """Call `change(semaphores, now)`, and store what it does to them and their lines, all or nothing.

        It may be called again. Its cost does not grow with the lines.
        """

    def read_semaphore(self, key: str) -> tuple[Semaphore, float]:
        """Return a semaphore, which is new if none is stored, and the time."""

    def next_semaphores(self, limit: int) -> list[tuple[str, float]]:
        """Return the semaphores that a sweeper must look at first, each with the seconds until then."""

    def count_waiters(self, key: str) -> int:
        """Return the length of a semaphore's line."""

    def with_notices(self, limit: int, skipped: Collection[str]) -> list[str]:
        """Return the ids of runs whose `notice_at` has come."""

    def tasks(self) -> dict[str, bool]:
        """Return the task names that workers have, and whether they checkpoint each."""

    def save_tasks(self, named: Mapping[str, bool]) -> None:
        """Add or update task names."""

    def runs(self, listing: Listing | None, limit: int, search: Search) -> list[RunRecord]:
        """Return the runs in a listing, newest first. With no listing, return all but those that were pruned."""

    def count_runs(self, states: Collection[RunState], search: Search) -> dict[RunState, int]:
        """Return how many runs match in each of these states. A state with none may be left out."""

    def shelved(self, shelf: Shelf, age: float, limit: int, skipped: Collection[str]) -> list[str]:
        """Return the ids of a retention class's runs whose `shelved_at` is at least `age` seconds ago."""

    def counts(self) -> dict[str, int]:
        """Return the runs in each state, and the counters. The cost does not grow with successful runs."""

    def compact(self) -> None:
        """Do the housekeeping that some worker should do every few seconds."""

    def forget_namespace(self) -> None:
        """Remove what is kept of a namespace that has no runs left."""

    def hazards(self) -> list[Hazard]:
        """Return the server's settings under which it can lose a write that it has acknowledged."""


def unknown_run(run_id: str, store: str, namespace: str) -> UnknownRun:
    """Return the error for a run that the store does not have."""
    return UnknownRun(
        f"No such run in {store}, namespace {namespace!r}. Check the id, ckpt_store_url and ckpt_namespace.",
        run_id=run_id,
    )


def check_usable(run: RunRecord, *, write: bool, pruned: bool) -> None:
    """Raise if a run is pruned or damaged, unless `pruned` allows both, or if a write to it needs a newer release."""
    if run.pruned and not pruned:
        raise RunPruned(
            "It has ended and was pruned, and its id stays taken. Use a new id for new work.", run_id=run.id
        )
    if run.needs_newer_release and (write or (run.damage and not pruned)):
        raise NewerRun(newer_release_advice(run), run_id=run.id)
    if run.damage and not pruned:
        raise damage_error(run.id, run.damage, cancelled=run.cancelled)


def saved_boundary(write: BoundaryWrite, now: float) -> dict[BoundaryKey, Boundary]:
    """Return a write's boundary, if it has one, as it is stored at this time."""
    if (boundary := write.boundary) is None:
        return {}
    until = boundary.until if write.duration is None else now + write.duration
    return {boundary.key: replace(boundary, at=write.since or now, until=until)}


def newer_release_advice(run: RunRecord) -> str:
    """Say that a run needs a newer release, and what to do."""
    return f"It has format {run.format}, and this version of celery_ckpt knows only up to {FORMAT}. Upgrade it here."


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    """Yield the items in lists that are short enough for any server's limit on parameters."""
    rest = iter(items)
    while batch := list(islice(rest, 500)):
        yield batch

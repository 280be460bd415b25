"""Defines `Store`, the operations on runs. Each is atomic, and those that take a run id raise `UnknownRun`.

This file has its reads. `grace` is how long a writer has to publish the messages that it gets back, before a sweeper
takes them from the outbox.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace

from celery_ckpt.model.boundaries import KEPT_ON_REWIND, Boundary, BoundaryKey, BoundaryKind
from celery_ckpt.model.commands import BoundaryRead, Result
from celery_ckpt.model.graph import splice_replacements
from celery_ckpt.model.records import Cost, Event, Link, Progress, RestoreMark, RunRecord, Snapshot, ValueKey, ValueKind
from celery_ckpt.store import queries
from celery_ckpt.store.backend import Backend, check_usable
from celery_ckpt.store.listener import Listener
from celery_ckpt.store.outbox import Outbox
from celery_ckpt.store.pages import Pages
from celery_ckpt.store.runs import RunQueries
from celery_ckpt.store.view import RunView


class Store(Outbox, RunQueries, Pages):
    """The runs of one namespace, on any backend."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._listeners: dict[int, Listener] = {}  # by process: a forked child must share no socket or lock

    @property
    def listener(self) -> Listener:
        """What wakes this process's threads when their runs end."""
        return self._listeners.get(os.getpid()) or self._listeners.setdefault(os.getpid(), Listener(self.backend))

    def identity(self) -> str:
        """Return the store's random id, which tickets name."""
        return self.backend.identity()

    def check(self) -> None:
        """Raise once if the store has lost its data. After that, `identity` is the new one."""
        self.backend.now()

    def close(self) -> None:
        """Close this process's connections."""
        self.listener.close()
        self.backend.close()

    def read(self, run_id: str, links: Collection[str] | None = None) -> Snapshot:
        """Return a snapshot of the run with the named links, or with all of them."""

        def snapshot(run: RunView) -> Snapshot:
            return queries.snapshot_of(run, splice_replacements(run.links(None)) if links is None else run.links(links))

        if links != ():
            return self.backend.read_run(run_id, snapshot, first=links)
        run, now = self.backend.read_record(run_id)
        check_usable(run, write=False, pruned=False)
        return Snapshot(run, (), now)

    def progress(self, run_id: str) -> tuple[RunRecord, dict[str, Progress | None]]:
        """Return a run's record, and what each of its running links last reported."""
        run, running = self.backend.read_progress(run_id)
        check_usable(run, write=False, pruned=False)
        return run, running

    def read_member(self, run_id: str, last: str) -> Snapshot:
        """Return a snapshot with the links of the member that ends in the named one, read one after another."""
        return self.backend.read_run(
            run_id, lambda run: Snapshot(run.record, tuple(queries.links_of_member(run, last)), run.now())
        )

    def planned_links(self, run_id: str) -> list[Link]:
        """Return all links at one moment, as they were planned and not as replacements have spliced them."""
        return self.backend.read_run(run_id, lambda run: run.links(None), first=None)

    def outline(self, run_id: str) -> Snapshot:
        """Return a snapshot in which a long stretch of committed links at the start may have only their names."""

        def snapshot(run: RunView) -> Snapshot | None:
            found = queries.read_outline(run)
            return queries.snapshot_of(run, found) if found else None

        return self.backend.read_run(run_id, snapshot) or self.read(run_id)

    def values(self, run_id: str, kind: ValueKind, links: Collection[str]) -> dict[str, bytes]:
        """Return the values of this kind that the named links have."""
        found = self.backend.read_run(run_id, lambda run: run.values([(link, kind) for link in links]))
        return {link: data for (link, _), data in found.items() if data is not None}

    def small_values(self, run_id: str, keys: Collection[ValueKey], limit: int) -> dict[ValueKey, bytes | None]:
        """Return those of the values that exist. One of more than `limit` bytes is given as None."""
        return self.backend.read_run(run_id, lambda run: run.values(keys, limit))

    def result(self, run_id: str, link: str) -> Result:
        """Return a link's result, gathered through joins and replacements. A missing one is empty."""
        return (self.backend.read_run(run_id, lambda run: queries.read_results(run, (link,), None)) or (b"",))[0]

    def final_result(self, run: RunRecord) -> Result | None:
        """Return the result of a run that has succeeded, or None if it has been rewound or pruned since it was read."""

        def read(view: RunView) -> Result | None:
            found = queries.read_results(view, (run.ended_by or run.last_link,), None) or (b"",)
            latest = view.latest_record()
            is_same = (latest.state_revision, latest.listing) == (run.state_revision, run.listing)
            return found[0] if is_same else None

        return self.backend.read_run(run.id, read)

    def history(self, run_id: str, revisions: range | None = None) -> list[Event]:
        """Return one event for each revision, oldest first."""
        return self.backend.read_run(
            run_id, lambda run: run.events(range(1, run.record.revision + 1) if revisions is None else revisions)
        )

    def tasks(self) -> dict[str, bool]:
        """Return the task names that workers have, and whether they checkpoint each."""
        return self.backend.tasks()

    def register_tasks(self, tasks: Mapping[str, bool]) -> None:
        """Record a worker's task names, and whether it checkpoints each."""
        if changed := dict(tasks.items() - self.backend.tasks().items()):
            self.backend.save_tasks(changed)

    def precedes(self, run_id: str, name: str, link: Link) -> bool:
        """Return whether the link waited for the named one."""
        return self.backend.read_run(run_id, lambda run: queries.precedes(run, name, link))

    def boundaries(self, run_id: str, keys: Collection[BoundaryKey]) -> dict[BoundaryKey, Boundary]:
        """Return those of the boundaries that exist, with their data."""
        return self.backend.read_run(run_id, lambda run: run.boundaries(keys))

    def list_boundaries(
        self, run_id: str, links: Collection[str] | None, kinds: Collection[BoundaryKind]
    ) -> list[Boundary]:
        """Return the boundaries of these links and kinds, without their data."""
        return self.backend.read_run(run_id, lambda run: run.list_boundaries(links, kinds))

    def effects(self, run_id: str, link: str) -> list[Boundary]:
        """Return a link's effects and atomic blocks, in the order of their last writes. Those done have their data."""

        def read(run: RunView) -> list[Boundary]:
            listed = {one.key: one for one in run.list_boundaries([link], KEPT_ON_REWIND)}
            done = run.boundaries([key for key, one in listed.items() if one.state == "done"])
            return sorted((listed | done).values(), key=lambda one: one.at)

        return self.backend.read_run(run_id, read)

    def read_boundary(self, run_id: str, link: str, token: str, key: BoundaryKey | None = None) -> BoundaryRead | None:
        """Read a boundary for a running attempt, and whether its run has halted. Return None if it is fenced."""
        return self.backend.read_boundary(run_id, link, token, key)

    def mark_restored(self, who: str, lost_at: float | None = None) -> bool:
        """Mark the store as restored. Return False if it has been since `lost_at`, the time of a lost write."""
        # After a failover the clock is another machine's, and may be behind.
        earliest = max([lost_at or 0.0, *(run.created_at for run in self.runs(None, 1))])

        def marked(mark: RestoreMark, now: float) -> RestoreMark | None:
            is_known = lost_at is not None and mark.at >= lost_at
            return None if is_known else RestoreMark(max(now, earliest, mark.at + 1e-3), who, is_set=True)

        return self.backend.change_restore_mark(marked)

    def add_checkpoint_time(self, run_id: str, link: str, seconds: float) -> None:
        """Add to the time that a link has spent on checkpoints."""
        more = Cost(checkpoint_seconds=seconds)
        self.backend.update_links([(run_id, link)], lambda _, found, __: replace(found, cost=found.cost + more))

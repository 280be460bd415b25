"""Lists, prunes, reads and imports whole runs."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from celery_ckpt.model.boundaries import ALL_KINDS, Boundary
from celery_ckpt.model.commands import Search, WholeRun
from celery_ckpt.model.damage import given_up
from celery_ckpt.model.records import Link, Listing, RunRecord
from celery_ckpt.model.transitions import schedule_send
from celery_ckpt.model.writes import RunWrite
from celery_ckpt.store.backend import Backend, check_usable
from celery_ckpt.store.view import RunView

# A run's place in a listing.
Cursor = tuple[float, str]


class RunQueries:
    """The part of `Store` that deals in whole runs."""

    backend: Backend

    def each_run(
        self, listing: Listing | None, search: Search, after: Cursor | None = None, page: int = 200
    ) -> Iterator[RunRecord]:
        """Yield the runs in a listing, newest first. With no listing, yield all but those that were pruned."""
        while True:
            if after and (search.created_by is None or after[0] < search.created_by):
                search = search._replace(created_by=after[0])
            found = self.backend.runs(listing, page, search)
            ordered = sorted(found, key=_cursor_of, reverse=True)
            if len(found) == page:
                # The page may end among runs of one instant, which a backend gives in any order.
                ordered = [run for run in ordered if run.created_at > ordered[-1].created_at]
            ordered = [run for run in ordered if after is None or _cursor_of(run) < after]
            yield from (run for run in ordered if run.listing == listing or (listing is None and not run.pruned))
            if len(found) < page:
                return
            after, page = (_cursor_of(ordered[-1]), page) if ordered else (after, page * 2)

    def runs(self, listing: Listing | None, limit: int, *, oldest_first: bool = False) -> list[RunRecord]:
        """Return the newest runs in a listing, or the oldest."""
        return self.backend.runs(listing, limit, Search(oldest_first=oldest_first))

    def begin_pruning(self, run_id: str, may: Callable[[RunRecord, float], bool]) -> RunRecord | None:
        """Mark a run as pruned if it is at rest and `may` allows it. Return its record, or None if it stays."""
        while True:
            run, now = self.backend.read_record(run_id)
            check_usable(run, write=True, pruned=bool(run.pruned or run.cancelled))
            if run.pruned == "done" or not (run.pruned or run.is_prunable) or not may(run, now):
                return None
            expect = {name: getattr(run, name) for name in ("created_at", "revision", "plan_version", "pruned")}
            fields = {"pruned": "begun", "updated_at": now}
            if change := self.backend.change_run(
                RunWrite(run_id=run_id, expect=expect, fields=fields, frees_room=True)
            ):
                return change.run

    def postpone_pruning(self, run: RunRecord) -> None:
        """Count a finished run's retention from now on, unless it has changed since it was read."""
        if run.shelf:
            fields = {"updated_at": self.backend.now()}
            self.backend.change_run(RunWrite(run_id=run.id, expect={"revision": run.revision}, fields=fields))

    def atomics(self, run_id: str) -> list[Boundary]:
        """Return a run's atomic blocks, even while it is being pruned."""
        return self.backend.read_run(run_id, lambda run: run.list_boundaries(None, ["atomic"]), pruned=True)

    def stored_values(self, run_id: str) -> list[bytes]:
        """Return every value of a run's links and boundaries, even while it is being pruned."""

        def read(run: RunView) -> list[bytes]:
            boundaries = run.boundaries([one.key for one in run.list_boundaries(None, ALL_KINDS)])
            return list(
                filter(None, [*run.values(run.value_keys()).values(), *(one.data for one in boundaries.values())])
            )

        return self.backend.read_run(run_id, read, whole=True, pruned=True)

    def end_pruning(self, run: RunRecord) -> None:
        """Erase a run whose pruning has begun. If its id was the caller's own, leave a tombstone."""
        self.backend.erase_run(run.id, _tombstone(run) if run.named else None)

    def erase(self, run_id: str) -> None:
        """Remove a run whatever its state, and leave no tombstone."""
        expect = {"pruned": self.run_record(run_id).pruned}
        self.backend.change_run(RunWrite(run_id=run_id, expect=expect, fields={"pruned": "begun"}, frees_room=True))
        self.backend.erase_run(run_id, None)

    def give_up(self, run_id: str, cause: str) -> None:
        """Cancel a damaged run for good: nothing of it runs or is sent, and it can be pruned."""
        run, now = self.backend.read_record(run_id)
        check_usable(run, write=True, pruned=bool(run.damage))
        self.backend.give_up_run(given_up(run, cause, now))

    def read_whole(self, run_id: str) -> WholeRun:
        """Read everything that is stored of a run, as it was at one moment."""

        def read(run: RunView) -> WholeRun:
            if run.record.pruned:
                return WholeRun(_tombstone(run.record), (), {}, (), ())
            check_usable(run.record, write=False, pruned=False)
            values = {key: data or b"" for key, data in run.values(run.value_keys()).items()}
            boundaries = run.boundaries([one.key for one in run.list_boundaries(None, ALL_KINDS)])
            events = run.events(range(1, run.record.revision + 1))
            return WholeRun(run.record, tuple(run.links(None)), values, tuple(boundaries.values()), tuple(events))

        return self.backend.read_run(run_id, read, whole=True, pruned=True)

    def run_record(self, run_id: str) -> RunRecord:
        """Return a run's record, even if the run is pruned or damaged."""
        return self.backend.read_record(run_id)[0]

    def import_run(self, whole: WholeRun) -> bool:
        """Store a whole run. Return False if its id is taken."""
        now = self.backend.now()
        write = RunWrite(
            run_id=whole.record.id,
            new=replace(whole.record, size=0),
            added=tuple(_resend(link, now) for link in whole.links),
            values=whole.values,
            boundaries={boundary.key: boundary for boundary in whole.boundaries},
            history=whole.events,
        )
        return bool(self.backend.change_run(write))


def _tombstone(run: RunRecord) -> RunRecord:
    return replace(run, pruned="done", size=0, continuations=(), told=(), context=None, tags=None, damage=None)


def _cursor_of(run: RunRecord) -> Cursor:
    return run.created_at, run.id


def _resend(link: Link, now: float) -> Link:
    """Put a sent link back in the outbox, since its message in the broker names the store that it came from.

    A blocked link is woken, to get in line here.
    """
    return schedule_send(link, now) if link.outbox.resend_at is not None or link.blocked_by else link

"""Lists, prunes, reads and imports whole runs."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from celery_ckpt.model.boundaries import ALL_KINDS, Boundary
from celery_ckpt.model.commands import Search, WholeRun
from celery_ckpt.model.records import Link, Listing, RunRecord, Shelf
from celery_ckpt.model.transitions import schedule_send
from celery_ckpt.store.backend import Backend
from celery_ckpt.store.view import RunView

# A run's place in a listing.
Cursor = tuple[float, str]


class RunQueries:
    """The part of `Store` that deals in whole runs."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def each_run(
        self, listing: Listing | None, search: Search, after: Cursor | None = None, page: int = 200
    ) -> Iterator[RunRecord]:
        """Yield the runs in a listing, newest first. With no listing, yield all but those that were pruned."""
        while True:
            search = search._replace(created_by=after[0]) if after else search
            found = self.backend.runs(listing, page, search)
            ordered = sorted(found, key=_cursor_of, reverse=True)
            if len(found) == page:
                # The page may end among runs of one instant, which a backend gives in any order.
                ordered = [run for run in ordered if run.created_at > ordered[-1].created_at]
            ordered = [run for run in ordered if after is None or _cursor_of(run) < after]
            listed = (run for run in ordered if run.listing == listing or (listing is None and not run.pruned))
            yield from (run for run in listed if run.id.startswith(search.prefix))
            if len(found) < page:
                return
            after, page = (_cursor_of(ordered[-1]), page) if ordered else (after, page * 2)

    def runs(self, listing: Listing | None, limit: int, *, oldest_first: bool = False) -> list[RunRecord]:
        """Return the newest runs in a listing, or the oldest."""
        return self.backend.runs(listing, limit, Search(oldest_first=oldest_first))

    def shelved(self, shelf: Shelf, age: float, limit: int) -> list[str]:
        """Return the ids of runs that have been in a retention class for at least `age` seconds."""
        return self.backend.shelved(shelf, age, limit)

    def begin_pruning(self, run_id: str, may: Callable[[RunRecord, float], bool]) -> list[Boundary] | None:
        """Mark a run as pruned if it is at rest and `may` allows it. Return its atomic blocks, or None if it stays."""

        def begin(run: RunView) -> list[Boundary] | None:
            record, now = run.record, run.now()
            if record.pruned == "done" or not (record.pruned or record.is_at_rest) or not may(record, now):
                return None
            run.save_run(replace(record, pruned="begun", updated_at=now))
            return run.list_boundaries(None, ["atomic"])

        return self.backend.on_run(run_id, begin, write=True, pruned=True)

    def stored_values(self, run_id: str) -> list[bytes]:
        """Return every value of a run's links and boundaries, even while it is being pruned."""

        def read(run: RunView) -> list[bytes]:
            boundaries = run.boundaries([one.key for one in run.list_boundaries(None, ALL_KINDS)])
            return list(
                filter(None, [*run.values(run.value_keys()).values(), *(one.data for one in boundaries.values())])
            )

        return self.backend.on_run(run_id, read, write=False, pruned=True)

    def end_pruning(self, run_id: str) -> None:
        """Erase a run whose pruning has begun. If its id was the caller's own, leave a tombstone."""

        def end(run: RunView) -> None:
            if run.record.pruned == "begun":
                run.erase(_tombstone(run.record) if run.record.named else None)

        self.backend.on_run(run_id, end, write=True, pruned=True)

    def read_whole(self, run_id: str) -> WholeRun:
        """Read everything that is stored of a run, at one revision."""

        def read(run: RunView) -> WholeRun:
            if run.record.pruned:
                return WholeRun(_tombstone(run.record), (), {}, (), ())
            values = {key: data or b"" for key, data in run.values(run.value_keys()).items()}
            boundaries = run.boundaries([one.key for one in run.list_boundaries(None, ALL_KINDS)])
            events = run.events(range(1, run.record.revision + 1))
            return WholeRun(run.record, tuple(run.links(None)), values, tuple(boundaries.values()), tuple(events))

        while True:
            found = self.backend.on_run(run_id, read, write=False, first=None, pruned=True)
            # Redis reads it in several trips.
            if self.run_record(run_id).revision == found.record.revision:
                return found

    def run_record(self, run_id: str) -> RunRecord:
        """Return a run's record, even if the run was pruned."""
        return self.backend.on_run(run_id, lambda run: run.record, write=False, pruned=True)

    def import_run(self, whole: WholeRun) -> bool:
        """Store a whole run. Return False if its id is taken."""

        def write(run: RunView) -> bool:
            run.add_links([_resend(link, run.now()) for link in whole.links])
            run.add_values(whole.values)
            run.save_boundaries({boundary.key: boundary for boundary in whole.boundaries})
            run.log_all(whole.events)
            run.save_run(replace(whole.record, size=len(whole.links)))
            return True

        return bool(
            self.backend.create_run(lambda _: replace(whole.record, size=0, state="STARTED", pruned=None), write)
        )


def _tombstone(run: RunRecord) -> RunRecord:
    return replace(run, pruned="done", size=0, continuations=(), told=(), context=None)


def _cursor_of(run: RunRecord) -> Cursor:
    return run.created_at, run.id


def _resend(link: Link, now: float) -> Link:
    """Put a sent link back in the outbox, since its message in the broker names the store that it came from."""
    return schedule_send(link, now) if link.outbox.resend_at is not None else link

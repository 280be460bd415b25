"""Reads parts of a run for a person to look at. No read here costs more as the run grows, except a search."""

from collections.abc import Collection

from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.commands import Inputs, Result
from celery_ckpt.model.records import Event, Link, Snapshot
from celery_ckpt.model.states import LinkListing
from celery_ckpt.store import queries
from celery_ckpt.store.backend import Backend
from celery_ckpt.store.view import RunView


class Pages:
    """The part of `Store` that reads a page at a time."""

    backend: Backend

    def sample(self, run_id: str, listings: Collection[LinkListing], each: int) -> Snapshot:
        """Return a snapshot with the first few links of each listing. During an undo, whose links are last, those."""

        def read(run: RunView) -> Snapshot:
            last = run.record.undo is not None
            names = {name for listing in listings for name in run.listed(listing, each, last=last)}
            return queries.snapshot_of(run, run.links(names))

        return self.backend.read_run(run_id, read)

    def page_of_links(
        self, run_id: str, listings: Collection[LinkListing], containing: str, offset: int, limit: int
    ) -> Snapshot:
        """Return a snapshot with some of the links whose names contain a text, one listing after another."""

        def read(run: RunView) -> Snapshot:
            names: list[str] = []
            for listing in listings:
                if (wanted := offset + limit - len(names)) > 0:
                    listed = run.listed(listing, run.record.size if containing else wanted)
                    names += [name for name in listed if containing in name]
            order = {name: place for place, name in enumerate(names[offset : offset + limit])}
            return queries.snapshot_of(run, sorted(run.links(order), key=lambda link: order[link.name]))

        return self.backend.read_run(run_id, read)

    def page_of_boundaries(
        self, run_id: str, link: str | None, offset: int, limit: int, *, writes: bool, max_size: int
    ) -> list[Boundary]:
        """Return some of the boundaries that `RunView.boundary_keys` lists, with their data up to `max_size` bytes."""

        def read(run: RunView) -> list[Boundary]:
            keys = run.boundary_keys(link, offset + limit, writes=writes)[offset:]
            found = run.boundaries(keys, max_size)
            return [found[key] for key in keys if key in found]

        return self.backend.read_run(run_id, read)

    def page_of_events(self, run_id: str, link: str | None, offset: int, limit: int) -> list[Event]:
        """Return some of a link's history, or of the run's, newest first."""

        def read(run: RunView) -> list[Event]:
            if link is not None:
                return run.events_of(link, offset, limit)
            end = run.record.revision + 1 - offset
            return run.events(range(max(1, end - limit), end))[::-1]

        return self.backend.read_run(run_id, read)

    def values_of(self, run_id: str, link: Link, max_size: int) -> tuple[Inputs | None, Result | None]:
        """Return what a link is called with and what it has returned. Either is None above `max_size` bytes."""

        def read(run: RunView) -> tuple[Inputs | None, Result | None]:
            results = queries.read_results(run, (link.name,), max_size)
            return next(queries.read_inputs(run, [link], max_size)), results[0] if results else None

        return self.backend.read_run(run_id, read)

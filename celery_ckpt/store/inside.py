"""The transactions of a running link's boundaries. They leave the run's revision alone, as no state changes."""

from collections.abc import Collection

from celery_ckpt.model import transitions
from celery_ckpt.model.boundaries import BoundaryKey
from celery_ckpt.model.copying import replace
from celery_ckpt.model.requests import Entry, Sighting
from celery_ckpt.store.backend import RunView


def look(run: RunView, name: str, token: str, keys: Collection[BoundaryKey]) -> Sighting | None:
    if not any(link.token == token for link in run.links([name])):
        return None
    # The time comes first, so that a signal which is not found was not there by then.
    now = run.now()
    return Sighting(run.record.halted, now, run.boundaries(keys))


def record(run: RunView, entry: Entry) -> Sighting | None:
    for link in run.links([entry.link]):
        if link.token == entry.token:
            now = run.now()
            run.save_link(link, transitions.recorded(link, entry, now))
            if boundary := entry.boundary:
                until = boundary.until if entry.lasts is None else now + entry.lasts
                boundary = replace(boundary, at=entry.since or now, until=until)
                run.save_boundaries({boundary.key: boundary})
            return Sighting(run.record.halted, now, {boundary.key: boundary} if boundary else {})
    return None


def note_spent(run: RunView, name: str) -> None:
    for link in run.links([name]):
        run.save_link(link, replace(link, spent=True))

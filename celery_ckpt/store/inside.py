"""The transactions of a running link's boundaries. They leave the run's revision alone, as no state changes."""

from collections.abc import Collection

from celery_ckpt.model import transitions
from celery_ckpt.model.boundaries import BoundaryKey
from celery_ckpt.model.commands import BoundaryRead, BoundaryWrite
from celery_ckpt.model.copying import replace
from celery_ckpt.store.backend import RunView


def read_boundaries(run: RunView, name: str, token: str, keys: Collection[BoundaryKey]) -> BoundaryRead | None:
    if not any(link.token == token for link in run.links([name])):
        return None
    # The time comes first, so that a signal which is not found was not there by then.
    now = run.now()
    return BoundaryRead(run.record.halted, now, run.boundaries(keys))


def save_boundary(run: RunView, write: BoundaryWrite) -> BoundaryRead | None:
    for link in run.links([write.link]):
        if link.token == write.token:
            now = run.now()
            run.save_link(link, transitions.apply_boundary_write(link, write, now))
            if boundary := write.boundary:
                until = boundary.until if write.duration is None else now + write.duration
                boundary = replace(boundary, at=write.since or now, until=until)
                run.save_boundaries({boundary.key: boundary})
            return BoundaryRead(run.record.halted, now, {boundary.key: boundary} if boundary else {})
    return None


def mark_spent(run: RunView, name: str) -> None:
    for link in run.links([name]):
        run.save_link(link, replace(link, spent=True))

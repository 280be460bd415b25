"""Queues committed links again, to check their inputs or renew their results. The store holds others meanwhile."""

import uuid
from collections.abc import Iterable
from dataclasses import replace

from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.commands import ExpiredResult
from celery_ckpt.model.records import Link, Revisit
from celery_ckpt.model.resolve import clear_boundaries
from celery_ckpt.model.transitions import Moment, enqueue
from celery_ckpt.model.writes import RunWrite


def with_renewal(write: RunWrite, need: ExpiredResult, source: Link, steps: Iterable[Boundary], at: Moment) -> RunWrite:
    """Extend the write of a link that found a result expired: queue its `source`, or itself if that is fresh again."""
    [(link, waiting)] = write.moves
    if source.state != "SUCCESS":
        return replace(write, read=(source,))  # whose commit wakes the link
    if waiting and (source.result.attempt or source.attempts) != need.attempt:
        return replace(write, moves=((link, enqueue(waiting, at)),))
    renewal = (source, _revisit(replace(source, retries=0), "renew", at))
    return replace(write, moves=(*write.moves, renewal), boundaries=clear_boundaries(steps))


def with_checks(write: RunWrite, fingerprinted: Iterable[Link], at: Moment) -> RunWrite:
    """Extend a write after which a run goes on from a break: check the inputs of the committed links first."""
    moved = {link.name for link, _ in write.moves}
    guards = [link for link in fingerprinted if link.state == "SUCCESS" and link.name not in moved]
    return replace(write, moves=(*write.moves, *((link, _revisit(link, "check", at)) for link in guards)))


def accepts_inputs(write: RunWrite) -> bool:
    """Return whether a write ends a check, so that the links which it held may go on."""
    return any(before.revisit == "check" and after and after.state == "SUCCESS" for before, after in write.moves)


def _revisit(link: Link, why: Revisit, at: Moment) -> Link:
    return enqueue(replace(link, revisit=why, task_id=str(uuid.uuid4()), crashes=0, asked_at=None), at)

"""Queues committed links again to check their inputs or renew their results, and holds others meanwhile."""

import uuid
from collections.abc import Sequence
from dataclasses import replace

from celery_ckpt.model.boundaries import CLEARED_ON_REWIND
from celery_ckpt.model.commands import ExpiredResult
from celery_ckpt.model.records import CHECKS, Link, Revisit
from celery_ckpt.model.resolve import clear_boundaries
from celery_ckpt.model.transitions import Moment, Move, enqueue, move_to
from celery_ckpt.store.view import RunView


def start_renewal(run: RunView, waiter: Link, need: ExpiredResult, at: Moment) -> list[Move]:
    """Queue the link whose result `waiter` found expired, or `waiter` itself if that has been renewed since."""
    [source] = run.links([need.link])
    if source.state != "SUCCESS":
        return []
    if (source.result.attempt or source.attempts) != need.attempt:
        return [(waiter, enqueue(waiter, at))]  # it has been renewed since
    run.save_boundaries(clear_boundaries(run.list_boundaries([source.name], CLEARED_ON_REWIND)))
    return [(source, _revisit(replace(source, retries=0), "renew", at))]


def add_revisits(run: RunView, moves: Sequence[Move], at: Moment, *, interrupted: bool) -> list[Move]:
    """Return the moves, with the checks, holds and wake-ups that they bring about.

    `interrupted` says that what they queue goes on after a break.
    """
    moves = list(moves)
    renewed = {
        b.name
        for b, a in moves
        if b and a and b.revisit and (b.result.renewable or b.revisit == "renew") and a.state == "SUCCESS"
    }
    if not (renewed or run.record.guarded):
        return moves
    if renewed:
        moves += [(link, _wake(link, at)) for link in _links(run, moves) if link.needs in renewed]
    going = [link for link in _latest(moves).values() if link and link.state == "QUEUED"]
    accepted = {b.name for b, a in moves if b and a and b.revisit == "check" and a.state == "SUCCESS"}
    if interrupted and (going or accepted):
        guards = [
            one
            for one in _links(run, moves)
            if one.state == "SUCCESS" and one.result.fingerprint and one.name not in accepted
        ]
        moves += [(link, _revisit(link, "check", at)) for link in guards]
    checks = run.record.checks + sum(_is_check(after) - _is_check(before) for before, after in moves)
    if checks:
        moves += [(link, replace(move_to(link, "WAITING"), needs=CHECKS)) for link in going if link.revisit is None]
    elif run.record.checks:
        moves += [(link, _wake(link, at)) for link in _links(run, moves) if link.needs]
    return moves


def _revisit(link: Link, why: Revisit, at: Moment) -> Link:
    return enqueue(replace(link, revisit=why, task_id=str(uuid.uuid4()), crashes=0, asked_at=None), at)


def _wake(link: Link, at: Moment) -> Link:
    return enqueue(replace(link, asked_at=link.asked_at or at.now), at, not_before=link.due_at)


def _is_check(link: Link | None) -> bool:
    return link is not None and link.revisit == "check"


def _latest(moves: Sequence[Move]) -> dict[str, Link | None]:
    return {link.name: after for before, after in moves if (link := after or before)}


def _links(run: RunView, moves: Sequence[Move]) -> list[Link]:
    return [link for link in ({link.name: link for link in run.links(None)} | _latest(moves)).values() if link]

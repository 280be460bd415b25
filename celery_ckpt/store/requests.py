"""Words the guarded operations as JSON, for the servers that run them: PostgreSQL and Redis."""

import math
from collections.abc import Callable
from operator import attrgetter

from celery_ckpt.model.boundaries import address_of
from celery_ckpt.model.commands import CLAIM_LIMIT, INLINE_LIMIT, MAX_MESSAGES, BoundaryWrite, Claim
from celery_ckpt.model.formats import BOUNDARY, EVENT, LINK, Row
from celery_ckpt.model.records import FORMAT, Link
from celery_ckpt.model.transitions import apply_boundary_write
from celery_ckpt.model.writes import RunWrite

_LIMITS = {"format": FORMAT, "inline_limit": INLINE_LIMIT, "claim_limit": CLAIM_LIMIT, "max_messages": MAX_MESSAGES}
_SET_BY_BOUNDARIES = ("writes", "doubt", "resolved", "last_write", "crashes", "begun", "fingerprint")
_set_by_boundaries = attrgetter(*(LINK.paths[name] for name in _SET_BY_BOUNDARIES))
BOUNDARY_FIELDS = (*_SET_BY_BOUNDARIES, "done", "total", "spent")


def of_claim(claim: Claim) -> Row:
    """Return the request for a claim."""
    return {"run": claim.ticket.run, "link": claim.ticket.link, **_LIMITS, "claim": _claim(claim)}


def _claim(claim: Claim) -> Row:
    ticket = claim.ticket
    return {
        "ticket": {
            "link": ticket.link,
            "epoch": ticket.epoch,
            "task_id": ticket.task_id,
            "lane": ticket.lane,
            "fuse": ticket.fuse,
        },
        "token": claim.token,
        "holder": claim.holder,
        "worker": claim.worker,
        "lease": claim.lease,
        "crash_limit": claim.crash_limit,
        "park_on_crash": claim.park_on_crash,
        "stale_after": claim.stale_after if math.isfinite(claim.stale_after) else None,
        "has_run": claim.has_run,
        "fused_at": claim.fused_at,
    }


def boundary_fields(write: BoundaryWrite) -> Row:
    """Return the stored fields that a running attempt's write gives its link."""
    after = apply_boundary_write(write)
    fields = dict(zip(_SET_BY_BOUNDARIES, _set_by_boundaries(after), strict=True)) if write.number else {}
    if write.progress:
        fields |= {"done": after.done, "total": after.total}
    return fields | {"spent": True} if after.spent else fields


def of_boundary(run_id: str, write: BoundaryWrite) -> Row:
    """Return the request that saves a boundary. Its data goes apart."""
    return {
        "run": run_id,
        **_LIMITS,
        "link": write.link.name,
        "token": write.link.lease.token,
        "writes": write.link.writes,
        "number": write.number,
        "lease": write.lease,
        "marked_at": write.mark and write.mark.set_at,
        "fields": boundary_fields(write),
        "boundary": write.boundary and BOUNDARY.dump(write.boundary) | {"data": None, "at": write.since},
        "duration": write.duration,
    }


def of_write(write: RunWrite, state_of: Callable[[Link], Row]) -> Row:
    """Return what the requests for a write have in common. New records and values are each server's own matter."""
    given = [[*notice[:3], parts] for notice, parts in write.given.items()]
    awaited, link = address_of(write.signal) if write.signal else (None, None)
    return {
        "run": write.run_id,
        **_LIMITS,
        "grace": write.grace,
        "event": write.event and EVENT.dump(write.event),
        "expect": write.expect,
        "if_not_ended": write.if_not_ended,
        "guards": write.guards,
        "signal": awaited,
        "signal_link": link,
        "taken": [notice[:3] for notice in write.taken],
        "given": given,
        "fields": write.fields,
        "counts": {name: count for name, count in write.counts.items() if count},
        "positions": len(write.added),
        "moves": [[b.name, a and state_of(a), a and a.blockers - b.blockers] for b, a in write.moves],
        "ready": write.ready,
        "releases": write.releases,
        "renewed": write.renewed,
        "notices": write.new_notices,
        "counter": write.counter,
        "terms": write.terms,
        "ending": write.ending and write.ending._asdict(),
        "claim": write.next_claim and _claim(write.next_claim),
    }

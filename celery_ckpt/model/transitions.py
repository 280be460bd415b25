"""How a record changes. A store applies these atomically and adds no rules of its own."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from celery_ckpt.model.records import Link, RunRecord
from celery_ckpt.model.requests import Amendment, Claim, Outcome, Submission
from celery_ckpt.model.states import LINK_STATES, MOVES, LinkState, run_state

OUT_OF_OUTBOX: dict[str, Any] = {"send_at": None, "sent_at": None, "resend_at": None}
_NO_LEASE: dict[str, Any] = {"token": None, "holder": None, "lease_until": None}


@dataclass(frozen=True, slots=True)
class Moment:
    now: float
    grace: float  # how long the caller has to publish what it queues


def moved(link: Link, state: LinkState, **changes: Any) -> Link:
    if state not in MOVES[link.state]:
        raise AssertionError(f"link {link.name!r} cannot go from {link.state} to {state}")
    return replace(link, state=state, **{**OUT_OF_OUTBOX, **_NO_LEASE, **changes})


def queued(link: Link, at: Moment, delay: float = 0.0, not_before: float | None = None) -> Link:
    due_at = max(at.now + delay, not_before or 0.0)
    send_at = due_at if due_at > at.now else at.now + at.grace
    return moved(
        link,
        "QUEUED",
        epoch=link.epoch + 1,
        queued_at=at.now,
        due_at=due_at,
        send_at=send_at,
        sends=0,
        send_failures=0,
    )


def released(link: Link, at: Moment) -> Link:
    """Queue a link if nothing blocks it any more."""
    return link if link.blockers else queued(link, at, link.delay, link.not_before)


def send_later(link: Link, send_at: float) -> Link:
    return replace(link, send_at=send_at, sent_at=None, resend_at=None)


def is_due(link: Link, now: float) -> bool:
    return link.send_at is not None and link.due_at is not None and link.due_at <= now


def may_claim(run: RunRecord, link: Link, claim: Claim) -> bool:
    current = (link.epoch, link.task_id) == (claim.ticket.epoch, claim.ticket.task_id)
    return link.state == "QUEUED" and current and not run.cancelled


def started(link: Link, claim: Claim, now: float) -> Link:
    return moved(
        link,
        "STARTED",
        attempts=link.attempts + 1,
        started_at=now,
        finished_at=None,
        worker=claim.worker,
        token=claim.token,
        holder=claim.holder,
        lease_until=now + claim.lease,
        crash_limit=claim.crash_limit,
        park_on_crash=claim.park_on_crash,
        lane=claim.ticket.lane,
    )


def finished(link: Link, outcome: Outcome, at: Moment) -> Link:
    link = replace(
        link,
        error=outcome.event.error,
        parked_by=outcome.parked_by,
        retries=link.retries + outcome.retried,
        crashes=link.crashes + outcome.crashed,
        finished_at=at.now,
    )
    if outcome.retry_options is not None:
        link = replace(link, retry_options=outcome.retry_options, lane=None)
    if outcome.state == "QUEUED":
        return queued(link, at, outcome.delay, outcome.not_before)
    return moved(link, outcome.state)


def may_amend(run: RunRecord, amendment: Amendment) -> bool:
    seen = amendment.seen
    if amendment.any_revision:
        return (run.state, run.cancelled) == (seen.state, seen.cancelled)
    return run.revision == seen.revision


def created(submission: Submission, now: float) -> RunRecord:
    links = submission.plan.links
    blocked = sum(bool(link.blockers) for link in links)
    tally: dict[LinkState, int] = {**dict.fromkeys(LINK_STATES, 0), "PENDING": blocked, "QUEUED": len(links) - blocked}
    return RunRecord(
        id=submission.run_id,
        state=run_state(tally, cancelled=False, ended=False),
        tally=tally,
        revision=1,
        state_revision=1,
        cancelled=False,
        last_link=links[-1].name,
        ended_by=None,
        root_id=submission.root_id,
        reply_to=submission.reply_to,
        announce_at=None,
        created_at=now,
        updated_at=now,
    )


def revised(run: RunRecord, moves: Iterable[tuple[Link, Link]], at: Moment) -> RunRecord:
    """The run's next revision, after each link went from the first of a pair to the second."""
    tally = dict(run.tally)
    for before, after in moves:
        tally[before.state] -= 1
        tally[after.state] += 1
    state = run_state(tally, cancelled=run.cancelled, ended=run.ended_by is not None)
    run = replace(run, tally=tally, revision=run.revision + 1, updated_at=at.now)
    if state == run.state:
        return run
    announce_at = None if run.reply_to is None else at.now + at.grace
    return replace(run, state=state, state_revision=run.revision, announce_at=announce_at)

"""Holds the transactions that move a run on. Each is written once, against a `RunView` of any backend."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from celery_ckpt.model import transitions
from celery_ckpt.model.boundaries import SIGNALS, Boundary, BoundaryKey
from celery_ckpt.model.commands import (
    INLINE_LIMIT,
    BoundaryRead,
    BoundaryWrite,
    Change,
    Claim,
    Inputs,
    Outcome,
    Plan,
    RunUpdate,
    Submission,
)
from celery_ckpt.model.graph import has_started, merge_plan, tasks_of, with_successors
from celery_ckpt.model.records import Event, Link
from celery_ckpt.model.states import LINK_STATES
from celery_ckpt.model.transitions import Moment, Move
from celery_ckpt.store import queries, revision, revisits
from celery_ckpt.store.revision import (
    MAX_MESSAGES,
    add_plan,
    change_of,
    release_ready,
    release_successors,
    save_revision,
)
from celery_ckpt.store.view import RunView

# Ends of an attempt after which the world may have changed.
_BREAKS = ("crashed", "handed over", "stopped")


def create_run(run: RunView, submission: Submission, grace: float) -> Change:
    """Add a new run's links, and queue the first ones."""
    at = Moment(run.record.created_at, grace)
    run.add_values({(name, "continuation"): data for name, data in submission.continuations.items()})
    return save_revision(run, add_plan(run, submission.plan, at), at, submission.event)


def attach_continuation(run: RunView, name: str, continuation: bytes, grace: float) -> Change:
    """Add the stock canvas of a repeated submission. If the run has ended, that hears of it at once."""
    before = run.record
    if not run.values([(name, "continuation")], 0):
        run.add_values({(name, "continuation"): continuation})
        waiting = replace(before, continuations=(*before.continuations, name))
        run.save_run(transitions.notify_continuations(waiting, [name], Moment(run.now(), grace)))
    return Change(run.record, (), run.record.notices[len(before.notices) :])


def wake_link(run: RunView, name: str) -> Change | None:
    """Queue a link whose wait is over, for the next sweep to send."""
    for link in run.links([name]):
        at = Moment(run.now(), 0.0)
        if link.state == "WAITING" and link.outbox.send_at is not None and link.outbox.send_at <= at.now:
            return save_revision(
                run, [(link, transitions.enqueue(link, at))], at, Event("woke", "sweeper", link=name), interrupted=True
            )
    return None


class ClaimResult(NamedTuple):
    """What a claim changed, and the link and inputs that it gave."""

    change: Change
    link: Link | None = None  # None if it was held back
    inputs: Inputs | None = None  # None if they are large: those are not read while others wait for the run
    next_link: tuple[Link, bytes] | None = None


def claim_link(run: RunView, claim: Claim) -> ClaimResult | None:
    """Start an attempt if the ticket is the link's newest and the link is queued. Otherwise return None.

    Of several copies of a message, only the first finds the link queued. A claim whose reply was lost finds its own
    token, and succeeds again.
    """
    for link in run.links([claim.ticket.link]):
        now = run.now()
        if link.is_held_by(claim.token):
            mine = transitions.renew_lease(link, now + claim.lease)
            run.save_link(link, mine)
            change = Change(run.record, ())
        elif not transitions.may_claim(run.record, link, claim):
            return None
        elif _came_late(run, link, claim) and any(
            other.result.fingerprint and other.committed for other in run.links(None)
        ):
            at, event = Moment(now, 0.0), Event("held", claim.worker, "its message came late", link=link.name)
            return ClaimResult(save_revision(run, [(link, transitions.enqueue(link, at))], at, event, interrupted=True))
        else:
            mine = transitions.start_attempt(link, claim, now)
            action = "checking" if link.revisit == "check" else "started"
            event = Event(action, claim.worker, link=link.name, attempt=mine.attempts)
            record = run.record
            if claim.fused_at is not None:
                record = replace(record, fused={**record.fused, claim.holder: link.name})
            change = save_revision(run, [(link, mine)], Moment(now, 0.0), event, record=record)
        next_link = queries.find_next_link(run, mine) if claim.ticket.fuse else None
        return ClaimResult(change, mine, queries.read_inputs(run, mine, INLINE_LIMIT), next_link)
    return None


def claim_next(run: RunView, ended: Change, next_claim: Claim) -> tuple[Change, ClaimResult | None]:
    """Claim the link that a finish has just queued, unless the plan has changed since it was chosen."""
    others = tuple(message for message in ended.messages if message.link.name != next_claim.ticket.link)
    chosen = len(others) < len(ended.messages) and run.record.size == next_claim.fused_at
    # Or the finish is a repeat, and has claimed it already.
    mine = chosen or any(link.is_held_by(next_claim.token) for link in run.links([next_claim.ticket.link]))
    started = claim_link(run, next_claim) if mine else None
    return replace(ended, messages=others) if started else ended, started


def _came_late(run: RunView, link: Link, claim: Claim) -> bool:
    """Return whether a message is so late that the run's inputs must be checked first.

    That happens only once to a link, or in a backlog it would never start.
    """
    late = run.record.guarded and run.now() - (link.due_at or 0.0) >= claim.stale_after
    return late and link.asked_at is None and link.revisit is None and not claim.has_run


def finish_attempt(
    run: RunView, name: str, token: str, outcome: Outcome, grace: float, if_lapsed: bool
) -> Change | None:
    """Commit an outcome: store its result, end the lease, and queue the links that waited for it.

    Return None if `token` no longer holds the link. That is the fence against a stale worker.
    """
    link = next(iter(run.links([name])), None)
    at = Moment(run.now(), grace)
    if link is None or not link.is_held_by(token):
        # History outlasts the link's own state, which a retry or a rewind may have replaced by now.
        if run.ending_of(token) != outcome.event.action:
            return None
        return change_of(run, run.links([name, *link.plan.successors[:MAX_MESSAGES]]) if link else [], at.now)
    if (if_lapsed and (link.lease.until or 0.0) > at.now) or link.has_lost(outcome.writes):
        return None

    after = transitions.end_attempt(link, outcome, at)
    if after.awaits and _has_signal(run, (name, after.awaits)):
        after = transitions.enqueue(after, at)
    moves: list[Move] = [(link, after)]
    if outcome.need:
        moves += revisits.start_renewal(run, after, outcome.need, at)
    if outcome.result is not None:
        run.drop_values([(name, "result")] if link.revisit else [])
        run.add_values({(name, "result"): outcome.result})
    if outcome.retry_call is not None:
        run.drop_values([(name, outcome.retry_kind)])
        run.add_values({(name, outcome.retry_kind): outcome.retry_call})
    shares_errbacks = run.record.shares_errbacks
    if plan := outcome.replacement:
        # What waited for this link now waits for the last of its replacement.
        links = (with_successors(new, link.plan.successors) if new.name == plan.last else new for new in plan.links)
        if run.record.reshaped:
            run.drop_values([(member, "call") for member in plan.calls])
        if outcome.members is not None:
            run.drop_values([(name, "members")])
            run.add_values({(name, "members"): outcome.members})
        moves += add_plan(run, replace(plan, links=tuple(links)), at)
        shares_errbacks |= plan.shares_errbacks
    elif outcome.state == "SUCCESS" and not (outcome.ends_run or link.revisit):
        moves += release_successors(run, [link], at)
    event = replace(outcome.event, link=name, attempt=link.attempts, state=after.state, task_id=link.task_id)
    ended_by = run.record.ended_by or (name if after.ends_run else None)
    if outcome.crashed:
        run.count("recoveries" if after.state == "QUEUED" else "unrecovered", 1)
    interrupted = event.action in _BREAKS and link.revisit != "check"
    fused = {holder: held for holder, held in run.record.fused.items() if held != name}
    record = replace(run.record, ended_by=ended_by, shares_errbacks=shares_errbacks, fused=fused)
    change = save_revision(run, moves, at, event, record=record, token=token, interrupted=interrupted)
    if run.record.transients and after.state == "SUCCESS":
        return replace(change, dropped=revision.drop_used_results(run, after))
    return change


def _has_signal(run: RunView, key: BoundaryKey) -> bool:
    """Return whether a wait's signal is there. It may have come since the body looked, and woken nothing."""
    return any(
        wait.kind == "wait" and run.boundaries([(SIGNALS, wait.digest)]) for wait in run.boundaries([key]).values()
    )


def read_boundaries(run: RunView, name: str, token: str, keys: Collection[BoundaryKey]) -> BoundaryRead | None:
    """Return boundaries, the time and whether the run has halted, or None if `token` has lost the link."""
    if not any(link.is_held_by(token) for link in run.links([name])):
        return None
    # The time comes first, so that a signal which is not found was not there by then.
    now = run.now()
    return BoundaryRead(run.record.halted, now, run.boundaries(keys))


def save_boundary(run: RunView, write: BoundaryWrite) -> BoundaryRead | None:
    """Store a running attempt's write, or return None if its token has lost the link."""
    for link in run.links([write.link]):
        if link.is_held_by(write.token) and not link.has_lost(write.writes):
            now = run.now()
            run.save_link(link, after := transitions.apply_boundary_write(link, write, now))
            if boundary := write.boundary:
                until = boundary.until if write.duration is None else now + write.duration
                boundary = replace(boundary, at=write.since or now, until=until)
                run.save_boundaries({boundary.key: boundary})
            return BoundaryRead(run.record.halted, now, {boundary.key: boundary} if boundary else {}, after.writes)
    return None


def mark_spent(run: RunView, name: str) -> None:
    """Record that one of a link's idempotency keys may have been used."""
    for link in run.links([name]):
        run.save_link(link, replace(link, spent=True))


def update_run(run: RunView, update: RunUpdate, grace: float) -> Change | None:
    """Apply an operator's update, or return None if the run is no longer as it expects."""
    if not transitions.may_update(run.record, update, run.links([link.name for link in update.depends_on])):
        return None
    if update.signal:
        return _add_signal(run, update, update.signal, grace)
    at = Moment(run.now(), grace)
    run.drop_values(update.values)
    run.add_values({key: value for key, value in update.values.items() if value is not None})
    if update.plan:
        return _replan(run, update.plan, update.event, at)
    wanted = {link.name: link for link in update.links}
    moves: list[Move] = [(link, wanted.get(link.name)) for link in run.links([*wanted, *update.dropped])]
    if update.depends_on:
        # Since the links were read, siblings that they wait for may have committed, or a replan rewired them.
        moves = [(old, old and new and replace(new, plan=old.plan, blockers=old.blockers)) for old, new in moves]
    run.save_boundaries(update.boundaries)
    moves += release_successors(
        run, [new for old, new in moves if old and new and new.committed and not old.committed], at
    )
    record = replace(
        run.record,
        cancelled=update.cancelled,
        ended_by=update.ended_by,
        continuations=tuple(name for name in run.record.continuations if name not in update.retired),
        reshaped=run.record.reshaped or bool(update.dropped),
        trusted_since=update.trusted_since or run.record.trusted_since,
    )
    return save_revision(run, moves, at, update.event, record=record, interrupted=True)


def _replan(run: RunView, plan: Plan, event: Event, at: Moment) -> Change:
    old = run.links(None)
    links = merge_plan(old, plan)
    started = {link.name for link in old if has_started(link) or link.plan.parent}
    for link in old:
        run.save_link(link, None)
    run.add_links(links)
    run.drop_values([(link.name, "call") for link in old if link.name not in started])
    run.add_values({(name, "call"): call for name, call in plan.calls.items() if name not in started})
    states = Counter(link.state for link in tasks_of(links))
    record = replace(
        run.record,
        tally={state: states[state] for state in LINK_STATES},
        size=run.record.size + len(links),
        last_link=plan.last,
        reshaped=True,
        shares_errbacks=run.record.shares_errbacks or plan.shares_errbacks,
    )
    return save_revision(run, release_ready(run, links, at), at, event, record=record, interrupted=True)


def _add_signal(run: RunView, update: RunUpdate, signal: Boundary, grace: float) -> Change | None:
    if run.boundaries([signal.key]):
        return None
    since = run.events(range(update.expected.revision + 1, run.record.revision + 1))
    candidates = run.links({*update.wakes, *(event.link or "" for event in since if event.state == "WAITING")})
    waits = run.boundaries([(link.name, link.awaits) for link in candidates if link.awaits])
    woken = {wait.link for wait in waits.values() if wait.digest == signal.name}
    at = Moment(run.now(), grace)
    run.save_boundaries({signal.key: replace(signal, at=at.now)})
    moves = [(link, transitions.enqueue(link, at)) for link in candidates if link.name in woken]
    return save_revision(run, moves, at, update.event, interrupted=True)

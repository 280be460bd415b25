"""The transactions that move a run on, each written against a view of it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from celery_ckpt.model import transitions
from celery_ckpt.model.boundaries import SIGNALS, Boundary, BoundaryKey
from celery_ckpt.model.records import Event, Link
from celery_ckpt.model.requests import INLINE_LIMIT, Amendment, Change, Claim, Inputs, Outcome, Plan, Submission
from celery_ckpt.model.transitions import Moment, Move
from celery_ckpt.store import reading
from celery_ckpt.store.backend import RunView

# Of a wide fan-out, the caller publishes this many, and sweepers share the rest.
MAX_DISPATCHES = 100


def create(run: RunView, submission: Submission, grace: float) -> Change:
    at = Moment(run.record.created_at, grace)
    run.add_values({(name, "continuation"): data for name, data in submission.continuations.items()})
    return _revise(run, _add(run, submission.plan, at), at, submission.event)


def attach(run: RunView, name: str, continuation: bytes, grace: float) -> Change:
    before = run.record
    if not run.values([(name, "continuation")], 0):
        run.add_values({(name, "continuation"): continuation})
        waiting = replace(before, continuations=(*before.continuations, name))
        run.save_run(transitions.continued(waiting, [name], Moment(run.now(), grace)))
    return Change(run.record, (), run.record.notices[len(before.notices) :])


def amend(run: RunView, amendment: Amendment, grace: float) -> Change | None:
    if not transitions.may_amend(run.record, amendment):
        return None
    if amendment.signal:
        return _signal(run, amendment, amendment.signal, grace)
    wanted = {link.name: link for link in amendment.links}
    moves: list[Move] = [(link, wanted.get(link.name)) for link in run.links([*wanted, *amendment.dropped])]
    at = Moment(run.now(), grace)
    run.drop_values(amendment.values)
    run.add_values({key: value for key, value in amendment.values.items() if value is not None})
    run.save_boundaries(amendment.boundaries)
    moves += _following(run, [link for link in amendment.links if link.state == "SUCCESS"], at)
    continuations = tuple(name for name in run.record.continuations if name not in amendment.retired)
    fields = {"cancelled": amendment.cancelled, "ended_by": amendment.ended_by, "continuations": continuations}
    return _revise(run, moves, at, amendment.event, None, **fields)


def _signal(run: RunView, amendment: Amendment, signal: Boundary, grace: float) -> Change | None:
    if run.boundaries([signal.key]):
        return None
    since = run.events(range(amendment.seen.revision + 1, run.record.revision + 1))
    candidates = run.links({*amendment.wakes, *(event.link or "" for event in since if event.state == "WAITING")})
    waits = run.boundaries([(link.name, link.awaits) for link in candidates if link.awaits])
    woken = {wait.link for wait in waits.values() if wait.digest == signal.name}
    at = Moment(run.now(), grace)
    run.save_boundaries({signal.key: replace(signal, at=at.now)})
    moves = [(link, transitions.queued(link, at)) for link in candidates if link.name in woken]
    return _revise(run, moves, at, amendment.event)


def wake(run: RunView, name: str) -> None:
    """Queue a link whose wait is over, for the next sweep to send."""
    for link in run.links([name]):
        at = Moment(run.now(), 0.0)
        if link.state == "WAITING" and link.send_at is not None and link.send_at <= at.now:
            _revise(run, [(link, transitions.queued(link, at))], at, Event("woke", "sweeper", link=name))


def claim(run: RunView, claim: Claim) -> tuple[Link, Inputs | None] | None:
    """The inputs are None if they are large: those are not read while others wait for the run."""
    for link in run.links([claim.ticket.link]):
        now = run.now()
        if link.token == claim.token:
            mine = replace(link, lease_until=now + claim.lease)
            run.save_link(link, mine)
        elif transitions.may_claim(run.record, link, claim):
            mine = transitions.started(link, claim, now)
            event = Event("started", claim.worker, link=link.name, attempt=mine.attempts)
            _revise(run, [(link, mine)], Moment(now, 0.0), event)
        else:
            return None
        return mine, reading.inputs(run, mine, INLINE_LIMIT)
    return None


def finish(run: RunView, name: str, token: str, outcome: Outcome, grace: float, if_lapsed: bool) -> Change | None:
    link = next(iter(run.links([name])), None)
    at = Moment(run.now(), grace)
    if link is None or link.token != token:
        # History outlasts the link's own state, which a retry or a rewind may have replaced by now.
        if run.ending_of(token) != outcome.event.action:
            return None
        return _change(run, run.links([name, *link.successors[:MAX_DISPATCHES]]) if link else [], at.now)
    if if_lapsed and (link.lease_until or 0.0) > at.now:
        return None

    after = transitions.finished(link, outcome, at)
    if after.awaits and _is_answered(run, (name, after.awaits)):
        after = transitions.queued(after, at)
    moves: list[Move] = [(link, after)]
    if outcome.result is not None:
        run.add_values({(name, "result"): outcome.result})
    if outcome.retry_call is not None:
        run.drop_values([(name, "retry")])
        run.add_values({(name, "retry"): outcome.retry_call})
    shares_errbacks = run.record.shares_errbacks
    if plan := outcome.replacement:
        # What waited for this link now waits for the last of its replacement.
        links = (replace(new, successors=link.successors) if new.name == plan.last else new for new in plan.links)
        moves += _add(run, replace(plan, links=tuple(links)), at)
        shares_errbacks |= plan.shares_errbacks
    elif outcome.state == "SUCCESS" and not outcome.ends_run:
        moves += _following(run, [link], at)
    event = replace(outcome.event, link=name, attempt=link.attempts, state=after.state, task_id=link.task_id)
    ended_by = run.record.ended_by or (name if outcome.ends_run else None)
    return _revise(run, moves, at, event, token, ended_by=ended_by, shares_errbacks=shares_errbacks)


def _is_answered(run: RunView, key: BoundaryKey) -> bool:
    """A signal may have come since the body looked for it, and found no link to wake."""
    return any(
        wait.kind == "wait" and run.boundaries([(SIGNALS, wait.digest)]) for wait in run.boundaries([key]).values()
    )


def _add(run: RunView, plan: Plan, at: Moment) -> list[Move]:
    run.add_links(plan.links)
    run.add_values({(name, "call"): call for name, call in plan.calls.items()})
    first = [(link, transitions.released(link, at)) for link in plan.links if not link.blockers]
    empty_joins = [after for _, after in first if after.state == "SUCCESS"]
    return [*((None, link) for link in plan.links), *first, *_following(run, empty_joins, at)]


def _following(run: RunView, committed: list[Link], at: Moment) -> list[Move]:
    """Release what waited for these links. A join that is released commits, and releases more."""
    moves: list[Move] = []
    while committed:
        for ready in run.unblock(committed.pop().successors):
            after = transitions.released(ready, at)
            moves.append((ready, after))
            if after.state == "SUCCESS":
                committed.append(after)
    return moves


def _change(run: RunView, candidates: Iterable[Link], now: float) -> Change:
    due = islice((link for link in candidates if transitions.is_due(link, now)), MAX_DISPATCHES)
    return Change(run.record, () if run.record.halted else tuple(reading.dispatch(run, link, now) for link in due))


def _revise(
    run: RunView, moves: Sequence[Move], at: Moment, event: Event, token: str | None = None, **fields: Any
) -> Change:
    due: list[Link] = []
    for before, after in moves:
        if after is not None and transitions.is_due(after, at.now):
            if len(due) < MAX_DISPATCHES:
                due.append(after)
            else:
                after = transitions.send_later(after, at.now)
        if before is not None:
            run.save_link(before, after)
    known = len(run.record.notices)
    run.save_run(transitions.revised(replace(run.record, **fields), moves, at))
    run.log(replace(event, at=at.now), token)
    return replace(_change(run, due, at.now), notices=run.record.notices[known:])

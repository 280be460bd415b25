"""The transactions that move a run on, each written against a view of it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from celery_ckpt.model import transitions
from celery_ckpt.model.records import Event, Link
from celery_ckpt.model.requests import INLINE_LIMIT, Amendment, Change, Claim, Dispatch, Inputs, Outcome, Submission
from celery_ckpt.model.transitions import Moment
from celery_ckpt.store.backend import RunView, ValueKey


def create(run: RunView, submission: Submission, grace: float) -> Change:
    at = Moment(run.record.created_at, grace)
    links = [transitions.released(link, at) for link in submission.plan.links]
    run.add_links(links)
    run.add_values({(name, "call"): call for name, call in submission.plan.calls.items()})
    run.log(replace(submission.event, at=at.now))
    return _change(run, links, at.now)


def amend(run: RunView, amendment: Amendment, grace: float) -> Change | None:
    if not transitions.may_amend(run.record, amendment):
        return None
    wanted = {link.name: link for link in amendment.links}
    moves = [(link, wanted[link.name]) for link in run.links(wanted)]
    at = Moment(run.now(), grace)
    run.drop_values(amendment.values)
    run.add_values({key: value for key, value in amendment.values.items() if value is not None})
    _revise(run, moves, at, amendment.event, cancelled=amendment.cancelled, ended_by=amendment.ended_by)
    return _change(run, amendment.links, at.now)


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
        return mine, inputs(run, mine, INLINE_LIMIT)
    return None


def finish(run: RunView, name: str, token: str, outcome: Outcome, grace: float, if_lapsed: bool) -> Change | None:
    [link] = run.links([name])
    at = Moment(run.now(), grace)
    if link.token != token:
        # History outlasts the link's own state, which a retry or a rewind may have replaced by now.
        if run.ending_of(token) != outcome.event.action:
            return None
        return _change(run, run.links([name, *link.successors]), at.now)
    if if_lapsed and (link.lease_until or 0.0) > at.now:
        return None

    moves = [(link, transitions.finished(link, outcome, at))]
    if outcome.result is not None:
        run.add_values({(name, "result"): outcome.result})
    if outcome.retry_call is not None:
        run.drop_values([(name, "retry")])
        run.add_values({(name, "retry"): outcome.retry_call})
    if outcome.state == "SUCCESS" and not outcome.ends_run:
        moves += [(ready, transitions.released(ready, at)) for ready in run.unblock(link.successors)]
    event = replace(outcome.event, link=name, attempt=link.attempts)
    _revise(run, moves, at, event, token, ended_by=name if outcome.ends_run else run.record.ended_by)
    return _change(run, [after for _, after in moves], at.now)


def inputs(run: RunView, link: Link, limit: int | None) -> Inputs | None:
    """None if they come to more than `limit` bytes. A value that is missing reads as empty."""
    call: ValueKey = (link.name, "call")
    retry: ValueKey = (link.name, "retry")
    results: list[ValueKey] = [] if link.immutable else [(name, "result") for name in link.after]
    if limit is not None and len(results) > limit // 64:
        return None
    found = run.values([call, retry, *results], limit)
    parts = [found.get(key, b"") for key in ([retry] if retry in found else [call, *results])]
    whole = [part for part in parts if part is not None]
    if len(whole) < len(parts) or (limit is not None and sum(map(len, whole)) > limit):
        return None
    return Inputs(whole[0], tuple(whole[1:]))


def dispatch(run: RunView, link: Link, now: float) -> Dispatch:
    return Dispatch(
        run_id=run.record.id,
        link=link,
        inputs=inputs(run, link, INLINE_LIMIT),
        root_id=run.record.root_id,
        parent_id=run.task_id(link.after[-1]) if link.after else None,
        stamp=now,
    )


def _change(run: RunView, candidates: Iterable[Link], now: float) -> Change:
    due = [] if run.record.cancelled else [link for link in candidates if transitions.is_due(link, now)]
    return Change(run.record, tuple(dispatch(run, link, now) for link in due))


def _revise(
    run: RunView, moves: Sequence[tuple[Link, Link]], at: Moment, event: Event, token: str | None = None, **fields: Any
) -> None:
    for before, after in moves:
        run.save_link(before, after)
    run.save_run(transitions.revised(replace(run.record, **fields), moves, at))
    run.log(replace(event, at=at.now), token)

"""The transactions of an operator's actions."""

from collections import Counter

from celery_ckpt.model import transitions
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.copying import replace
from celery_ckpt.model.graph import tasks_of
from celery_ckpt.model.records import PLAN_FIELDS, Event
from celery_ckpt.model.replanning import has_started, replanned
from celery_ckpt.model.requests import Amendment, Change, Plan
from celery_ckpt.model.states import LINK_STATES
from celery_ckpt.model.transitions import Moment, Move
from celery_ckpt.store.backend import RunView
from celery_ckpt.store.revising import following, released, revise


def amend(run: RunView, amendment: Amendment, grace: float) -> Change | None:
    if not transitions.may_amend(run.record, amendment, run.links([link.name for link in amendment.judged_by])):
        return None
    if amendment.signal:
        return _signal(run, amendment, amendment.signal, grace)
    at = Moment(run.now(), grace)
    run.drop_values(amendment.values)
    run.add_values({key: value for key, value in amendment.values.items() if value is not None})
    if amendment.plan:
        return _replan(run, amendment.plan, amendment.event, at)
    wanted = {link.name: link for link in amendment.links}
    moves: list[Move] = [(link, wanted.get(link.name)) for link in run.links([*wanted, *amendment.dropped])]
    if amendment.judged_by:
        # Since the links were read, siblings that they wait for may have committed, or a replan rewired them.
        kept = ("blockers", *PLAN_FIELDS)
        moves = [
            (old, old and new and replace(new, **{name: getattr(old, name) for name in kept})) for old, new in moves
        ]
    run.save_boundaries(amendment.boundaries)
    moves += following(run, [new for old, new in moves if old and new and new.committed and not old.committed], at)
    continuations = tuple(name for name in run.record.continuations if name not in amendment.retired)
    fields = {"cancelled": amendment.cancelled, "ended_by": amendment.ended_by, "continuations": continuations}
    reshaped = run.record.reshaped or bool(amendment.dropped)
    trusted_since = amendment.trusted_since or run.record.trusted_since
    return revise(run, moves, at, amendment.event, None, True, reshaped=reshaped, trusted_since=trusted_since, **fields)


def _replan(run: RunView, plan: Plan, event: Event, at: Moment) -> Change:
    old = run.links(None)
    links = replanned(old, plan)
    started = {link.name for link in old if has_started(link) or link.parent}
    for link in old:
        run.save_link(link, None)
    run.add_links(links)
    run.drop_values([(link.name, "call") for link in old if link.name not in started])
    run.add_values({(name, "call"): call for name, call in plan.calls.items() if name not in started})
    states = Counter(link.state for link in tasks_of(links))
    fields = {
        "tally": {state: states[state] for state in LINK_STATES},
        "size": run.record.size + len(links),
        "last_link": plan.last,
        "reshaped": True,
        "shares_errbacks": run.record.shares_errbacks or plan.shares_errbacks,
    }
    return revise(run, released(run, links, at), at, event, None, True, **fields)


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
    return revise(run, moves, at, amendment.event, interrupted=True)

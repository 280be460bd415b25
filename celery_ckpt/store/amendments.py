"""The transactions of an operator's actions."""

from collections import Counter

from celery_ckpt.model import transitions
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.commands import Change, Plan, RunUpdate
from celery_ckpt.model.copying import replace
from celery_ckpt.model.graph import has_started, merge_plan, tasks_of
from celery_ckpt.model.records import PLAN_FIELDS, Event
from celery_ckpt.model.states import LINK_STATES
from celery_ckpt.model.transitions import Moment, Move
from celery_ckpt.store.backend import RunView
from celery_ckpt.store.revising import release_ready, release_successors, save_revision


def update_run(run: RunView, update: RunUpdate, grace: float) -> Change | None:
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
        kept = ("blockers", *PLAN_FIELDS)
        moves = [
            (old, old and new and replace(new, **{name: getattr(old, name) for name in kept})) for old, new in moves
        ]
    run.save_boundaries(update.boundaries)
    moves += release_successors(
        run, [new for old, new in moves if old and new and new.committed and not old.committed], at
    )
    continuations = tuple(name for name in run.record.continuations if name not in update.retired)
    fields = {"cancelled": update.cancelled, "ended_by": update.ended_by, "continuations": continuations}
    reshaped = run.record.reshaped or bool(update.dropped)
    trusted_since = update.trusted_since or run.record.trusted_since
    return save_revision(
        run, moves, at, update.event, None, True, reshaped=reshaped, trusted_since=trusted_since, **fields
    )


def _replan(run: RunView, plan: Plan, event: Event, at: Moment) -> Change:
    old = run.links(None)
    links = merge_plan(old, plan)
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
    return save_revision(run, release_ready(run, links, at), at, event, None, True, **fields)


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

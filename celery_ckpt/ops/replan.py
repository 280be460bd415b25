"""Plans a run's change to a new chain."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.adapter.protocols import App, Canvas
from celery_ckpt.engine.core import Engine
from celery_ckpt.engine.members import digests_of, dump_members, read_members
from celery_ckpt.engine.submit import link_difference, plan_difference
from celery_ckpt.errors import InvalidAction, UnreadableValue
from celery_ckpt.model import actions
from celery_ckpt.model.commands import Plan, RunUpdate
from celery_ckpt.model.graph import has_started, merge_plan, predecessors
from celery_ckpt.model.members import (
    PLAN,
    Members,
    as_member,
    identify,
    inherit_counts,
    record_progress,
    spent_among,
    stem_of,
    unfinished_among,
)
from celery_ckpt.model.records import Event, Link, Snapshot
from celery_ckpt.model.transitions import Moment
from celery_ckpt.payload.compare import difference
from celery_ckpt.planner.compile import plan_of
from celery_ckpt.planner.links import Origin
from celery_ckpt.planner.matching import mark_done_by_hand
from celery_ckpt.planner.shapes import kind_of


def replan(app: App, engine: Engine, chain: Canvas, snapshot: Snapshot, _at: Moment, event: Event) -> RunUpdate | None:
    """Plan a run's change to a new chain. Refuse one that alters a started link, or shifts a spent link's keys."""
    kind_of(chain)
    run = snapshot.run
    links = engine.store.planned_links(run.id)
    if run.undo is not None:
        raise InvalidAction("Its undo has begun, so it goes forward no more. Replan it after a redo.", run_id=run.id)
    for link in links:
        if link.ended_member and link.state != "PENDING":
            raise actions.refusal(
                snapshot, link, "The run has gone on without the rest of its member. Rewind to it first."
            )
    old = {link.name: link for link in links if link.plan.parent is None}
    if run.last_link not in old:
        raise InvalidAction("It has just been given another plan. Look at it again.", run_id=run.id)
    try:
        first, last = (LinkOptions.of(link, engine.codec) for link in (links[0], old[run.last_link]))
        plan = plan_of(app, engine, chain, Origin(has_root=True, parent_id=first.parent_id), followed=last.followed)
    except TypeError as error:
        raise InvalidAction(f"The new plan does not fit its tasks: {error}", run_id=run.id) from None
    new = {link.name: link for link in plan.links}
    if not plan_difference(engine, run.id, plan) and all(
        _comparable_options(engine, old[n]) == _comparable_options(engine, new[n]) for n in new
    ):
        return None
    if run.ended_by is not None:
        raise InvalidAction("It ended the run. Rewind to it first.", run_id=run.id, link=run.ended_by)
    calls = engine.store.values(run.id, "call", old)
    for link in filter(has_started, old.values()):
        if found := _describe_change(engine, link, calls.get(link.name, b""), old, new, plan):
            advice = "Keep it as it was, with ckpt_name if its name has shifted, or rewind to before it first."
            raise actions.refusal(snapshot, link, f"It has started, and {found}. {advice}")
    earlier = _attempted_links(engine, run.id, links)
    _refuse_shifted_keys(engine, run.id, earlier, old, plan)

    def inherit(link: Link) -> Link:
        link = inherit_counts(link, member := earlier.get(link.name))
        return mark_done_by_hand(engine, run.id, link) if member and member.unmatched else link

    plan = replace(plan, links=tuple(map(inherit, plan.links)), unchanged=_unchanged_links(engine, old, calls, plan))
    dropped = {name: member for name, member in earlier.items() if name not in new}
    after = merge_plan(links, plan)
    actions.refuse_dropped(snapshot, after, [link for link in after if not link.committed])
    return RunUpdate(
        expected=run,
        event=event,
        cancelled=run.cancelled,
        plan=plan,
        depends_on=tuple(links),
        expect={"tolerated": 0},
        values={(PLAN, "members"): dump_members(dropped) if dropped else None},
    )


def _unchanged_links(engine: Engine, old: Mapping[str, Link], calls: Mapping[str, bytes], plan: Plan) -> frozenset[str]:
    """Return the links on their way that the plan repeats exactly. They may start while the plan is being stored."""
    same: set[str] = set()
    for new in plan.links:
        link = old.get(new.name)
        if (
            link is not None
            and (link.state in ("PENDING", "QUEUED") or link.plan.kind == "join")
            and replace(link.plan, successors=new.plan.successors, options=new.plan.options) == new.plan
            and all(name in same for name in link.plan.after if old[name].plan.kind == "join")
            and _comparable_options(engine, link) == _comparable_options(engine, new)
            and not link_difference(engine, link, calls.get(link.name, b""), new, plan.calls.get(new.name, b""))
        ):
            same.add(link.name)
    return frozenset(same)


def _attempted_links(engine: Engine, run_id: str, links: Sequence[Link]) -> Members:
    """Return the links of this plan and of earlier ones that have ever been queued, each with its identity."""
    planned = [link for link in links if link.plan.parent is None]
    calls = engine.store.values(run_id, "call", [link.name for link in planned])
    known = _identities(engine, run_id, planned, calls)
    tried = [link for link in planned if link.name in known and (link.attempts or link.epoch)]
    members = {link.name: known[link.name] for link in tried}
    progress = record_progress(members, tried, spent_among(links), unfinished_among(links))
    return read_members(engine, run_id, [PLAN])[PLAN] | progress


def _identities(engine: Engine, run_id: str, links: Sequence[Link], calls: Mapping[str, bytes]) -> Members:
    try:
        return identify([*map(as_member, links)], digests_of(engine.codec, calls), {}, {})
    except UnreadableValue as error:
        raise InvalidAction(f"Its arguments cannot be compared, because {error}", run_id=run_id) from None


def _refuse_shifted_keys(engine: Engine, run_id: str, earlier: Members, old: Mapping[str, Link], plan: Plan) -> None:
    """Refuse a plan that gives a spent link's name to other work by position, or its work another name."""
    new = _identities(engine, run_id, plan.links, plan.calls)
    repeats = Counter(map(stem_of, {*earlier, *old, *new}))
    elsewhere = {
        member.identity: name
        for name, member in new.items()
        if name not in plan.named and (name not in earlier or earlier[name].identity != member.identity)
    }
    for name, member in earlier.items():
        if not member.spent or name in plan.named or (name in new and new[name].identity == member.identity):
            continue
        if name in new and repeats[stem_of(name)] > 1:
            trouble = "the new plan gives its name, and so its keys, to other work"
        elif member.identity in elsewhere:
            trouble = f"the new plan gives the same work the name {elsewhere[member.identity]!r}, and so new keys"
        else:
            continue
        advice = f"Set ckpt_name={name!r} on the link that it is, and names of their own on new ones."
        raise InvalidAction(f"It may have done its work, and {trouble}. {advice}", run_id=run_id, link=name)


def _describe_change(
    engine: Engine, link: Link, call: bytes, old: Mapping[str, Link], new: Mapping[str, Link], plan: Plan
) -> str | None:
    if link.name not in new:
        return "the new plan has no such link"
    found = link_difference(engine, link, call, new[link.name], plan.calls[link.name])
    return found or difference(predecessors(link, old), predecessors(new[link.name], new), "what it comes after")


def _comparable_options(engine: Engine, link: Link) -> tuple[object, ...]:
    return LinkOptions.decode(link.plan.options, engine.codec).comparable, link.plan.delay, link.plan.not_before

"""Holds a new plan against what a run has done under the old one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.engine.core import Engine
from celery_ckpt.engine.members import digests_of, dump_members, read_members
from celery_ckpt.engine.submit import link_difference, plan_difference
from celery_ckpt.errors import InvalidAction, UnreadableValue
from celery_ckpt.model import actions
from celery_ckpt.model.commands import Plan, RunUpdate
from celery_ckpt.model.copying import replace
from celery_ckpt.model.graph import has_started, merge_plan, predecessors
from celery_ckpt.model.members import PLAN, Members, identify, inherit_counts, record_progress, spent_among, stem_of
from celery_ckpt.model.records import Event, Link, Snapshot
from celery_ckpt.model.transitions import Moment
from celery_ckpt.payload.compare import difference
from celery_ckpt.planner.compile import plan_of
from celery_ckpt.planner.shapes import kind_of


def replan(app: Any, engine: Engine, chain: Any, snapshot: Snapshot, _at: Moment, event: Event) -> RunUpdate | None:
    kind_of(chain)
    run = snapshot.run
    # As they were planned, not as replacements have spliced them.
    links = engine.store.read(run.id, [link.name for link in snapshot.links]).links
    old = {link.name: link for link in links if link.parent is None}
    try:
        plan = plan_of(app, engine, chain, followed=LinkOptions.of(old[run.last_link], engine.codec).followed)
    except TypeError as error:
        raise InvalidAction(f"The new plan does not fit its tasks: {error}", run_id=run.id) from None
    new = {link.name: link for link in plan.links}
    if not plan_difference(engine, run.id, plan) and all(
        _comparable_options(engine, old[n]) == _comparable_options(engine, new[n]) for n in new
    ):
        return None
    if run.ended_by is not None:
        raise InvalidAction("It ended the run. Rewind to it first.", run_id=run.id, link=run.ended_by)
    started = [link for link in old.values() if has_started(link)]
    calls = engine.store.values(run.id, "call", [link.name for link in started])
    for link in started:
        if found := _describe_change(engine, link, calls.get(link.name, b""), old, new, plan):
            advice = "Keep it as it was, with ckpt_name if its name has shifted, or rewind to before it first."
            raise actions.refusal(snapshot, link, f"It has started, and {found}. {advice}")
    earlier = _attempted_links(engine, run.id, links)
    _refuse_shifted_keys(engine, run.id, earlier, old, plan)
    plan = replace(plan, links=tuple(inherit_counts(link, earlier.get(link.name)) for link in plan.links))
    dropped = {name: member for name, member in earlier.items() if name not in new}
    after = merge_plan(links, plan)
    actions.refuse_dropped(snapshot, after, [link for link in after if not link.committed])
    return RunUpdate(
        expected=run,
        event=event,
        cancelled=run.cancelled,
        plan=plan,
        values={(PLAN, "members"): dump_members(dropped) if dropped else None},
    )


def _attempted_links(engine: Engine, run_id: str, links: Sequence[Link]) -> Members:
    """The links of this plan and of earlier ones that have had an attempt, each with its identity."""
    planned = [link for link in links if link.parent is None]
    calls = engine.store.values(run_id, "call", [link.name for link in planned])
    known = _identities(engine, run_id, planned, calls)
    tried = [link for link in planned if link.attempts]
    members = {link.name: known[link.name] for link in tried}
    return read_members(engine, run_id, [PLAN])[PLAN] | record_progress(members, tried, spent_among(links))


def _identities(engine: Engine, run_id: str, links: Sequence[Link], calls: Mapping[str, bytes]) -> Members:
    try:
        return identify(links, digests_of(engine.codec, calls), {}, {})
    except UnreadableValue as error:
        raise InvalidAction(f"Its arguments cannot be compared, because {error}", run_id=run_id) from None


def _refuse_shifted_keys(engine: Engine, run_id: str, earlier: Members, old: Mapping[str, Link], plan: Plan) -> None:
    """After a rewind a spent link may change, but no other work may get its name by position, nor its work another."""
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


def _comparable_options(engine: Engine, link: Link) -> tuple[Any, ...]:
    return engine.codec.records.decode(link.options), link.delay, link.not_before

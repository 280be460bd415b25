"""Holds a new plan against what a run has done under the old one."""

from collections.abc import Mapping
from typing import Any

from celery_ckpt.bridge.options import LinkOptions
from celery_ckpt.engine.comparing import link_difference, plan_difference
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import InvalidAction
from celery_ckpt.model import actions
from celery_ckpt.model.records import Event, Link, Snapshot
from celery_ckpt.model.replanning import has_started, predecessors, replanned
from celery_ckpt.model.requests import Amendment, Plan
from celery_ckpt.model.transitions import Moment
from celery_ckpt.payload.compare import difference
from celery_ckpt.planning.compile import plan_of
from celery_ckpt.planning.shapes import kind_of


def replan(app: Any, engine: Engine, chain: Any, seen: Snapshot, _at: Moment, event: Event) -> Amendment | None:
    kind_of(chain)
    run = seen.run
    # As they were planned, not as replacements have spliced them.
    links = engine.store.read(run.id, [link.name for link in seen.links]).links
    old = {link.name: link for link in links if link.parent is None}
    try:
        plan = plan_of(app, engine, chain, followed=LinkOptions.of(old[run.last_link], engine.codec).followed)
    except TypeError as error:
        raise InvalidAction(f"The new plan does not fit its tasks: {error}", run_id=run.id) from None
    new = {link.name: link for link in plan.links}
    if not plan_difference(engine, run.id, plan) and all(
        _options(engine, old[n]) == _options(engine, new[n]) for n in new
    ):
        return None
    if run.ended_by is not None:
        raise InvalidAction("It ended the run. Rewind to it first.", run_id=run.id, link=run.ended_by)
    started = [link for link in old.values() if has_started(link)]
    calls = engine.store.values(run.id, "call", [link.name for link in started])
    for link in started:
        if found := _change(engine, link, calls.get(link.name, b""), old, new, plan):
            advice = "Keep it as it was, with ckpt_name if its name has shifted, or rewind to before it first."
            raise actions.refusal(seen, link, f"It has started, and {found}. {advice}")
    after = replanned(links, plan)
    actions.refuse_dropped(seen, after, [link for link in after if not link.committed])
    return Amendment(seen=run, event=event, cancelled=run.cancelled, plan=plan)


def _change(
    engine: Engine, link: Link, call: bytes, old: Mapping[str, Link], new: Mapping[str, Link], plan: Plan
) -> str | None:
    if link.name not in new:
        return "the new plan has no such link"
    found = link_difference(engine, link, call, new[link.name], plan.calls[link.name])
    return found or difference(predecessors(link, old), predecessors(new[link.name], new), "what it comes after")


def _options(engine: Engine, link: Link) -> tuple[Any, ...]:
    return engine.codec.records.decode(link.options), link.delay, link.not_before

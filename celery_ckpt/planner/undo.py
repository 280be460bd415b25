"""Compiles the links that reverse a run: its graph backwards, with only the links that have something to reverse."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from celery_ckpt.adapter.messages import CHILD_UNDO
from celery_ckpt.adapter.options import ROUTING, LinkOptions
from celery_ckpt.adapter.protocols import App, Canvas
from celery_ckpt.engine.core import Engine
from celery_ckpt.model.commands import Plan
from celery_ckpt.model.names import MAX_NAME
from celery_ckpt.model.records import RunRecord
from celery_ckpt.planner.compile import add_signature
from celery_ckpt.planner.links import Call, Origin, PlanBuilder


@dataclass(frozen=True)
class Reversal:
    """What one link's undo is called with."""

    options: LinkOptions  # of the link
    undo: Canvas | None  # None for a child run, which reverses itself
    child: str | None
    result: Any


def undo_name(run: RunRecord, link: str) -> str:
    """Return the name of a link's undo. No other link's starts with a slash, and each redo gives it new keys."""
    prefix = f"/undo#{run.redos + 1}/" if run.redos else "/undo/"
    return prefix + (link if len(link) <= MAX_NAME - 20 else hashlib.sha256(link.encode()).hexdigest()[:32])


def plan_undo(
    app: App, engine: Engine, run: RunRecord, after: Mapping[str, Sequence[str]], reversals: Mapping[str, Reversal]
) -> Plan:
    """Compile a run's undo. `after` has what each link came after, in reading order."""
    builder = PlanBuilder(app, engine, Origin(has_root=True), allow_plain=True, undoes="")
    waits_for: dict[str, dict[str, None]] = defaultdict(dict)
    last = ""
    for name in reversed(list(after)):
        earlier = list(waits_for.pop(name, ()))
        if name in reversals:
            earlier = [last := _add_undo(builder, run, name, reversals[name], earlier)]
        elif len(earlier) > 1:
            earlier = [builder.add_join(earlier, None)]
            builder.change_plan(earlier[0], immutable=True)
        for before in after[name]:
            waits_for[before].update(dict.fromkeys(earlier))
    return builder.build(last)


def _add_undo(builder: PlanBuilder, run: RunRecord, link: str, reversal: Reversal, earlier: Sequence[str]) -> str:
    options, name = reversal.options, undo_name(run, link)
    # A link's own headers may be all that names its tenant.
    inherited = {"headers": options.headers} if options.headers else {}
    with builder.naming(name):
        if reversal.undo is None:
            routing = {key: options.given[key] for key in (*ROUTING, "route_name") if key in options.given}
            builder.add_task(CHILD_UNDO, Call(options=routing | inherited), None, LinkOptions())
        else:
            add_signature(builder, reversal.undo, None, Call((reversal.result,), options=inherited), LinkOptions())
    builder.change_plan(name, after=tuple(earlier), immutable=True, undoes=link, child=reversal.child)
    return name

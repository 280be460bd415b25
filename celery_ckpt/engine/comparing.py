"""Where a plan differs from the one that a run has."""

from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import UnreadableValue
from celery_ckpt.model.commands import Plan
from celery_ckpt.model.records import Link
from celery_ckpt.payload.compare import difference


def plan_difference(engine: Engine, run_id: str, plan: Plan) -> tuple[str, str] | None:
    """The first link that differs, and how."""
    stored = [link for link in engine.store.read(run_id).links if link.parent is None]
    calls = engine.store.values(run_id, "call", [link.name for link in stored])
    for old, new in zip(stored, plan.links, strict=False):
        if found := link_difference(engine, old, calls.get(old.name, b""), new, plan.calls.get(new.name, b"")):
            return old.name, found
    if len(stored) != len(plan.links):
        extra = max(stored, plan.links, key=len)[min(len(stored), len(plan.links))]
        return extra.name, f"it has {len(stored)} links and this chain has {len(plan.links)}"
    for old, new in zip(stored, plan.links, strict=True):
        if found := difference(old.successors, new.successors, "what follows it"):
            return old.name, found
    return None


def link_difference(engine: Engine, old: Link, old_call: bytes, new: Link, new_call: bytes) -> str | None:
    if (found := difference(_shape(old), _shape(new), "link")) or old_call == new_call:
        return found
    try:
        pairs = zip(("args", "kwargs"), engine.codec.decode(old_call), engine.codec.decode(new_call), strict=True)
    except UnreadableValue as error:
        return f"its arguments cannot be compared, because {error}"
    return next(filter(None, (difference(before, after, label) for label, before, after in pairs)), None)


def _shape(link: Link) -> dict[str, object]:
    return {"task": link.task, "name": link.name, "immutable": link.immutable}

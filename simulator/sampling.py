"""Records each run of a night as the store has it, at one instant and with no fault."""

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.model.graph import tasks_of
from celery_ckpt.model.records import Link, RunRecord
from celery_ckpt.model.semaphores import LIMIT_LABEL
from simulator import tasks
from simulator.stores import EPOCH
from simulator.world import World


def sample(world: World, run: RunRecord) -> None:
    engine = engine_of(tasks.app_of("operator1"))
    links = [link for link in tasks_of(engine.store.read(run.id).links) if link.plan.undoes is None]
    calls = engine.store.values(run.id, "call", [link.name for link in links if not link.plan.child])
    world.record(
        "sample",
        run.id,
        state=run.state,
        has_ended=run.has_ended,
        cancelled=run.cancelled,
        is_late_cancel=run.on_deadline == "cancelled",
        deadline=run.deadline and run.deadline - EPOCH,
        overdue=run.overdue,
        links={link.plan.child or engine.codec.decode(calls[link.name])[0][-2]: _note(link) for link in links},
        limited=[(link.name, link.epoch) for link in links if (link.blocked_by or "").startswith(LIMIT_LABEL)],
    )


def _note(link: Link) -> str:
    if link.is_tolerated or link.is_bypassed:
        return "tolerated" if link.is_tolerated else "bypassed"
    return "skipped" if link.skipped else "done" if link.committed else link.state

"""Starts a run, or applies the rules for a run id that is already taken."""

from dataclasses import replace
from functools import partial

from celery_ckpt.engine import outbox
from celery_ckpt.engine.amending import amend
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import RunConflict, StoreUnavailable, UnreadableValue
from celery_ckpt.model import actions
from celery_ckpt.model.records import Event, Link, Snapshot
from celery_ckpt.model.requests import Amendment, Plan, Submission
from celery_ckpt.model.transitions import Moment
from celery_ckpt.payload.compare import difference


def submit(engine: Engine, submission: Submission, *, resume: bool) -> None:
    run_id = submission.run_id
    try:
        change = engine.store.create(submission, engine.settings.grace)
    except StoreUnavailable as error:
        raise StoreUnavailable(f"{error} Sending it again under this run id is safe.", run_id=run_id) from None
    if change is not None:
        outbox.deliver(engine, change)
        return
    _refuse_another_plan(engine, run_id, submission.plan)
    if resume:
        amend(
            engine,
            run_id,
            partial(_resume_if_failed, submission),
            Event("resume", submission.event.who, "it was sent again"),
        )
    for name, continuation in submission.continuations.items():
        outbox.deliver(engine, engine.store.attach(run_id, name, continuation, engine.settings.grace))


def _resume_if_failed(submission: Submission, seen: Snapshot, at: Moment, event: Event) -> Amendment | None:
    amendment = actions.resume(seen, at, event) if seen.run.state == "FAILURE" else None
    if amendment is None or not submission.continuations:
        return amendment
    # The canvas around this submission takes over from those that were told of the failure.
    return replace(amendment, retired=tuple(set(seen.run.continuations) - set(submission.continuations)))


def _refuse_another_plan(engine: Engine, run_id: str, plan: Plan) -> None:
    stored = [link for link in engine.store.read(run_id).links if link.parent is None]
    calls = engine.store.values(run_id, "call", [link.name for link in stored])

    def conflict(found: str, link: str | None = None) -> RunConflict:
        advice = "Use a new run id for other work, or Run(id).resume() to continue the stored run."
        return RunConflict(f"This id is taken by a different run: {found}. {advice}", run_id=run_id, link=link)

    for old, new in zip(stored, plan.links, strict=False):
        if found := difference(_shape(old), _shape(new), "link"):
            raise conflict(found, old.name)
        old_call, new_call = calls.get(old.name, b""), plan.calls.get(new.name, b"")
        if old_call == new_call:
            continue
        try:
            pairs = zip(("args", "kwargs"), engine.codec.decode(old_call), engine.codec.decode(new_call), strict=True)
        except UnreadableValue as error:
            raise conflict(f"its arguments cannot be compared, because {error}", old.name) from None
        for label, before, after in pairs:
            if found := difference(before, after, label):
                raise conflict(found, old.name)
    if len(stored) != len(plan.links):
        extra = max(stored, plan.links, key=len)[min(len(stored), len(plan.links))]
        raise conflict(f"it has {len(stored)} links and this chain has {len(plan.links)}", extra.name)
    for old, new in zip(stored, plan.links, strict=True):
        if found := difference(old.successors, new.successors, "what follows it"):
            raise conflict(found, old.name)


def _shape(link: Link) -> dict[str, object]:
    return {"task": link.task, "name": link.name, "immutable": link.immutable}

"""Starts a run, or applies the rules for a run id that is already taken."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from celery_ckpt.engine import outbox
from celery_ckpt.engine.amending import apply_action
from celery_ckpt.engine.comparing import plan_difference
from celery_ckpt.engine.core import Engine, log
from celery_ckpt.engine.outcomes import has_lost_result
from celery_ckpt.errors import RunConflict, StoreUnavailable
from celery_ckpt.model import actions
from celery_ckpt.model.commands import RunUpdate, Submission
from celery_ckpt.model.records import Event, Snapshot
from celery_ckpt.model.transitions import Moment


def submit(engine: Engine, submission: Submission, *, resume: bool) -> None:
    run_id = submission.run_id
    with ExitStack() as first_message:
        try:
            context = first_message.enter_context(engine.publisher.first_message(submission))
            change = engine.store.create(replace(submission, context=context), engine.settings.grace)
        except StoreUnavailable as error:
            raise StoreUnavailable(f"{error} Sending it again under this run id is safe.", run_id=run_id) from None
        if change is not None:
            outbox.deliver(engine, change)
            return
    if found := plan_difference(engine, run_id, submission.plan):
        advice = "Use a new run id for other work, Run(id).resume() to continue the stored run, or replan to change it."
        raise RunConflict(f"This id is taken by a different run: {found[1]}. {advice}", run_id=run_id, link=found[0])
    if resume:
        apply_action(
            engine,
            run_id,
            partial(_resume_if_failed, engine, submission),
            Event("resume", submission.event.who, "it was sent again"),
        )
    for name, continuation in submission.continuations.items():
        outbox.deliver(engine, engine.store.attach(run_id, name, continuation, engine.settings.grace))


def _resume_if_failed(
    engine: Engine, submission: Submission, snapshot: Snapshot, at: Moment, event: Event
) -> RunUpdate | None:
    if snapshot.run.state != "FAILURE":
        return None
    if done := [link.name for link in snapshot.links if has_lost_result(engine, link)]:
        log.warning(
            "Run %r was sent again. Link %r has done its work and lost its result, so it is left: skip or resume it.",
            *(snapshot.run.id, done[0]),
        )
    update = actions.resume(snapshot, at, event, set(done))
    if update is None or not submission.continuations:
        return update
    # The canvas around this submission takes over from those that were told of the failure.
    return replace(update, retired=tuple(set(snapshot.run.continuations) - set(submission.continuations)))

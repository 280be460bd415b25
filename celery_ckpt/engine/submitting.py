"""Starts a run, or applies the rules for a run id that is already taken."""

from dataclasses import replace
from functools import partial

from celery_ckpt.engine import outbox
from celery_ckpt.engine.amending import amend
from celery_ckpt.engine.comparing import plan_difference
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import RunConflict, StoreUnavailable
from celery_ckpt.model import actions
from celery_ckpt.model.records import Event, Snapshot
from celery_ckpt.model.requests import Amendment, Submission
from celery_ckpt.model.transitions import Moment


def submit(engine: Engine, submission: Submission, *, resume: bool) -> None:
    run_id = submission.run_id
    try:
        change = engine.store.create(submission, engine.settings.grace)
    except StoreUnavailable as error:
        raise StoreUnavailable(f"{error} Sending it again under this run id is safe.", run_id=run_id) from None
    if change is not None:
        outbox.deliver(engine, change)
        return
    if found := plan_difference(engine, run_id, submission.plan):
        advice = "Use a new run id for other work, Run(id).resume() to continue the stored run, or replan to change it."
        raise RunConflict(f"This id is taken by a different run: {found[1]}. {advice}", run_id=run_id, link=found[0])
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

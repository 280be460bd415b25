"""Starts a run, or applies the rules for a run id that is already taken."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from celery_ckpt.engine import admission, outbox, unsent
from celery_ckpt.engine.actions import apply_action
from celery_ckpt.engine.core import Engine, log
from celery_ckpt.engine.outcomes import has_lost_result
from celery_ckpt.errors import RunConflict, StoreUnavailable, UnknownRun, UnreadableValue
from celery_ckpt.model import actions
from celery_ckpt.model.commands import Plan, RunUpdate, Submission
from celery_ckpt.model.records import Event, Link, Snapshot
from celery_ckpt.model.transitions import Moment
from celery_ckpt.payload.compare import difference


def submit(
    engine: Engine,
    submission: Submission,
    *,
    resume: bool,
    compare: bool = True,
    refused: Mapping[str, Exception] | None = None,
) -> None:
    """Store a run and send its first links. If the id has the same plan already, resume that run if it has failed.

    An id that was derived from the plan needs no `compare`. The links that are `refused` fail, with these errors.
    """
    run_id = submission.run_id
    with ExitStack() as first_message:
        try:
            context = first_message.enter_context(engine.publisher.first_message(submission))
            if submission.options.raise_if_busy:
                _take_text_or_raise(engine, submission, resume=resume)
            change = engine.store.create(replace(submission, context=context), engine.settings.grace)
        except StoreUnavailable as error:
            raise type(error)(f"{error} Sending it again under this run id is safe.", run_id=run_id) from None
        if change is not None:
            for link in engine.store.read(run_id, refused).links if refused else ():
                unsent.fail(engine, run_id, link, (refused or {})[link.name], in_pool=False)
            messages = tuple(one for one in change.messages if one.link.name not in (refused or ()))
            if change.run.exclusive and not messages:  # its turn goes by when it was sent, not by its countdown
                with outbox.leaving_to_a_sweeper(run_id):
                    outbox.pass_on(engine, admission.queue_for_text(engine, change.run))
            if submission.parent:  # in eager mode too, a child runs once its link has begun to wait
                outbox.pass_on(engine, [replace(change, messages=messages)])
            else:
                outbox.deliver(engine, replace(change, messages=messages))
            return
    if compare:
        refuse_other_plan(engine, submission)
    if resume:
        apply_action(
            engine,
            run_id,
            partial(_resume_if_failed, engine, submission),
            Event("resume", submission.event.who, "it was sent again", detail=submission.event.detail),
        )
    for name, continuation in submission.continuations.items():
        outbox.deliver(engine, engine.store.attach(run_id, name, continuation, engine.settings.grace))


def refuse_other_plan(engine: Engine, submission: Submission) -> None:
    """Raise `RunConflict` if the run that has the submission's id has other tasks or arguments."""
    if found := plan_difference(engine, submission.run_id, submission.plan):
        advice = "Use a new run id for other work, Run(id).resume() to continue the stored run, or replan to change it."
        message = f"This id is taken by a different run: {found[1]}. {advice}"
        raise RunConflict(message, run_id=submission.run_id, link=found[0])


def has_been_sent(engine: Engine, submission: Submission) -> bool:
    """Return whether this very submission has stored or resumed its run. Only a pending run's can be told apart."""
    detail = submission.event.detail
    return detail is not None and any(event.detail == detail for event in engine.store.history(submission.run_id))


def _take_text_or_raise(engine: Engine, submission: Submission, *, resume: bool) -> None:
    """Raise `RunBusy` if another run has the text, unless sending this one again starts nothing."""
    with suppress(UnknownRun):
        if engine.store.run_record(submission.run_id).state != "FAILURE" or not resume:
            return
    busy, changes = admission.take_text(engine, submission.run_id, submission.options.exclusive or "")
    outbox.pass_on(engine, changes)
    if busy:
        raise busy


def _resume_if_failed(
    engine: Engine, submission: Submission, snapshot: Snapshot, at: Moment, event: Event
) -> RunUpdate | None:
    if snapshot.run.state != "FAILURE" or has_been_sent(engine, submission):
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


def plan_difference(engine: Engine, run_id: str, plan: Plan) -> tuple[str, str] | None:
    """Compare a plan with a stored run. Return the first link that differs and how, or None."""
    stored = [link for link in engine.store.read(run_id).links if link.plan.parent is None and link.plan.undoes is None]
    calls = engine.store.values(run_id, "call", [link.name for link in stored])
    for old, new in zip(stored, plan.links, strict=False):
        if found := link_difference(engine, old, calls.get(old.name, b""), new, plan.calls.get(new.name, b"")):
            return old.name, found
    if len(stored) != len(plan.links):
        extra = max(stored, plan.links, key=len)[min(len(stored), len(plan.links))]
        return extra.name, f"it has {len(stored)} links and this chain has {len(plan.links)}"
    for old, new in zip(stored, plan.links, strict=True):
        if found := difference(old.plan.successors, new.plan.successors, "what follows it"):
            return old.name, found
    return None


def link_difference(engine: Engine, old: Link, old_call: bytes, new: Link, new_call: bytes) -> str | None:
    """Describe how a link's task, name or arguments differ from a stored one's, or return None."""
    if (found := difference(_shape(old), _shape(new), "link")) or old_call == new_call:
        return found
    try:
        pairs = zip(("args", "kwargs"), engine.codec.decode(old_call), engine.codec.decode(new_call), strict=True)
    except UnreadableValue as error:
        return f"its arguments cannot be compared, because {error}"
    return next(filter(None, (difference(before, after, label) for label, before, after in pairs)), None)


def _shape(link: Link) -> dict[str, object]:
    return {"task": link.plan.task, "name": link.name, "immutable": link.plan.immutable}

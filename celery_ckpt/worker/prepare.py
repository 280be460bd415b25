"""Decides whether a claimed link's body may run, and loads what it needs."""

from contextlib import suppress

from celery_ckpt.adapter.catalog import options_of
from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.adapter.protocols import Task
from celery_ckpt.engine import deadlines, freshness, outbox
from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.engine.core import OUT_OF_REACH, retry_while_unavailable
from celery_ckpt.engine.outcomes import error_outcome, restore_outcome
from celery_ckpt.errors import UnreadableValue
from celery_ckpt.worker import patches
from celery_ckpt.worker.execution import Execution


def prepare(task: Task, attempt: Attempt) -> Execution | None:
    """Return the attempt ready to run. If its body must not run, end the attempt and return None."""
    if not attempt.load(options_of(task)):
        return None
    if problem := attempt.turn.problem:
        if isinstance(problem, UnreadableValue):
            attempt.park_unreadable(problem)
        else:
            attempt.finish(error_outcome("FAILURE", "failed", attempt.link, problem))
        return None
    if _is_cancelled_by_deadline(attempt):
        attempt.hand_back("stopped", "its run's deadline has passed")
        return None
    if renewal := freshness.expiry_outcome(attempt, attempt.inputs.results):
        attempt.finish(renewal)
        return None
    if attempt.link.revisit == "check":
        freshness.recheck_inputs(attempt)
        return None
    if _may_have_run(attempt):
        attempt.finish(restore_outcome(attempt.run_id, attempt.link))
        return None
    patches.install_for_link()
    try:
        return Execution(task, attempt, LinkOptions.of(attempt.link, attempt.engine.codec))
    except UnreadableValue as error:
        attempt.park_unreadable(error)
        return None


def _is_cancelled_by_deadline(attempt: Attempt) -> bool:
    """Cancel a run whose deadline has passed, if no sweeper has yet, as when every worker was down."""
    engine, run = attempt.engine, attempt.run
    if run.on_deadline != "cancel" or run.overdue or not run.is_overdue(attempt.now()):
        return False
    with suppress(*OUT_OF_REACH):
        outbox.pass_on(engine, retry_while_unavailable(engine, lambda: deadlines.enforce(engine, run.id)))
    return True


def _may_have_run(attempt: Attempt) -> bool:
    """Return whether a link that may not run twice could have run in the time that a restored store has lost."""
    mark = attempt.answer.mark
    return attempt.link.park_on_crash and mark.covers(attempt.run) and (attempt.link.rerun_at or 0.0) <= mark.at

"""Decides whether a claimed link's body may run, and loads what it needs."""

from celery_ckpt.adapter.catalog import options_of
from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.adapter.protocols import Task
from celery_ckpt.engine import freshness
from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.engine.outcomes import restore_outcome
from celery_ckpt.errors import UnreadableValue
from celery_ckpt.worker import patches
from celery_ckpt.worker.execution import Execution


def prepare(task: Task, attempt: Attempt) -> Execution | None:
    """Return the attempt ready to run. If its body must not run, end the attempt and return None."""
    if not attempt.load(options_of(task)):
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


def _may_have_run(attempt: Attempt) -> bool:
    """Return whether a link that may not run twice could have run in the time that a restored store has lost."""
    mark = attempt.answer.mark
    return attempt.link.park_on_crash and mark.covers(attempt.run) and (attempt.link.rerun_at or 0.0) <= mark.at

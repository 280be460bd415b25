"""Reports the endings of a plain link for which Celery calls neither its callback nor its errback."""

from typing import Any

from celery import signals, states

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.apps import worker_engine
from celery_ckpt.adapter.messages import ticket_text
from celery_ckpt.adapter.protocols import Task
from celery_ckpt.engine.plain_task import record_plain_task
from celery_ckpt.model.ticket import Ticket


def report_silent_endings() -> None:
    """Record each plain link that ends in `Ignore` or `Reject`, through Celery's `task_postrun` signal."""
    signals.task_postrun.connect(_report_ending, dispatch_uid=__name__)


def _report_ending(task: Task, state: str | None, retval: Any, **_: object) -> None:
    is_ignored = state == states.IGNORED and not compat.is_replacement(retval)
    is_rejected = state == states.REJECTED and not retval.requeue
    # A checkpointed link's request has no callbacks by now.
    if (is_ignored or is_rejected) and (text := ticket_text({}, task.request.callbacks)):
        engine, worker = worker_engine(task.app), str(task.request.hostname)
        record_plain_task(engine, Ticket.decode(text), worker, "IGNORED" if is_ignored else "FAILURE", retval)

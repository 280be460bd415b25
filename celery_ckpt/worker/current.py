"""Tracks which link the calling thread is running."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

from celery_ckpt.adapter.telemetry import log_context
from celery_ckpt.appdb.guard import current_guard
from celery_ckpt.worker.execution import Execution

T = TypeVar("T")

current_execution: ContextVar[Execution | None] = ContextVar("celery_ckpt.execution", default=None)
# Those of every thread in this process.
executions: set[Execution] = set()
_refusal: ContextVar[Exception | None] = ContextVar("celery_ckpt.refusal", default=None)


@contextmanager
def context_value(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set a context variable for the length of a block."""
    previous = variable.set(value)
    try:
        yield
    finally:
        variable.reset(previous)


@contextmanager
def inside_link(execution: Execution) -> Iterator[None]:
    """Make this the thread's execution while Celery runs its task and hooks. An error that escapes fails the link."""
    attempt, previous = execution.attempt, current_execution.set(execution)
    executions.add(execution)
    try:
        with context_value(current_guard, execution.guard), log_context(attempt.run_id, attempt.link.name):
            yield
    except Exception as error:
        execution.fail_if_not_ended(error)
        raise
    finally:
        execution.close()
        executions.discard(execution)
        current_execution.reset(previous)


def outside_link() -> AbstractContextManager[None]:
    """Hide the thread's execution from code that is no part of its link, such as an errback."""
    return context_value(current_execution, None)


def failing_with(error: Exception) -> AbstractContextManager[None]:
    """Have the next task that Celery calls raise this error in place of running its body."""
    return context_value(_refusal, error)


def raise_if_refused() -> None:
    """Raise the error that was given to `failing_with`, if there is one."""
    if error := _refusal.get():
        _refusal.set(None)
        raise error

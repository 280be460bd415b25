"""What the calling thread is in the middle of."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from celery_ckpt.worker.execution import Execution

current_execution: ContextVar["Execution | None"] = ContextVar("celery_ckpt.execution", default=None)
# Those of every thread in this process.
executions: set["Execution"] = set()
_refusal: ContextVar[Exception | None] = ContextVar("celery_ckpt.refusal", default=None)


@contextmanager
def context_value(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    previous = variable.set(value)
    try:
        yield
    finally:
        variable.reset(previous)


def failing_with(error: Exception) -> AbstractContextManager[None]:
    """Have Celery fail a task with this error, in place of its body."""
    return context_value(_refusal, error)


def raise_if_refused() -> None:
    if error := _refusal.get():
        _refusal.set(None)
        raise error

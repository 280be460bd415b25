"""Which `self.ckpt` a call of a task gets: its link's, a map item's, or one that calls through."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from celery_ckpt.canvas.context import LinkContext
from celery_ckpt.errors import CheckpointError
from celery_ckpt.worker.current import context_value, current_execution, executions

_plain_call: ContextVar[tuple[Any, LinkContext] | None] = ContextVar("celery_ckpt.call", default=None)
_next_item: ContextVar[int | None] = ContextVar("celery_ckpt.next_item", default=None)


@contextmanager
def called_as_function(task: Any) -> Iterator[None]:
    item = _next_item.get()
    context = LinkContext() if item is None else LinkContext(current_execution.get(), item)
    with context_value(_plain_call, (task, context)), context_value(_next_item, None):
        yield


def next_call_is_item(position: int) -> AbstractContextManager[None]:
    """An item of a map is a function call that a crash repeats, so its key and its boundaries are the link's."""
    return context_value(_next_item, position)


def as_link() -> AbstractContextManager[None]:
    """An eager link may start inside a function call of the same task."""
    return context_value(_plain_call, None)


def context_of(task: Any) -> LinkContext:
    call, execution = _plain_call.get(), current_execution.get()
    if call is not None and call[0] is task:
        return call[1]
    if execution is not None and execution.task is task:
        context: LinkContext = execution.context or LinkContext(execution)
        execution.context = context
        return context
    if call is None and execution is None and any(other.task is task for other in executions.copy()):
        # A random key here would quietly defeat the receiver's check for repeats.
        raise CheckpointError("self.ckpt belongs to the thread that runs the task. Read it there and pass it on.")
    return LinkContext()


def call_body(task: Any, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if task.ckpt_atomic is None:
        return body(*args, **kwargs)
    return context_of(task)._run_as_atomic(task, partial(body, *args, **kwargs), (args, kwargs))

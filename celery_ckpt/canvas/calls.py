"""Decides which `self.ckpt` a call of a task gets: its link's, a map item's, or one that stores nothing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from celery_ckpt.adapter.protocols import Args, Kwargs, LinkTask, Task
from celery_ckpt.canvas.context import LinkContext
from celery_ckpt.errors import CheckpointError
from celery_ckpt.worker.current import context_value, current_execution, executions

_plain_call: ContextVar[tuple[Task, LinkContext] | None] = ContextVar("celery_ckpt.call", default=None)
_next_item: ContextVar[int | None] = ContextVar("celery_ckpt.next_item", default=None)


@contextmanager
def called_as_function(task: Task) -> Iterator[None]:
    """Mark a direct call of a task, which has no link of its own."""
    item = _next_item.get()
    context = LinkContext(None if item is None else current_execution.get(), item, task.app)
    with context_value(_plain_call, (task, context)), context_value(_next_item, None):
        yield


def next_call_is_item(position: int) -> AbstractContextManager[None]:
    """Make the next direct call an item of a map. A crash repeats it, so it uses the link's boundaries."""
    return context_value(_next_item, position)


def as_link() -> AbstractContextManager[None]:
    """Hide an enclosing direct call, since an eager link may start inside a call of the same task."""
    return context_value(_plain_call, None)


def context_of(task: Task) -> LinkContext:
    """Return the `self.ckpt` of a task in the calling thread."""
    call, execution = _plain_call.get(), current_execution.get()
    if call is not None and call[0] is task:
        return call[1]
    if execution is not None and execution.task is task:
        if not isinstance(execution.context, LinkContext):
            execution.context = LinkContext(execution)
        return execution.context
    if call is None and execution is None and any(other.task is task for other in executions.copy()):
        # A random key here would quietly defeat the receiver's check for repeats.
        raise CheckpointError("self.ckpt belongs to the thread that runs the task. Read it there and pass it on.")
    return LinkContext(app=task.app)


def call_body(task: LinkTask, body: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Call a task's body, inside an atomic block if the task has `ckpt_atomic`."""
    if task.ckpt_atomic is None:
        return body(*args, **kwargs)
    return context_of(task)._run_as_atomic(task, partial(body, *args, **kwargs), (args, kwargs))

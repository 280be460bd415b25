"""`self.ckpt`: what a task's body can ask of its link."""

import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

from celery_ckpt.errors import CheckpointError, NotSupported
from celery_ckpt.worker.execution import assigned, current_execution, executions

_RESERVED = (
    "step",
    "effect",
    "atomic",
    "iterate",
    "wait_for",
    "sleep",
    "result_of",
    "progress",
    "connection",
)


@dataclass(frozen=True)
class LinkContext:
    # The same for every attempt at a link. A task called as a function is no link, and gets a new one.
    key: str = field(default_factory=lambda: str(uuid.uuid4()))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if name in _RESERVED:
                raise NotSupported(f"self.ckpt.{name} is not supported in this version.")
            raise AttributeError(f"self.ckpt has no attribute {name!r}")


_plain_call: ContextVar[tuple[Any, LinkContext] | None] = ContextVar("celery_ckpt.call", default=None)


_next_key: ContextVar[str | None] = ContextVar("celery_ckpt.next_key", default=None)


@contextmanager
def called_as_function(task: Any) -> Iterator[None]:
    key = _next_key.get()
    with assigned(_plain_call, (task, LinkContext(key) if key else LinkContext())), assigned(_next_key, None):
        yield


def next_call_has_key(key: str) -> AbstractContextManager[None]:
    """For an item of a map, which is a function call that a crash repeats."""
    return assigned(_next_key, key)


def as_link() -> AbstractContextManager[None]:
    """An eager link may start inside a function call of the same task."""
    return assigned(_plain_call, None)


def context_of(task: Any) -> LinkContext:
    call, execution = _plain_call.get(), current_execution.get()
    if call is not None and call[0] is task:
        return call[1]
    if execution is not None and execution.task is task:
        return LinkContext(execution.attempt.key)
    if call is None and execution is None and any(other.task is task for other in executions.copy()):
        # A random key here would quietly defeat the receiver's check for repeats.
        raise CheckpointError("self.ckpt belongs to the thread that runs the task. Read it there and pass it on.")
    return LinkContext()

"""Keeps what is encrypted or large out of the result backend, Celery's log and its events. Hooks still get it."""

import copy
import logging
from functools import partial

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.protocols import Request, ResultBackend, Task
from celery_ckpt.adapter.result import redact_error
from celery_ckpt.engine.core import log
from celery_ckpt.payload.codec import REDACTED
from celery_ckpt.worker.current import current_execution

_QUOTING = ("return_value", "exc", "traceback", "args", "kwargs")


class RedactedBackend:
    """What `task.backend` is while an encrypted link runs."""

    def __init__(self, backend: ResultBackend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> object:
        return getattr(self._backend, name)

    def store_result(self, *args: object, request: Request | None = None, **kwargs: object) -> object:
        """Store a state without the task's arguments."""
        return self._backend.store_result(*args, request=_without_arguments(request), **kwargs)

    def mark_as_failure(
        self, task_id: str, error: BaseException, *_: object, request: Request | None = None, **kwargs: object
    ) -> object:
        """Store a failure without its error's text, its traceback or the task's arguments."""
        return self._backend.mark_as_failure(
            task_id, redact_error(error), request=_without_arguments(request), **kwargs
        )

    def mark_as_retry(
        self, task_id: str, error: BaseException, *_: object, request: Request | None = None, **kwargs: object
    ) -> object:
        """Store a retry without its error's text, its traceback or the task's arguments."""
        return self._backend.mark_as_retry(task_id, redact_error(error), request=_without_arguments(request), **kwargs)


def guard_hooks(task: Task) -> None:
    """Catch what `on_failure` and `on_retry` raise, which Celery would report with the task's own error."""

    def guarded(name: str, *args: object, **kwargs: object) -> None:
        try:
            getattr(type(task), name)(task, *args, **kwargs)
        except Exception as error:
            log.error("%s of %s raised %s.", name, task.name, type(error).__name__)

    for name in ("on_failure", "on_retry"):
        setattr(task, name, partial(guarded, name))


def _without_arguments(request: Request | None) -> Request | None:
    """Return a copy of a request without its arguments, which `result_extended` would store."""
    if request is not None:
        request = copy.copy(request)
        request.update(args=(), kwargs={})
    return request


def _redact(record: logging.LogRecord) -> bool:
    execution = current_execution.get()
    if execution is not None and execution.redacts:
        encrypts = execution.attempt.engine.codec.cipher is not None
        if isinstance(record.args, dict):
            quoting = _QUOTING if encrypts else _QUOTING[:1]
            record.args = record.data = record.args | {name: REDACTED for name in quoting if name in record.args}
        record.exc_info = None if encrypts else record.exc_info
    return True


def filter_tracer_logs() -> None:
    """Redact the lines that Celery's tracer logs about a link with an encrypted or large result."""
    for name in compat.TRACER_LOGGERS:
        logging.getLogger(name).addFilter(_redact)

"""Keeps what is encrypted or large out of the result backend, Celery's log and its events. Hooks still get it."""

import copy
import logging
from typing import Any

from celery_ckpt.bridge.conclusion import withheld
from celery_ckpt.payload.codec import WITHHELD
from celery_ckpt.worker.current import current_execution

_QUOTING = ("return_value", "exc", "traceback", "args", "kwargs")


class DiscreetBackend:
    """What `task.backend` is while an encrypted link runs."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def store_result(self, *args: Any, request: Any = None, **kwargs: Any) -> Any:
        return self._backend.store_result(*args, request=_without_arguments(request), **kwargs)

    def mark_as_failure(self, task_id: str, error: Any, *_: Any, request: Any = None, **kwargs: Any) -> Any:
        return self._backend.mark_as_failure(task_id, withheld(error), request=_without_arguments(request), **kwargs)

    def mark_as_retry(self, task_id: str, error: Any, *_: Any, request: Any = None, **kwargs: Any) -> Any:
        return self._backend.mark_as_retry(task_id, withheld(error), request=_without_arguments(request), **kwargs)


def _without_arguments(request: Any) -> Any:
    """`result_extended` would store them."""
    if request is not None:
        request = copy.copy(request)
        request.update(args=(), kwargs={})
    return request


def _redact(record: logging.LogRecord) -> bool:
    execution = current_execution.get()
    if execution is not None and execution.withholds and isinstance(record.args, dict):
        quoting = _QUOTING if execution.attempt.engine.codec.cipher else _QUOTING[:1]
        record.args = record.data = record.args | {name: WITHHELD for name in quoting if name in record.args}
        record.exc_info = None
    return True


logging.getLogger("celery.app.trace").addFilter(_redact)

"""Every use of a name that Celery does not document. Check this file when Celery changes."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery import Task
from celery.app import utils as app_utils
from celery.app.trace import TraceInfo, trace_ok_t
from celery.exceptions import Ignore
from celery.worker import state as worker_state

# Runs one message: task id, args, kwargs and the request's fields.
Tracer = Callable[[str, Any, Any, dict[str, Any]], Any]

# `celery report` and `inspect conf` show every setting whose name does not match this.
app_utils.HIDDEN_SETTINGS = re.compile(f"{app_utils.HIDDEN_SETTINGS.pattern}|CKPT_STORE_URL", re.IGNORECASE)


class TracedTask(Task):  # type: ignore[misc]
    """A task that wraps Celery's tracer, the only place that comes before every hook and signal."""

    def _around_tracer(self, tracer: Tracer) -> Tracer:
        raise NotImplementedError

    @property
    def __trace__(self) -> Tracer | None:
        tracer: Tracer | None = self.__dict__.get("_wrapped_tracer")
        return tracer

    @__trace__.setter
    def __trace__(self, tracer: Tracer | None) -> None:
        self.__dict__["_wrapped_tracer"] = tracer and self._around_tracer(tracer)


def ignored() -> Any:
    """What makes a worker acknowledge a message and do nothing else."""
    try:
        raise Ignore()
    except Ignore:
        return ExceptionInfo(internal=True)


def dropped_trace() -> Any:
    return trace_ok_t(ignored(), TraceInfo("IGNORED"), 0.0, None)


def error_of_trace(trace: Any) -> Any:
    return trace.info.retval if trace.info else None


def error_of(exc_info: Any) -> Any:
    error = exc_info.exception
    return error.exc if isinstance(error, ExceptionWithTraceback) else error


def is_revoked(task_id: str) -> bool:
    """Whether this worker has been told to revoke the id."""
    return task_id in worker_state.revoked


def task_defaults(task: Any) -> dict[str, Any]:
    """The options that `apply_async` takes from the task's attributes."""
    return {name: value for name, value in task._get_exec_options().items() if value is not None}


def check_arguments(task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if task.typing and hasattr(task, "__header__"):
        task.__header__(*args, **kwargs)


def own_app(signature: Any) -> Any:
    return signature._app

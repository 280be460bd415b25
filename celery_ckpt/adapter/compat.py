"""Every use of a name that Celery does not document. Check this file when Celery changes."""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery import Task, _state
from celery.app import utils as app_utils
from celery.app.task import Context
from celery.app.trace import TraceInfo, trace_ok_t
from celery.exceptions import Ignore, Reject, Retry
from celery.worker import state as worker_state

# Runs one message: task id, args, kwargs and the request's fields.
Tracer = Callable[[str, Any, Any, dict[str, Any]], Any]

# The headers of Celery's own, and the other fields of a request.
REQUEST_FIELDS = frozenset((*vars(Context), "lang", "task", "argsrepr", "kwargsrepr", "compression"))

# `celery report` and `inspect conf` show every setting whose name does not match this.
app_utils.HIDDEN_SETTINGS = re.compile(
    f"{app_utils.HIDDEN_SETTINGS.pattern}|CKPT_STORE_URL|CKPT_BLOB_URL", re.IGNORECASE
)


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


def tracer_of(task: Any) -> Tracer:
    tracer: Tracer = task.__trace__
    return tracer


class _TextWithAttachment(str):
    attachment: Any = None


def attach_to_trace(trace: Any, attachment: Any) -> Any:
    """A successful trace that takes `cargo` to the main process, on the result's text. None for any other."""
    if trace.info is not None or not isinstance(trace.retstr, str):
        return None
    text = _TextWithAttachment(trace.retstr)
    text.attachment = attachment
    return trace._replace(retstr=text)


def attachment_of(ending: Any) -> Any:
    """From what a request's `on_success` is given."""
    return ending[1].attachment if isinstance(ending[1], _TextWithAttachment) else None


def ignore_info(*, requeue: bool = False) -> Any:
    """What makes a worker acknowledge or requeue a message, and do nothing else."""
    try:
        raise Reject(requeue=True) if requeue else Ignore()
    except (Ignore, Reject) as signal:
        info = ExceptionInfo(internal=True)
        release_frames(signal)
        return info


def release_frames(error: Any) -> None:
    """The frames hold Celery's large copy of the traceback, in a cycle that only a rare full collection would free."""
    if isinstance(error, Ignore | Reject):
        error.__traceback__ = error.__cause__ = error.__context__ = None


def dropped_trace() -> Any:
    return trace_ok_t(ignore_info(), TraceInfo("IGNORED"), 0.0, None)


def redact_trace(trace: Any, text: str, redact: Callable[[BaseException], Exception]) -> Any:
    """The main process makes its log lines and events from this."""
    if trace.info is None or not isinstance(trace.retval, ExceptionInfo):
        return trace._replace(retval=text, retstr=text)
    error = error_of(trace.retval)
    if isinstance(error, Ignore):
        return trace
    try:
        if isinstance(error, Reject):
            raise Reject(text, requeue=error.requeue) from None
        raise Retry(exc=redact(error.exc), when=error.when) if isinstance(error, Retry) else redact(error) from None
    except Exception:
        return trace._replace(retval=ExceptionInfo(internal=trace.retval.internal))


def error_of_trace(trace: Any) -> Any:
    return trace.info.retval if trace.info else None


def error_of(exc_info: Any) -> Any:
    error = exc_info.exception
    return error.exc if isinstance(error, ExceptionWithTraceback) else error


def is_revoked(task_id: str) -> bool:
    """Whether this worker has been told to revoke the id."""
    return task_id in worker_state.revoked


def is_stopping() -> bool:
    """A signal asked for a warm shutdown. Celery announces that only in a process named MainProcess."""
    return worker_state.should_stop is not None and worker_state.should_stop is not False


def task_defaults(task: Any) -> dict[str, Any]:
    """The options that `apply_async` takes from the task's attributes."""
    return {name: value for name, value in task._get_exec_options().items() if value is not None}


def checked_arguments(task: Any, args: tuple[Any, ...], kwargs: dict[str, Any], skip: int, serializer: str) -> Any:
    """The arguments as `apply_async` would send them. The first `skip` places are for results."""
    args = (None,) * skip + args
    if task.typing and hasattr(task, "__header__"):
        task.__header__(*args, **kwargs)
    if (dump := getattr(task, "_dump_pydantic_arguments", None)) and serializer != "pickle":
        args, kwargs = dump(args, kwargs)
    return tuple(args)[skip:], kwargs


def call_errbacks(app: Any, request: Any, error: BaseException, traceback: str | None) -> None:
    app.backend._call_task_errbacks(request, error, traceback)


def is_replacement(ignore: BaseException) -> bool:
    """Whether a stock task's `replace()` raised this `Ignore`."""
    return ignore.args == ("Replaced by new task",)


def wrap_publishing(app: Any, around: Callable[..., Any]) -> None:
    """Have every task's message go through `around(send, producer, name, message, **options)`.

    This is the one place after the app's `send_task`, and around its `before_task_publish` handlers.
    """
    if getattr(vars(app.amqp).get("send_task_message"), "func", None) is not around:
        vars(app.amqp)["send_task_message"] = partial(around, app.amqp.send_task_message)


def broker_errors_wrapped(producer: Any) -> AbstractContextManager[None]:
    """Raise a broker's errors as `OperationalError`, as `send_task` does."""
    wrapped: AbstractContextManager[None] = producer.connection._reraise_as_library_errors()
    return wrapped


def as_current_app(app: Any, work: Callable[[], Any]) -> Any:
    """Celery 5.5 joins a chord through the current app, which in a sender may be another."""
    before, _state._tls.current_app = _state._tls.current_app, app
    try:
        return work()
    finally:
        _state._tls.current_app = before


def canvas_of(request: Any) -> dict[str, Any]:
    """A worker request's callbacks, errbacks, chain and chord."""
    return dict(request._payload[2] or {})


def forget_canvas(request: Any) -> None:
    """Keep the worker's main process from firing them."""
    request.__dict__["_payload"] = (*request._payload[:2], {})


def celery_is_joining() -> bool:
    """Whether the `|` that is being evaluated is Celery's own, as when it moves a chain's tail into a chord's body."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("celery.")


def own_app(signature: Any) -> Any:
    return signature._app


def holds_messages() -> bool:
    """In a worker's main process: whether any task is running there, or waiting for a slot."""
    return bool(worker_state.reserved_requests)

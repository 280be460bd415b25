"""Holds every use of a Celery name that is not documented. Check this file against each new Celery.

Ruff refuses imports of Celery's internal modules anywhere else.
"""

import inspect
import re
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from ctypes import c_bool
from datetime import datetime
from functools import partial
from typing import Literal, NamedTuple, Protocol, TypeAlias, TypeVar, cast

from billiard import get_start_method
from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from billiard.process import current_process
from billiard.sharedctypes import RawValue
from celery import Celery, Signature, Task, _state, canvas, result
from celery.app import utils as app_utils
from celery.app.amqp import AMQP
from celery.app.routes import MapRoute
from celery.app.task import Context
from celery.app.trace import TraceInfo, trace_ok_t
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.concurrency.prefork import TaskPool as PreforkPool
from celery.events import EventDispatcher
from celery.exceptions import Ignore, Reject, Retry
from celery.utils.functional import maybe_list
from celery.utils.time import maybe_iso8601
from celery.worker import WorkController
from celery.worker import state as worker_state
from celery.worker.consumer import Consumer as WorkerConsumer
from celery.worker.request import Request as StockWorkerRequest
from kombu.connection import Connection
from kombu.entity import Queue
from kombu.message import Message
from kombu.messaging import Producer
from kombu.utils.imports import symbol_by_name
from vine import barrier

from celery_ckpt.adapter.protocols import App, Args, Canvas, Kwargs, Options, Request, RequestFields
from celery_ckpt.model.commands import PublishConfirm

T = TypeVar("T")

# The types of what Celery passes to a bootstep, and to a worker request's `on_failure`.
Worker: TypeAlias = WorkController
Consumer: TypeAlias = WorkerConsumer
FailureInfo: TypeAlias = ExceptionInfo

# `celery report` and `inspect conf` show every setting whose name does not match this. It is patched at import,
# because those commands may bind no task.
app_utils.HIDDEN_SETTINGS = re.compile(
    f"{app_utils.HIDDEN_SETTINGS.pattern}|CKPT_STORE_URL|CKPT_BLOB_URL", re.IGNORECASE
)


# The tracer: Celery's function that runs one message, with its signals, hooks and result backend.


class Trace(Protocol):
    """What a tracer returns. The pool hands it on to the worker's main process."""

    retval: object
    retstr: object
    info: TraceInfo | None
    _replace: Callable[..., "Trace"]


# Takes the task id, the args, the kwargs and the request.
Tracer = Callable[[str, Args, Kwargs, RequestFields], Trace]

# These quote a task's arguments, result and error.
TRACER_LOGGERS = ("celery.app.trace", "celery.utils.dispatch.signal")


class Sent(NamedTuple):
    """Messages that a child has published, and when, by the machine's monotonic clock."""

    confirms: list[PublishConfirm]
    at: float


class _TextWithSent(str):
    ckpt_sent: Sent


class TracedTask(Task):  # type: ignore[misc]
    """A task that wraps its tracer, the only place that comes before every hook and signal."""

    Request: type | str

    def _around_tracer(self, tracer: Tracer) -> Tracer:
        """Return the function that workers call in place of the tracer."""
        raise NotImplementedError

    def _request_base(self) -> type | None:
        """Return a class that the task's worker requests must extend, besides its own `Request`."""
        raise NotImplementedError

    @property
    def __trace__(self) -> Tracer | None:
        tracer: Tracer | None = self.__dict__.get("_wrapped_tracer")
        return tracer

    @__trace__.setter
    def __trace__(self, tracer: Tracer | None) -> None:
        self.__dict__["_wrapped_tracer"] = tracer and self._around_tracer(tracer)

    def start_strategy(self, app: Celery, consumer: Consumer, **kwargs: object) -> object:
        """Mix `_request_base()` into the task's request class, just before the consumer reads that."""
        own, base = symbol_by_name(self.Request), self._request_base()
        if base and not issubclass(own, base):
            self.Request = type(own.__name__, (base,) if issubclass(base, own) else (own, base), {})
        return super().start_strategy(app, consumer, **kwargs)


def takes_over_execution(task: object) -> bool:
    """Return whether a task handles its messages itself, as celery-batches does, so that no tracer sees them.

    A `Strategy` that names Celery's own, or its base class's, is taken to call it.
    """
    strategy = getattr(task, "Strategy", Task.Strategy)
    if strategy == Task.Strategy:
        return False
    code = getattr(inspect.unwrap(symbol_by_name(strategy)), "__code__", None)
    return code is not None and {"default", "Strategy", Task.Strategy}.isdisjoint((*code.co_names, *code.co_consts))


def tracer_of(task: Task) -> Tracer:
    """Return the tracer that the worker has built for a task."""
    tracer: Tracer = task.__trace__
    return tracer


def dropped_trace() -> Trace:
    """Return a trace that makes the worker acknowledge a message and report nothing."""
    return cast(Trace, trace_ok_t(ignore_info(), TraceInfo("IGNORED"), 0.0, None))


def attach_sent(trace: Trace, sent: Sent) -> Trace | None:
    """Return a trace that carries `sent` to the main process, on its error or its result's text, if it has one."""
    if trace.info is not None and isinstance(trace.retval, ExceptionInfo):
        trace.retval.ckpt_sent = sent
        return trace
    if trace.info is not None or not isinstance(trace.retstr, str):
        return None
    text = _TextWithSent(trace.retstr)
    text.ckpt_sent = sent
    return trace._replace(retstr=text)


def redact_trace(trace: Trace, text: str, redact: Callable[[BaseException], Exception]) -> Trace:
    """Replace a trace's result or error, from which the main process makes its log lines and events."""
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


def error_of_trace(trace: Trace) -> object:
    """Return what the tracer caught, or None if the task succeeded."""
    return trace.info.retval if trace.info else None


def error_of(exc_info: ExceptionInfo) -> BaseException:
    """Unwrap the exception that the pool has reported."""
    error = exc_info.exception
    return cast(BaseException, error.exc if isinstance(error, ExceptionWithTraceback) else error)


def ignore_info(*, requeue: bool = False) -> ExceptionInfo:
    """Return a failure that makes a worker acknowledge or requeue a message, and do nothing else."""
    try:
        raise Reject(requeue=True) if requeue else Ignore()
    except (Ignore, Reject) as signal:
        info = ExceptionInfo(internal=True)
        release_frames(signal)
        return info


def release_frames(error: object) -> None:
    """Drop the frames of a traced error and its causes. They hold Celery's large copy of the traceback, in a cycle."""
    errors = [error]
    for one in errors:
        if isinstance(one, BaseException) and one.__traceback__:
            one.with_traceback(None)
            errors += [one.__cause__, one.__context__, one.exc if isinstance(one, Retry) else None]


def is_replacement(ignore: BaseException) -> bool:
    """Return whether a stock task's `replace()` raised this `Ignore`."""
    return ignore.args == ("Replaced by new task",)


# The worker's main process.


class WorkerRequest(StockWorkerRequest):  # type: ignore[misc]
    """A worker's request that hears of its success, and can keep the worker from firing its canvas."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        # The worker's own subclass replaces `on_success` without calling ours.
        on_success = cls.on_success

        def wrapped(self: WorkerRequest, ending: tuple[object, ...], *args: object, **kwargs: object) -> object:
            self._before_success(getattr(ending[1], "ckpt_sent", None))
            return on_success(self, ending, *args, **kwargs)

        cls.on_success = wrapped

    def _before_success(self, sent: Sent | None) -> None:
        """Hear that the pool has run the task to its end, with what `attach_sent` put on its trace."""
        raise NotImplementedError

    def _callbacks(self) -> list[Canvas] | None:
        """Return the callbacks in the message's body."""
        return cast("list[Canvas] | None", (self._payload[2] or {}).get("callbacks"))

    def _forget_canvas(self) -> None:
        """Keep the main process from firing the message's callbacks, errbacks, chain and chord."""
        self.__dict__["_payload"] = (*self._payload[:2], {})


def is_revoked(task_id: str) -> bool:
    """Return whether this worker has been told to revoke the id."""
    return task_id in worker_state.revoked


def is_stopping() -> bool:
    """Return whether a signal has asked for a warm shutdown. Celery announces that only in a `MainProcess`."""
    return worker_state.should_stop is not None and worker_state.should_stop is not False


def holds_messages() -> bool:
    """Return whether any task is running in this worker, or waiting for a slot."""
    return bool(worker_state.reserved_requests)


def shutdown_event(worker: WorkController) -> threading.Event:
    """Return the event that is set when the worker has shut down and its pool has drained."""
    return cast(threading.Event, worker.blueprint.shutdown_complete)


def has_children(worker: WorkController) -> bool:
    """Return whether the worker runs its tasks in child processes."""
    return issubclass(worker.pool_cls, PreforkPool)


def spawns_children(app: App) -> bool:
    """Return whether a prefork pool's children would be new interpreters here, as they are on macOS."""
    return "spawn" in (app.conf.get("worker_pool_start_method"), get_start_method())


def new_flag(name: str, *, shared: bool) -> None:
    """Give this process a flag. The pool's children see one that is `shared`, whether they are forked or spawned."""
    # A child gets a copy of this dict. One that is spawned gets it pickled, with the shared memory's descriptor.
    current_process()._config[name] = RawValue(c_bool, False) if shared else c_bool(False)


def flag(name: str) -> c_bool:
    """Return the flag that this process or its parent has made, or else one that nobody else sees."""
    return cast(c_bool, current_process()._config.get(name, c_bool(False)))


def queue_of(consumer: Consumer, message: Message) -> str:
    """Return the name of the queue that a message has come from, which AMQP does not say."""
    queues: dict[str, str] = {tag: name for name, tag in consumer.task_consumer._active_tags.items()}
    return queues[message.delivery_info["consumer_tag"]]


def sends_task_events(dispatcher: EventDispatcher | None) -> bool:
    """Return whether a worker's dispatcher sends task events, by its settings or because a monitor has asked."""
    return bool(dispatcher and dispatcher.enabled and (not dispatcher.groups or "task" in dispatcher.groups))


def is_rate_limited(consumer: Consumer, task_name: str) -> bool:
    """Return whether the task has a rate limit in this worker, from its code or from a remote command."""
    return consumer.task_buckets.get(task_name) is not None


# Requests and callbacks.

# The headers of Celery's own, and the other fields of a request.
REQUEST_FIELDS = frozenset((*vars(Context), "lang", "task", "argsrepr", "kwargsrepr", "compression"))


def make_request(fields: Mapping[str, object], /, **more: object) -> Request:
    """Build a request for the result backend and for errbacks."""
    return cast(Request, Context(fields, **more))


def execution_options(request: Mapping[str, object]) -> Options:
    """Return the options with which Celery would send a retry of this request."""
    return cast(Options, Context(request).as_execution_options())


def parse_time(value: object) -> datetime | None:
    """Read a request's `eta` or `expires`."""
    return cast("datetime | None", maybe_iso8601(value))


def call_errbacks(app: Celery, request: Request, error: BaseException, traceback: str | None) -> None:
    """Call or send a request's errbacks, as Celery does for a failed task."""
    app.backend._call_task_errbacks(request, error, traceback)


def assert_may_block() -> None:
    """Raise Celery's own error if this code is inside a task, which must not wait for another."""
    result.assert_will_not_block()


# Results.


class StoredResult(result.AsyncResult):  # type: ignore[misc]
    """An `AsyncResult` that gets its state from `_meta()`. It never subscribes to the result backend."""

    id: str
    app: Celery
    _cache = None

    def __init__(self, id: str, app: Celery) -> None:
        self.id = id
        self.app = app

    def _meta(self) -> dict[str, object]:
        """Return what a result backend would hold: `status`, `result`, `traceback` and more."""
        raise NotImplementedError

    def _get_task_meta(self) -> dict[str, object]:
        return self._meta()

    def __del__(self) -> None:
        pass


def group_result(app: Celery, id: str, members: list[result.AsyncResult]) -> result.GroupResult:
    """Return a `GroupResult` that does not subscribe to its members' results."""
    return app.GroupResult(id, members, ready_barrier=barrier())


def is_result(value: object) -> bool:
    """Return whether a value is an `AsyncResult` or a `GroupResult`."""
    return isinstance(value, result.ResultBase)


# Sending.


class _NoRouter:
    @staticmethod
    def route(options: Options, *_: object) -> Options:
        return options


def send_routed(app: Celery, task_name: str, options: Options) -> None:
    """Send a task whose options have been through `route`, without asking the router again."""
    app.send_task(task_name, router=_NoRouter, ignore_result=True, add_to_parent=False, **options)


def route(app: Celery, options: Options, name: str, call: tuple[Args, Kwargs], task: Task | None) -> Options:
    """Apply the app's `task_routes` to a message's options."""
    return cast(Options, app.amqp.router.route(options, name, *call, task))


def routes_need_arguments(app: Celery) -> bool:
    """Return whether some router is the app's own code, which may look at a task's arguments."""
    return not all(isinstance(one, MapRoute) for one in app.amqp.router.routes)


def expand_destination(app: Celery, options: Options) -> Options:
    """Replace the name of the queue in a message's options with the queue itself."""
    return cast(Options, app.amqp.router.expand_destination(options))


def task_defaults(task: Task) -> Options:
    """Return the options that `apply_async` takes from the task's attributes."""
    return {name: value for name, value in task._get_exec_options().items() if value is not None}


def checked_arguments(task: Task, args: Args, kwargs: Kwargs, skip: int, serializer: str) -> tuple[Args, Kwargs]:
    """Check and convert arguments as `apply_async` does. The first `skip` parameters are left for results."""
    args = (*(None,) * skip, *args)
    if task.typing and hasattr(task, "__header__"):
        task.__header__(*args, **kwargs)
    if (dump := getattr(task, "_dump_pydantic_arguments", None)) and serializer != "pickle":
        args, kwargs = dump(args, kwargs)
    return tuple(args)[skip:], kwargs


def reply_address(app: Celery) -> str | None:
    """Return where the result backend is to send this thread's results, or None if the app has no backend."""
    return None if isinstance(app.backend, DisabledBackend) else cast(str, app.thread_oid)


def reply_queue(app: Celery) -> Queue | None:
    """Return the queue that `rpc://` sends this thread's results to, if the broker drops them while it is missing.

    As in Celery, a task that may not wait for results has none.
    """
    is_needed = isinstance(app.backend, RPCBackend) and not (reorders_states(app) or _state.task_join_will_block())
    return app.backend.binding if is_needed else None


def reorders_states(app: Celery) -> bool:
    """Return whether a poll of the result backend can put an unfinished state behind a later one, and so lose that."""
    # `rpc://` requeues what it has polled, and only AMQP puts that back in its place.
    return isinstance(app.backend, RPCBackend) and producer_connection(app).transport.driver_type != "amqp"


def producer_connection(app: Celery) -> Connection:
    """Return the connection that the app's producers are made from, without opening it."""
    return cast(Connection, app.producer_pool.connections.connection)


def connection_like(connection: Connection, transport_options: Options) -> Connection:
    """Return an unopened connection to the same broker. `clone()` fails on one that is from a pool."""
    return Connection(**dict(connection._info(resolve=False), transport_options=transport_options))


def broker_errors_wrapped(producer: Producer) -> AbstractContextManager[None]:
    """Raise a broker's errors as `OperationalError`, as `send_task` does."""
    wrapped: AbstractContextManager[None] = producer.connection._reraise_as_library_errors()
    return wrapped


def wrap_publishing(app: Celery, around: Callable[..., object]) -> None:
    """Have each of the app's task messages go through `around(send, producer, name, message, **options)`.

    This is the one place after the app's `send_task`, and around its `before_task_publish` handlers.
    """
    if getattr(vars(app.amqp).get("send_task_message"), "func", None) is not around:
        vars(app.amqp)["send_task_message"] = partial(around, app.amqp.send_task_message)


def wrap_send_task(app: Celery, around: Callable[..., object]) -> None:
    """Have `app.send_task`, in which every task's `apply_async` ends, go through `around(send, app, name, ...)`."""
    wrapper = vars(app).get("send_task")
    while isinstance(wrapper, partial) and wrapper.func is not around:
        wrapper = wrapper.args[0] if wrapper.args else None
    if not isinstance(wrapper, partial):
        # Not the bound method, or a later patch of the class would be passed over.
        send = vars(app).get("send_task") or (lambda *args, **options: type(app).send_task(app, *args, **options))
        vars(app)["send_task"] = partial(around, send, app)


def redirect_tasks(app: Celery, queue: Queue) -> Callable[[], None]:
    """Add the queue to the app, and send every task of every app in this process to it. Return what undoes that."""
    to_queue = {"queue": app.amqp.queues.add(queue), "exchange": None, "routing_key": None, "exchange_type": None}
    original = vars(AMQP)["send_task_message"]

    def redirected(amqp: AMQP) -> Callable[..., object]:
        send = original.__get__(amqp, AMQP)
        return lambda *args, **options: send(*args, **options | to_queue)

    def undo() -> None:
        AMQP.send_task_message = original
        to_queue.clear()  # `wrap_publishing` may have kept a redirected function

    AMQP.send_task_message = property(redirected)
    return undo


# Apps and signatures.


def find_app(name: str) -> App:
    """Import an app as `celery -A name` does."""
    return cast(App, app_utils.find_app(name))


def app_behind(proxy: Celery) -> App:
    """Return the app itself, given it or a proxy such as `current_app`."""
    return cast(App, proxy.loader.app)


def as_current_app(app: App, work: Callable[[], T]) -> T:
    """Call `work` with this app as the current one. Celery 5.5 joins a chord through that, whatever it is."""
    before, _state._tls.current_app = _state._tls.current_app, app
    try:
        return work()
    finally:
        _state._tls.current_app = before


def own_app(signature: Signature) -> Celery | None:
    """Return the app that a signature was given, with no fallback to the current one."""
    return signature._app


def set_own_app(signature: Signature, app: Celery | None) -> None:
    """Give a signature its app."""
    signature._app = app


def as_signature(value: Canvas, *, app: Celery | None = None, clone: bool = False) -> Signature:
    """Turn a signature's dict back into a signature. Anything else is returned as it is."""
    return canvas.maybe_signature(value, app=app, clone=clone)


def as_signatures(option: object) -> list[Canvas]:
    """Read a `link` or `link_error` option, which is None, one signature or several."""
    return list(maybe_list(option) or ())


def celery_is_joining() -> bool:
    """Return whether Celery's own code is evaluating this `|`, as when it moves a chain's tail into a chord's body.

    Celery has no hook for that, so this looks at the caller of `__or__`.
    """
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("celery.")


Cloner = Literal["group", "chain"]


def stock_cloner() -> Cloner | None:
    """Return the kind of stock canvas that has called `clone()` on one of its parts, if any. A header is a group.

    Celery copies a part before it asks whether that is a chain or a group, and has no other hook.
    """
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code in (canvas.signature.__code__, canvas.maybe_signature.__code__):
        frame = frame.f_back
    if frame.f_globals is not vars(canvas):
        return None
    is_group = frame.f_code is canvas._maybe_group.__code__ or isinstance(frame.f_locals.get("self"), canvas.group)
    return "group" if is_group else "chain"

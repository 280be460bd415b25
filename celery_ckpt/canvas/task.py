"""Defines `CheckpointTask`, the base class of a task that can be a link."""

import socket
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, cast

from celery import Celery, Signature, Task
from celery.contrib.abortable import AbortableTask
from celery.exceptions import Retry
from celery.result import EagerResult

from celery_ckpt.adapter import compat, overrides, result_backend, run_options
from celery_ckpt.adapter.catalog import checked_options
from celery_ckpt.adapter.context import DELIVERY
from celery_ckpt.adapter.protocols import Args, Kwargs, Options, ResultBackend
from celery_ckpt.canvas import builtins
from celery_ckpt.canvas.bootstep import BulkActions
from celery_ckpt.canvas.calls import as_link, call_body, called_as_function, context_of
from celery_ckpt.canvas.chain import chain
from celery_ckpt.canvas.context import LinkContext
from celery_ckpt.canvas.pipe import pipeable
from celery_ckpt.canvas.submit import apply_alone
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import InvalidChain
from celery_ckpt.limits import Limit
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.planner.groups import GROUP_OPTIONS
from celery_ckpt.planner.links import is_checkpointed
from celery_ckpt.worker import bootsteps, executor, patches
from celery_ckpt.worker.current import current_execution, raise_if_refused
from celery_ckpt.worker.delivery import EagerDelivery
from celery_ckpt.worker.execution import Execution
from celery_ckpt.worker.redaction import RedactedBackend, guard_hooks
from celery_ckpt.worker.request import LinkRequest
from celery_ckpt.worker.tracer import checkpointing, refusing_links

if TYPE_CHECKING:

    class _TaskSignature(Signature):  # type: ignore[misc]
        """Celery's signature, whose stubs know neither `run_id` nor `ckpt_name`."""

        def set(self, immutable: bool | None = None, **options: Any) -> "_TaskSignature": ...


class CheckpointTask(compat.TracedTask):
    """A Celery task whose result is saved, so that a crash or a redelivery does not lose or repeat its work.

        @app.task(base=CheckpointTask, bind=True)
        def pay(self, invoice):
            return self.ckpt.effect("pay", bank.pay, (invoice,), lookup=bank.find)  # calls bank.pay(key, invoice)

    It runs as a link of a `celery_ckpt.chain`, or as a run of its own when it is sent alone. Set the `ckpt_` attributes
    in the task's decorator or on a subclass:

        ckpt_enabled      False makes it an ordinary Celery task
        ckpt_on_crash     "park" waits for a person after a crash, where "retry" runs the body again
        ckpt_max_crashes  how many crashes in a row fail the link
        ckpt_atomic       a database in which the whole body commits as one atomic block
        ckpt_version      the version of its result
        ckpt_migrations   for each older version, the function that upgrades a stored result
        ckpt_inputs       a function of its arguments that fingerprints what it reads
        ckpt_ttl          how long its result may be used before it runs again
        ckpt_keep_result  False drops its result once later links have used it
        ckpt_limits       a list of `Limit`s: how many of its links run at once, and how often one starts
        ckpt_undo         the signature that reverses it, or False if nothing needs to
        ckpt_call_apply_async  True has a run call the task's own `apply_async` for each link
    """

    ckpt_enabled: bool = True
    ckpt_on_crash: Literal["retry", "park"] | None = "retry"
    ckpt_max_crashes: int | None = None
    ckpt_atomic: Any = None
    ckpt_version: int = 1
    ckpt_migrations: Mapping[int, Callable[[Any], Any]] | None = None
    ckpt_inputs: Callable[..., Any] | None = None
    ckpt_ttl: float | timedelta | None = None
    ckpt_keep_result: bool = True
    ckpt_call_apply_async: bool | None = None
    ckpt_limits: Sequence[Limit] = ()
    ckpt_undo: Signature | Literal[False] | None = None

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        checked_options(cls)
        cls.__call__ = _outermost_call(cls)  # type: ignore[method-assign]
        if cls.ckpt_call_apply_async:
            cls.apply_async = _outermost_apply_async(cls)  # type: ignore[method-assign]
        if issubclass(cls, AbortableTask):
            cls.is_aborted = _also_by_run_id(cls.is_aborted)

    @classmethod
    def bind(cls, app: Celery) -> object:
        """Bind the task to an app, and give that app's workers their heartbeat, sweeper and built-in tasks."""
        bound = super().bind(app)
        # A class-based task may get its name later, on the instance.
        if cls.ckpt_enabled and not (cls.name or "").startswith("celery."):
            patches.install()
            compat.wrap_send_task(app, _refusing_within)
            bootsteps.register(app)
            app.steps["worker"].add(BulkActions)
            builtins.register(app, CheckpointTask)
        return bound

    @property
    def ckpt(self) -> LinkContext:
        """The running link's checkpoints: `step`, `effect`, `atomic`, `iterate`, `wait_for`, `sleep` and more."""
        return context_of(self)

    @property
    def backend(self) -> ResultBackend:
        """The result backend. While an encrypted link runs, it is kept from that link's arguments and errors."""
        backend, execution = super().backend, self._execution
        is_encrypted = execution and execution.attempt.engine.codec.cipher
        return cast(ResultBackend, RedactedBackend(backend) if is_encrypted else backend)

    @backend.setter
    def backend(self, value: ResultBackend) -> None:
        Task.backend.fset(self, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the body. Called directly, the task is a plain function and nothing is stored."""
        inner = super().__call__
        # Celery's own would hand the body a copy of the request, and what it clears there would be lost.
        if self._execution and getattr(inner, "__func__", None) is Task.__call__:
            return self.run(*args, **kwargs)
        return inner(*args, **kwargs)

    def apply_async(
        self, args: Args | None = None, kwargs: Kwargs | None = None, *positional: object, **options: Any
    ) -> Any:
        """Send the task, as Celery does. With a run option such as `run_id`, it is a chain of one and gives a `Run`."""
        if overrides.is_catching(self.name, options):  # it is a link already
            return super().apply_async(args, kwargs, *positional, **options)
        if _asks_for_a_run(options):
            with overrides.going_on_with(self, super().apply_async):
                return _send_as_run(self, args, kwargs, options)
        if lost := next((name for name in ("ckpt_undo", *GROUP_OPTIONS) if options.get(name) is not None), None):
            raise InvalidChain(f"{self.name} has {lost!r} outside a run. Use celery_ckpt's chain, group or chord.")
        if is_checkpointed(self):
            # Celery reuses task ids, so each send is told apart by an id of its own.
            options["headers"] = {DELIVERY: uuid.uuid4().hex, **(options.get("headers") or {})}
        return super().apply_async(args, kwargs, *positional, **options)

    def apply(self, args: Args | None = None, kwargs: Kwargs | None = None, *positional: object, **options: Any) -> Any:
        """Run the task in this process, as a run. With `run_id`, a `Run` is returned.

        The run is kept in memory, unless `task_always_eager` and `ckpt_store_url` are both set.
        """
        if overrides.is_catching(self.name, options):  # in eager mode, Celery's `apply_async` ends here
            return overrides.caught(args, kwargs, options)
        if not is_checkpointed(self):
            return super().apply(args, kwargs, *positional, **options)
        options.update(zip(("link", "link_error", "task_id", "retries", "throw"), positional, strict=False))
        if _asks_for_a_run(options):
            return chain(self.signature(args, kwargs)).apply(**options)
        return apply_alone(self, args, kwargs, options)

    def signature(self, args: Args | None = None, *positional: Any, **options: Any) -> Signature:
        """Return a signature, as Celery does. Under `ckpt_pipe_makes_run`, its `|` makes a `celery_ckpt.chain`."""
        made = super().signature(args, *positional, **options)
        return pipeable(made) if self.app.conf.get("ckpt_pipe_makes_run") and is_checkpointed(self) else made

    subtask = signature

    if TYPE_CHECKING:

        def s(self, *args: Any, **kwargs: Any) -> _TaskSignature:
            """Return a signature with these arguments."""

        def si(self, *args: Any, **kwargs: Any) -> _TaskSignature:
            """Return a signature with these arguments, and no others."""

    def apply_link(self, engine: Engine, ticket: Ticket, options: Options) -> EagerResult | None:
        """Run one link in this process, as a worker would. Eager mode calls this; it is not for users."""
        delivery = EagerDelivery(
            engine=engine,
            ticket=ticket,
            holder="eager",
            worker=socket.gethostname(),
            apply=super().apply,
            options=options,
        )
        with as_link():
            return executor.execute(self, delivery)

    def retry(
        self,
        args: Args | None = None,
        kwargs: Kwargs | None = None,
        exc: BaseException | None = None,
        throw: bool = True,
        eta: datetime | None = None,
        countdown: float | None = None,
        max_retries: int | None = None,
        **options: Any,
    ) -> Retry:
        """Retry the task, with Celery's arguments and budget. A link's retry is stored before its message is sent."""
        execution = self._execution
        if execution is None:
            return super().retry(args, kwargs, exc, throw, eta, countdown, max_retries, **options)
        # For an eager request Celery checks the budget and builds the retry, and publishes nothing.
        was_eager, self.request.is_eager = self.request.is_eager, True
        try:
            signal = super().retry(args, kwargs, exc, False, eta, countdown, max_retries, **options)
        finally:
            self.request.is_eager = was_eager
        signal.is_eager = False
        execution.ask_retry(signal, options, new_args=args is not None, new_kwargs=kwargs is not None)
        signal.sig = None  # or `apply()` would run it, and the store has it queued
        if throw:
            raise signal
        return signal

    def replace(self, sig: Signature) -> Any:
        """Replace the task with a signature or canvas, as Celery does. In a link, its tasks join the same run."""
        # Celery's own would first splice the message's canvas into `sig`. The store has that.
        return self.on_replace(sig) if self._execution else super().replace(sig)

    def on_replace(self, sig: Signature) -> Any:
        """Carry out a replacement. In a link, this ends the body, and the replacement commits as its outcome."""
        if execution := self._execution:
            raise execution.ask_replacement(sig)
        return super().on_replace(sig)

    def add_to_chord(self, sig: Signature, lazy: bool = False) -> Any:
        """Add a member to the task's group, as Celery does. In a run, it is added once, when this link commits."""
        execution = self._execution
        if execution is None or not execution.is_member:
            return super().add_to_chord(sig, lazy)
        if lazy:
            return _LazyMember(sig, self)
        return self.app.AsyncResult(execution.add_member(sig))

    def update_state(self, task_id: str | None = None, state: Any = None, meta: Any = None, **kwargs: Any) -> None:
        """Store the task's state, as Celery does. A link's body also stores it under its run's id."""
        super().update_state(task_id, state, meta, **kwargs)
        if (execution := self._execution) and task_id in (None, self.request.id) and not execution.attempt.ended:
            result_backend.update_run_state(self.app, execution.attempt.engine, execution.attempt.run, state, meta)

    def _request_base(self) -> type | None:
        return LinkRequest if is_checkpointed(self) else None

    def _around_tracer(self, tracer: compat.Tracer) -> compat.Tracer:
        if self.app.conf.get("ckpt_encryption_keys"):
            guard_hooks(self)
        return checkpointing(self, tracer) if is_checkpointed(self) else refusing_links(self, tracer)

    @property
    def _execution(self) -> Execution | None:
        execution = current_execution.get()
        return execution if execution is not None and execution.task is self else None


class _LazyMember(Signature):  # type: ignore[misc]
    """What `add_to_chord(lazy=True)` returns. Sending it adds it."""

    def __init__(self, member: Signature, adder: CheckpointTask) -> None:
        super().__init__(member, app=adder.app)
        self._adder = adder

    def apply_async(self, args: Args | None = None, kwargs: Kwargs | None = None, **options: Any) -> Any:
        return self._adder.add_to_chord(self.clone(args, kwargs, **options))


def _asks_for_a_run(options: Options) -> bool:
    # Tags that are no dict are the app's own option, as for its router.
    given = options if isinstance(options.get("tags"), Mapping | None) else options | {"tags": None}
    return any(given.get(name) is not None for name in ("run_id", "within", *run_options.NAMES))


def _refusing_within(
    send_task: Callable[..., object], _app: Celery, name: str, *args: object, **options: object
) -> object:
    """Send a task that is no run. Celery would take `within` for a transport's option, and send it at once."""
    if options.get("within") is not None:
        raise InvalidChain(f"{name} has `within` outside a run. Use celery_ckpt's chain, group or chord.")
    return send_task(name, *args, **options)


def _send_as_run(task: CheckpointTask, args: Args | None, kwargs: Kwargs | None, options: Options) -> Any:
    if any(options.get(name) is not None for name in ("chain", "chord", "group_id")):
        raise InvalidChain(
            f"{task.name} has a run_id, or another run option, inside a stock canvas. Use celery_ckpt.chain for it."
        )
    return chain(task.signature(args, kwargs)).apply_async(**options)


def _outermost_apply_async(cls: type[CheckpointTask]) -> Callable[..., Any]:
    """Return an `apply_async` that looks at `run_id` before the task's own does, which a taken id must not reach."""
    own = vars(cls).get("apply_async")

    def apply_async(
        self: CheckpointTask, args: Args | None = None, kwargs: Kwargs | None = None, *rest: object, **options: Any
    ) -> Any:
        if type(self) is cls and _asks_for_a_run(options) and not overrides.is_catching(self.name, options):
            return _send_as_run(self, args, kwargs, options)
        return (partial(own, self) if own else super(cls, self).apply_async)(args, kwargs, *rest, **options)

    return apply_async


def _also_by_run_id(is_aborted: Callable[..., bool]) -> Callable[..., bool]:
    """Return an `is_aborted` that also asks whether the link's run id has been aborted."""

    def either(self: CheckpointTask, **kwargs: object) -> bool:
        execution = None if "task_id" in kwargs else self._execution
        if execution is None:
            return is_aborted(self, **kwargs)
        return any(is_aborted(self, **kwargs, task_id=one) for one in (self.request.id, execution.attempt.run_id))

    return either


def _outermost_call(cls: type[CheckpointTask]) -> Callable[..., Any]:
    """Return a `__call__` that leads to the executor.

    It goes around the user's own `__call__`, which may skip `super()` or hold a transaction.
    """
    own = vars(cls).get("__call__")

    def __call__(self: CheckpointTask, /, *args: Any, **kwargs: Any) -> Any:
        inner = partial(own, self) if own else super(cls, self).__call__
        if type(self) is not cls:
            return inner(*args, **kwargs)
        execution = self._execution
        if execution is not None and not execution.entered:
            return executor.run(execution, partial(call_body, self, inner, args, kwargs))
        raise_if_refused()
        with called_as_function(self):
            return call_body(self, inner, args, kwargs)

    return __call__

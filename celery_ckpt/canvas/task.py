"""The base class of a task that can be a link."""

import socket
import uuid
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, Literal

from celery import Task
from kombu.utils.imports import symbol_by_name

from celery_ckpt.adapter import compat, telemetry
from celery_ckpt.adapter.catalog import checked_options
from celery_ckpt.adapter.context import DELIVERY, merge_headers
from celery_ckpt.canvas import builtins
from celery_ckpt.canvas.calls import as_link, call_body, called_as_function, context_of
from celery_ckpt.canvas.chain import chain
from celery_ckpt.canvas.context import LinkContext
from celery_ckpt.canvas.submit import apply_alone
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import InvalidChain
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.planner.links import is_checkpointed
from celery_ckpt.worker import bootsteps, executor
from celery_ckpt.worker.current import current_execution, raise_if_refused
from celery_ckpt.worker.execution import Execution
from celery_ckpt.worker.redaction import RedactedBackend, guard_hooks
from celery_ckpt.worker.request import LinkRequest


class CheckpointTask(compat.TracedTask):
    """A Celery task whose result is saved when it runs as a link of a `celery_ckpt.chain`."""

    ckpt_enabled: bool = True
    ckpt_on_crash: Literal["retry", "park"] | None = "retry"
    ckpt_max_crashes: int | None = None
    ckpt_atomic: Any = None
    ckpt_version: int = 1
    ckpt_migrations: Mapping[int, Callable[[Any], Any]] | None = None
    ckpt_inputs: Callable[..., Any] | None = None
    ckpt_ttl: float | timedelta | None = None
    ckpt_keep_result: bool = True

    Request: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        checked_options(cls)
        cls.__call__ = _outermost_call(cls)  # type: ignore[method-assign]

    @classmethod
    def bind(cls, app: Any) -> Any:
        bound = super().bind(app)
        # A class-based task may get its name later, on the instance.
        if cls.ckpt_enabled and not (cls.name or "").startswith("celery."):
            bootsteps.install(app)
            builtins.register(app, CheckpointTask)
        return bound

    @property
    def ckpt(self) -> LinkContext:
        return context_of(self)

    @property
    def backend(self) -> Any:
        backend, execution = super().backend, self._execution
        return RedactedBackend(backend) if execution and execution.attempt.engine.codec.cipher else backend

    @backend.setter
    def backend(self, value: Any) -> None:
        Task.backend.fset(self, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inner = super().__call__
        # Celery's own would hand the body a copy of the request, and what it clears there would be lost.
        if self._execution and getattr(inner, "__func__", None) is Task.__call__:
            return self.run(*args, **kwargs)
        return inner(*args, **kwargs)

    def apply_async(self, args: Any = None, kwargs: Any = None, *positional: Any, **options: Any) -> Any:
        """With `run_id`, the task runs as a chain of one and a `Run` is returned."""
        if options.get("run_id") is not None:
            if any(options.get(name) is not None for name in ("chain", "chord", "group_id")):
                raise InvalidChain(f"{self.name} has a run_id inside a stock canvas. Use celery_ckpt.chain for it.")
            return chain(self.signature(args, kwargs)).apply_async(**options)
        if is_checkpointed(self):
            # Celery reuses task ids, so each send is told apart by an id of its own.
            options["headers"] = {DELIVERY: uuid.uuid4().hex, **(options.get("headers") or {})}
        return super().apply_async(args, kwargs, *positional, **options)

    def apply(self, args: Any = None, kwargs: Any = None, *positional: Any, **options: Any) -> Any:
        if not is_checkpointed(self):
            return super().apply(args, kwargs, *positional, **options)
        options.update(zip(("link", "link_error", "task_id", "retries", "throw"), positional, strict=False))
        if options.get("run_id") is not None:
            return chain(self.signature(args, kwargs)).apply(**options)
        return apply_alone(self, args, kwargs, options)

    def apply_link(self, engine: Engine, ticket: Ticket, options: dict[str, Any]) -> Any:
        """For eager mode: run one link here, as a worker would. Not for users."""
        execution = Execution.begin(engine, self, ticket, "eager", socket.gethostname())
        if execution is None:
            return None
        attempt = execution.attempt
        attempt.confirms = []  # the next link is claimed at once
        if execution.sender_context:
            options = options | {"headers": merge_headers({}, execution.sender_context, options.get("headers", {}))}
        with as_link(), execution.active(), telemetry.attempt_span(attempt, {}):
            done = super().apply(attempt.args, attempt.kwargs, retries=attempt.link.retries, **options)
            execution.failed_outside_body(done.result)
            return done

    def retry(
        self,
        args: Any = None,
        kwargs: Any = None,
        exc: BaseException | None = None,
        throw: bool = True,
        eta: Any = None,
        countdown: float | None = None,
        max_retries: int | None = None,
        **options: Any,
    ) -> Any:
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

    def replace(self, sig: Any) -> Any:
        # Celery's own would first splice the message's canvas into `sig`. The store has that.
        return self.on_replace(sig) if self._execution else super().replace(sig)

    def on_replace(self, sig: Any) -> Any:
        if execution := self._execution:
            raise execution.ask_replacement(sig)
        return super().on_replace(sig)

    def start_strategy(self, app: Any, consumer: Any, **kwargs: Any) -> Any:
        own = symbol_by_name(self.Request)
        if is_checkpointed(self) and not issubclass(own, LinkRequest):
            bases = (LinkRequest,) if issubclass(LinkRequest, own) else (own, LinkRequest)
            self.Request = type(own.__name__, bases, {})
        return super().start_strategy(app, consumer, **kwargs)

    def _around_tracer(self, tracer: compat.Tracer) -> compat.Tracer:
        if self.app.conf.get("ckpt_encryption_keys"):
            guard_hooks(self)
        return executor.around(self, tracer) if is_checkpointed(self) else executor.refusing_links(self, tracer)

    @property
    def _execution(self) -> Execution | None:
        execution = current_execution.get()
        return execution if execution is not None and execution.task is self else None


def _outermost_call(cls: type[CheckpointTask]) -> Callable[..., Any]:
    """A `__call__` that goes around the user's own, which may skip `super()` or hold a transaction."""
    own = vars(cls).get("__call__")

    def __call__(self: CheckpointTask, /, *args: Any, **kwargs: Any) -> Any:
        inner = partial(own, self) if own else super(cls, self).__call__
        if type(self) is not cls:
            return inner(*args, **kwargs)
        execution = self._execution
        if execution is not None and not execution.entered:
            return execution.run(partial(call_body, self, inner, args, kwargs))
        raise_if_refused()
        with called_as_function(self):
            return call_body(self, inner, args, kwargs)

    return __call__

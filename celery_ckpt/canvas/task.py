"""The base class of a task that can be a link."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NoReturn

from celery import Task
from kombu.utils.imports import symbol_by_name

from celery_ckpt.bridge import compat
from celery_ckpt.bridge.apps import checked_options
from celery_ckpt.canvas.chain import chain
from celery_ckpt.canvas.compile import is_checkpointed
from celery_ckpt.canvas.context import LinkContext, called_as_function, context_of
from celery_ckpt.errors import NotSupported
from celery_ckpt.worker import steps, tracing
from celery_ckpt.worker.execution import Execution, current_execution
from celery_ckpt.worker.request import LinkRequest


class CheckpointTask(compat.TracedTask):
    """A Celery task whose result is saved when it runs as a link of a `celery_ckpt.chain`."""

    ckpt_enabled: bool = True
    ckpt_on_crash: Literal["retry", "park"] = "retry"
    ckpt_max_crashes: int | None = None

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
            steps.install(app)
        return bound

    @property
    def ckpt(self) -> LinkContext:
        return context_of(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inner = super().__call__
        # Celery's own would hand the body a copy of the request, and what it clears there would be lost.
        if self._execution and getattr(inner, "__func__", None) is Task.__call__:
            return self.run(*args, **kwargs)
        return inner(*args, **kwargs)

    def apply_async(self, args: Any = None, kwargs: Any = None, *positional: Any, **options: Any) -> Any:
        """With `run_id`, the task runs as a chain of one and a `Run` is returned."""
        if options.get("run_id") is not None and not positional:
            return chain(self.signature(args, kwargs)).apply_async(**options)
        if is_checkpointed(self):
            self._refuse_alone()
        return super().apply_async(args, kwargs, *positional, **options)

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        if is_checkpointed(self):
            raise NotSupported(f"Eager mode is not supported in this version. Call {self.name} as a function.")
        return super().apply(*args, **kwargs)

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
        self.request.is_eager = True
        try:
            signal = super().retry(args, kwargs, exc, False, eta, countdown, max_retries, **options)
        finally:
            self.request.is_eager = False
        signal.is_eager = False
        execution.ask_retry(signal, options, new_arguments=args is not None or kwargs is not None)
        if throw:
            raise signal
        return signal

    def replace(self, sig: Any) -> Any:
        if self._execution:
            raise NotSupported("self.replace() is not supported in this version.")
        return super().replace(sig)

    def start_strategy(self, app: Any, consumer: Any, **kwargs: Any) -> Any:
        own = symbol_by_name(self.Request)
        if is_checkpointed(self) and not issubclass(own, LinkRequest):
            bases = (LinkRequest,) if issubclass(LinkRequest, own) else (own, LinkRequest)
            self.Request = type(own.__name__, bases, {})
        return super().start_strategy(app, consumer, **kwargs)

    def _around_tracer(self, tracer: compat.Tracer) -> compat.Tracer:
        return tracing.around(self, tracer) if is_checkpointed(self) else tracing.refusing_links(self, tracer)

    @property
    def _execution(self) -> Execution | None:
        execution = current_execution.get()
        return execution if execution is not None and execution.task is self else None

    def _refuse_alone(self) -> NoReturn:
        raise NotSupported(
            f"A lone task is not supported in this version, and {self.name} was sent by itself or in a stock canvas. "
            "Send it in a celery_ckpt.chain, pass run_id=, or set ckpt_enabled=False on it."
        )


def _outermost_call(cls: type[CheckpointTask]) -> Callable[..., Any]:
    """A `__call__` that goes around the user's own, which may skip `super()` or hold a transaction."""
    own = vars(cls).get("__call__")

    def __call__(self: CheckpointTask, /, *args: Any, **kwargs: Any) -> Any:
        inner = partial(own, self) if own else super(cls, self).__call__
        if type(self) is not cls:
            return inner(*args, **kwargs)
        execution = self._execution
        if execution is not None and not execution.entered:
            return execution.run(partial(inner, *args, **kwargs))
        if execution is None and not self.request.called_directly and is_checkpointed(self):
            self._refuse_alone()
        with called_as_function(self):
            return inner(*args, **kwargs)

    return __call__

"""`chain`: a signature that Celery's canvas treats as opaque, and that runs as a stored run."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from celery import chain as stock_chain
from celery import current_app
from celery.canvas import Signature, maybe_signature

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.continuations import CHAIN_TYPE
from celery_ckpt.adapter.options import RUN_OPTIONS
from celery_ckpt.canvas import submit
from celery_ckpt.errors import InvalidChain, InvalidRunId
from celery_ckpt.ops.run import Run
from celery_ckpt.planner.shapes import kind_of


class chain(Signature):  # type: ignore[misc]
    """Tasks that run one after another, as in `celery.chain`, with each result saved.

    Sending it returns a `Run`. Pass `run_id` to make sending it twice safe.
    With `fuse=True`, a worker goes straight on to the next link where it can.
    """

    def __init__(self, *tasks: Any, app: Any = None, **options: Any) -> None:
        if len(tasks) == 1 and isinstance(tasks[0], Iterable) and not isinstance(tasks[0], Mapping | str):
            tasks = tuple(tasks[0])
        if app is None and tasks and isinstance(tasks[0], Signature):
            # A stock chord or chain around this one may look no deeper for its app.
            app = compat.own_app(tasks[0])
        super().__init__(CHAIN_TYPE, (), {"tasks": list(tasks)}, app=app, subtask_type=CHAIN_TYPE, **options)

    @classmethod
    def from_dict(cls, d: Mapping[str, Any], app: Any = None) -> "chain":
        made = cls([maybe_signature(task, app=app) for task in d["kwargs"]["tasks"]], app=app)
        made.update(args=tuple(d["args"]), options=dict(d["options"]), immutable=d.get("immutable", False))
        if partial_kwargs := d["kwargs"].get("kwargs"):
            made.kwargs["kwargs"] = dict(partial_kwargs)
        return made

    @property
    def tasks(self) -> list[Any]:
        tasks: list[Any] = self.kwargs["tasks"]
        return tasks

    @property
    def app(self) -> Any:
        first = self
        while isinstance(first, chain) and first.tasks and compat.own_app(first) is None:
            first = first.tasks[0]
        if isinstance(first, chain):
            return compat.own_app(first) or current_app
        return first.app if isinstance(first, Signature) else current_app

    def clone(self, args: Any = None, kwargs: Any = None, **options: Any) -> "chain":
        made = self._with(args, kwargs, options)
        made.tasks[:] = [maybe_signature(task, clone=True) for task in made.tasks]
        return made

    partial = clone

    def __call__(self, *args: Any, **kwargs: Any) -> Run:
        return self.apply_async(args, kwargs)

    def delay(self, *args: Any, **kwargs: Any) -> Run:
        return self.apply_async(args, kwargs)

    def apply_async(self, args: Any = None, kwargs: Any = None, route_name: Any = None, **options: Any) -> Run:
        """Store the run and send its first link. See the docs for what a repeated `run_id` does."""
        self._refuse_misplaced_run_id(kwargs, options)
        if self.app.conf.task_always_eager:
            run: Run = self.apply(args, kwargs, **options)
            return run
        return submit.send(self.app, self._with(args, kwargs, options))

    def apply_async_on_commit(
        self, args: Any = None, kwargs: Any = None, *, using: str | None = None, **options: Any
    ) -> Run:
        """Send it when Django's transaction commits. The `Run` has its id at once, and is unknown until then."""
        from django.db import transaction

        self._refuse_misplaced_run_id(kwargs, options)
        run, start = submit.prepare(self.app, self._with(args, kwargs, options))
        transaction.on_commit(start, using=using)
        return run

    def delay_on_commit(self, *args: Any, **kwargs: Any) -> Run:
        return self.apply_async_on_commit(args, kwargs)

    def apply(self, args: Any = None, kwargs: Any = None, throw: bool | None = None, **options: Any) -> Any:
        """Run it in this process. Unless `task_always_eager` is set, the run is kept only in memory."""
        run = submit.apply(self.app, self._with(args, kwargs, options), throw)
        # A stock group's result takes only Celery's own kind.
        return submit.as_eager_result(run, run.id) if "group_id" in options else run

    def freeze(self, _id: str | None = None, *positional: Any, **canvas: Any) -> Any:
        """Fix the run id, and return the run that sending this chain will start."""
        if _id or positional or canvas:
            # A stock canvas is fixing the task id under which it will look for this chain's result.
            return super().freeze(_id, *positional, **canvas)
        self.options["run_id"] = submit.run_id_for(self.options.get("run_id"))
        return Run(self.options["run_id"], self.app)

    def AsyncResult(self, task_id: str) -> Any:
        return self.app.AsyncResult(task_id)

    def stamp(self, visitor: Any = None, append_stamps: bool = False, **headers: Any) -> "chain":
        self.tasks[:] = [maybe_signature(task) for task in self.tasks]
        stock_chain(self.tasks, app=self.app, **self.options).stamp(visitor, append_stamps, **headers)
        return self

    @property
    def id(self) -> str | None:
        run_id: str | None = self.options.get("run_id") or self.options.get("task_id")
        return run_id

    def __or__(self, other: Any) -> Any:
        if not isinstance(other, Signature):
            return NotImplemented
        if compat.celery_is_joining():
            return stock_chain(self, other, app=compat.own_app(self))
        joined = self._with(None, None, {})
        if any(name in joined.options for name in ("link", "link_error")):
            # They belong to the tasks that it has so far.
            inner, joined = joined, chain(app=compat.own_app(self))
            joined.tasks.extend(joined._absorb(inner))
        joined.tasks.extend(joined._absorb(other))
        return joined

    # Celery's own would call ours, and be taken for Celery joining signatures by itself.
    __ior__ = __or__

    def __ror__(self, other: Any) -> Any:
        if not isinstance(other, Signature) or compat.celery_is_joining():
            return NotImplemented
        return chain(other, app=compat.own_app(self)) | self

    def __repr__(self) -> str:
        return f"celery_ckpt.chain({', '.join(map(repr, self.tasks))})"

    def _refuse_misplaced_run_id(self, kwargs: Any, options: Mapping[str, Any]) -> None:
        if "run_id" in (kwargs or ()) and options.get("run_id", self.options.get("run_id")) is None:
            raise InvalidRunId(
                "run_id was given as an argument of the first task, and the run has no id. Use apply_async(run_id=...)."
            )

    def _with(self, args: Any, kwargs: Any, options: Mapping[str, Any]) -> "chain":
        """A shallow copy with partial arguments and options applied."""
        made = type(self)(self.tasks, app=compat.own_app(self))
        given = {name: value for name, value in options.items() if value is not None}
        made.update(args=self.args, options=deepcopy(self.options) | given, immutable=self.immutable)
        partial_kwargs = self.kwargs.get("kwargs", {})
        if not self.immutable:
            made["args"] = (*(args or ()), *self.args)
            partial_kwargs = partial_kwargs | dict(kwargs or {})
        if partial_kwargs:
            made.kwargs["kwargs"] = partial_kwargs
        return made

    def _absorb(self, other: Any) -> list[Any]:
        """The members that `other` adds. They stay flat where they can, so that `|` builds no depth."""
        if not isinstance(other, chain):
            return [other]
        other = other._with(None, None, {})
        for name in RUN_OPTIONS:
            if name in other.options and name not in self.options:
                self.options[name] = other.options.pop(name)
        plain = not (other.options or other.args or other.immutable or other.kwargs.get("kwargs"))
        return other.tasks if plain else [other]


Signature.register_type(CHAIN_TYPE)(chain)


def chain_under_test(canvas: Any) -> chain:
    """A stock canvas is refused: it would be tested with guarantees that it does not have."""
    if isinstance(canvas, chain):
        return canvas
    if kind := kind_of(canvas):
        raise InvalidChain(f"This is a stock {kind}, which is not a run. Make it with celery_ckpt.chain.")
    return chain(canvas)

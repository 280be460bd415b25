"""Defines `chain`: a signature that Celery's canvas treats as one task, and that runs as a stored run."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any, cast

from celery import Celery, Signature, current_app
from celery import chain as stock_chain
from celery.result import AsyncResult as StockResult

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.continuations import CHAIN_TYPE
from celery_ckpt.adapter.options import RUN_OPTIONS
from celery_ckpt.adapter.protocols import Args, Canvas, Kwargs, Options
from celery_ckpt.canvas import submit
from celery_ckpt.errors import InvalidChain, InvalidRunId
from celery_ckpt.ops.run import Run
from celery_ckpt.planner.shapes import kind_of


class chain(Signature):  # type: ignore[misc]
    """Tasks that run one after another, as in `celery.chain`, with each result saved.

        run = chain(fetch.s(day), match.s(), pay.s()).apply_async(run_id=f"reconcile:{day}")

    Members are signatures of `CheckpointTask`s, or groups, chords and chains of them. Sending the chain returns a
    `Run`. It takes Celery's usual options, and those of `apply_async` below.
    """

    def __init__(self, *tasks: Signature | Iterable[Signature], app: Celery | None = None, **options: Any) -> None:
        if len(tasks) == 1 and isinstance(tasks[0], Iterable) and not isinstance(tasks[0], Mapping | str):
            tasks = tuple(tasks[0])
        if app is None and tasks and isinstance(tasks[0], Signature):
            # A stock chord or chain around this one may look no deeper for its app.
            app = compat.own_app(tasks[0])
        super().__init__(CHAIN_TYPE, (), {"tasks": list(tasks)}, app=app, subtask_type=CHAIN_TYPE, **options)

    @classmethod
    def from_dict(cls, d: Canvas, app: Celery | None = None) -> "chain":
        """Rebuild a chain from the dict that it is sent as."""
        made = cls([compat.as_signature(task, app=app) for task in d["kwargs"]["tasks"]], app=app)
        made.update(args=tuple(d["args"]), options=dict(d["options"]), immutable=d.get("immutable", False))
        if partial_kwargs := d["kwargs"].get("kwargs"):
            made.kwargs["kwargs"] = dict(partial_kwargs)
        return made

    @property
    def tasks(self) -> list[Signature]:
        """The chain's members, in order."""
        tasks: list[Signature] = self.kwargs["tasks"]
        return tasks

    @property
    def app(self) -> Celery:
        """The chain's own app, or else that of its first task, or else the current one."""
        first = self
        while isinstance(first, chain) and first.tasks and compat.own_app(first) is None:
            first = first.tasks[0]
        if isinstance(first, chain):
            return compat.own_app(first) or current_app
        return first.app if isinstance(first, Signature) else current_app

    def clone(self, args: Args | None = None, kwargs: Kwargs | None = None, **options: Any) -> "chain":
        """Return a copy, with partial arguments and options applied."""
        made = self._with(args, kwargs, options)
        made.tasks[:] = [compat.as_signature(task, clone=True) for task in made.tasks]
        return made

    partial = clone

    def __call__(self, *args: Any, **kwargs: Any) -> Run:
        """Send the chain, as `delay` does."""
        return self.apply_async(args, kwargs)

    def delay(self, *args: Any, **kwargs: Any) -> Run:
        """Send the chain with these arguments for its first task, under a random run id unless one was set."""
        return self.apply_async(args, kwargs)

    def apply_async(
        self, args: Args | None = None, kwargs: Kwargs | None = None, route_name: str | None = None, **options: Any
    ) -> Run:
        """Store the run, send its first link, and return the `Run`. Besides Celery's options, it takes:

        run_id       makes sending twice safe. The same chain under the same id gives the same run,
                     and another chain under that id raises `RunConflict`
        resume       False leaves a failed run as it is when it is sent again
        fuse         True lets a worker go straight on to the next link, with no message
        allow_plain  True admits tasks that are not checkpointed
        retention    how long the run is kept once it has finished, in seconds or as a timedelta
        """
        self._refuse_misplaced_run_id(kwargs, options)
        if self.app.conf.task_always_eager:
            return self.apply(args, kwargs, **options)
        return submit.send(self.app, self._with(args, kwargs, options))

    def apply_async_on_commit(
        self, args: Args | None = None, kwargs: Kwargs | None = None, *, using: str | None = None, **options: Any
    ) -> Run:
        """Send the chain when Django's transaction commits.

        The `Run` has its id at once, and is unknown to the store until then.
        """
        from django.db import transaction

        self._refuse_misplaced_run_id(kwargs, options)
        run, start = submit.prepare(self.app, self._with(args, kwargs, options))
        transaction.on_commit(start, using=using)
        return run

    def delay_on_commit(self, *args: Any, **kwargs: Any) -> Run:
        """Call `apply_async_on_commit` with these arguments for the first task."""
        return self.apply_async_on_commit(args, kwargs)

    def apply(
        self, args: Args | None = None, kwargs: Kwargs | None = None, throw: bool | None = None, **options: Any
    ) -> Run:
        """Run the chain in this process. Unless `task_always_eager` is set, the run is kept only in memory."""
        run = submit.apply(self.app, self._with(args, kwargs, options), throw)
        # A stock group's result takes only Celery's own kind.
        return cast(Run, submit.as_eager_result(run, run.id)) if "group_id" in options else run

    def freeze(self, _id: str | None = None, *positional: object, **canvas: object) -> Run:
        """Fix the run id, and return the run that sending this chain will start."""
        if _id or positional or canvas:
            # A stock canvas is fixing the task id under which it will look for this chain's result.
            return cast(Run, super().freeze(_id, *positional, **canvas))
        self.options["run_id"] = submit.run_id_for(self.options.get("run_id"))
        return Run(self.options["run_id"], self.app)

    def AsyncResult(self, task_id: str) -> StockResult:
        """Return Celery's result for a task id. A stock canvas around this chain calls it."""
        return self.app.AsyncResult(task_id)

    def stamp(self, visitor: object = None, append_stamps: bool = False, **headers: object) -> "chain":
        """Stamp the chain's members, as `celery.chain` does."""
        self.tasks[:] = [compat.as_signature(task) for task in self.tasks]
        stock_chain(self.tasks, app=self.app, **self.options).stamp(visitor, append_stamps, **headers)
        return self

    @property
    def id(self) -> str | None:
        """The run id, if one has been given or fixed by `freeze`."""
        run_id: str | None = self.options.get("run_id") or self.options.get("task_id")
        return run_id

    def __or__(self, other: Signature) -> Signature:
        """Return a longer `celery_ckpt.chain`, with `other` after this one's tasks."""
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

    def __ror__(self, other: Signature) -> Signature:
        if not isinstance(other, Signature) or compat.celery_is_joining():
            return NotImplemented
        return chain(other, app=compat.own_app(self)) | self

    def __repr__(self) -> str:
        return f"celery_ckpt.chain({', '.join(map(repr, self.tasks))})"

    def _refuse_misplaced_run_id(self, kwargs: Kwargs | None, options: Options) -> None:
        if "run_id" in (kwargs or ()) and options.get("run_id", self.options.get("run_id")) is None:
            raise InvalidRunId(
                "run_id was given as an argument of the first task, and the run has no id. Use apply_async(run_id=...)."
            )

    def _with(self, args: Args | None, kwargs: Kwargs | None, options: Options) -> "chain":
        """Return a shallow copy, with partial arguments and options applied."""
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

    def _absorb(self, other: Signature) -> list[Signature]:
        """Return the members that `other` adds. They stay flat where they can, so that `|` builds no depth."""
        if not isinstance(other, chain):
            return [other]
        other = other._with(None, None, {})
        for name in RUN_OPTIONS:
            if name in other.options and name not in self.options:
                self.options[name] = other.options.pop(name)
        plain = not (other.options or other.args or other.immutable or other.kwargs.get("kwargs"))
        return other.tasks if plain else [other]


Signature.register_type(CHAIN_TYPE)(chain)


def chain_under_test(canvas: Canvas) -> chain:
    """Return a task or chain as a `chain`. Refuse a stock canvas, which lacks the guarantees under test."""
    if isinstance(canvas, chain):
        return canvas
    if kind := kind_of(canvas):
        raise InvalidChain(f"This is a stock {kind}, which is not a run. Make it with celery_ckpt.chain.")
    return chain(canvas)

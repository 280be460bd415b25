"""Defines what `chain`, `group` and `chord` share: each is a signature that is sent as a run."""

from collections.abc import Iterable, Mapping
from copy import copy, deepcopy
from typing import TYPE_CHECKING, Any, cast

from celery import Celery, Signature, current_app
from celery import chain as stock_chain
from celery.result import AsyncResult as StockResult
from typing_extensions import Self

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.options import RUN_OPTIONS
from celery_ckpt.adapter.protocols import Args, Canvas, Kwargs, Options
from celery_ckpt.canvas import submit
from celery_ckpt.errors import InvalidChain, InvalidRunId
from celery_ckpt.ops.run import Run


class RunSignature(Signature):  # type: ignore[misc]
    """A canvas that is stored as one run. To a stock canvas around it, it is one task."""

    @classmethod
    def from_dict(cls, d: Canvas, app: Celery | None = None) -> Self:
        """Rebuild the canvas from the dict that it is sent as."""
        made = cls._from_parts(d["kwargs"], app)
        made.update(args=tuple(d["args"]), options=dict(d["options"]), immutable=d.get("immutable", False))
        if partial_kwargs := d["kwargs"].get("kwargs"):
            made.kwargs["kwargs"] = dict(partial_kwargs)
        return made

    @property
    def tasks(self) -> list[Signature]:
        """The canvas's members, in order."""
        tasks: list[Signature] = self.kwargs["tasks"]
        return tasks

    @property
    def app(self) -> Celery:
        """The canvas's own app, or else that of its first task, or else the current one."""
        first = self
        while isinstance(first, RunSignature) and first.tasks and compat.own_app(first) is None:
            first = first.tasks[0]
        if isinstance(first, RunSignature):
            return compat.own_app(first) or current_app
        return first.app if isinstance(first, Signature) else current_app

    @property
    def id(self) -> str | None:
        """The run id, if one has been given or fixed by `freeze`."""
        run_id: str | None = self.options.get("run_id") or self.options.get("task_id")
        return run_id

    def clone(self, args: Args | None = None, kwargs: Kwargs | None = None, **options: Any) -> Self:
        """Return a copy, with partial arguments and options applied."""
        made = self._with(args, kwargs, options)
        for name, part in self._parts().items():
            made.kwargs[name] = [*map(_cloned, part)] if isinstance(part, list) else _cloned(part)
        cloner = compat.stock_cloner()
        if cloner and made.options.get("within") is not None:
            raise InvalidChain(submit.STOCK_WITHIN)
        return made if cloner is None else cast(Self, made._for_stock(cloner))

    partial = clone

    if TYPE_CHECKING:
        # Celery's own, which also return the signature. Its stubs know neither our options nor our class.

        def set(self, immutable: bool | None = None, **options: Any) -> Self:
            """Change the canvas's options, and return it."""

        def on_error(self, errback: Any) -> Self:
            """Add an errback, and return the canvas."""

    def __call__(self, *args: Any, **kwargs: Any) -> Run:
        """Send the canvas, as `delay` does."""
        return self.apply_async(args, kwargs)

    def delay(self, *args: Any, **kwargs: Any) -> Run:
        """Send the canvas with these arguments for its first tasks, under a new run id unless one was set."""
        return self.apply_async(args, kwargs)

    def apply_async(
        self, args: Args | None = None, kwargs: Kwargs | None = None, route_name: str | None = None, **options: Any
    ) -> Run:
        """Store the run, send its first links, and return the `Run`. Besides Celery's options, it takes:

        run_id       makes sending twice safe. The same canvas under the same id gives the same run,
                     and another canvas under that id raises `RunConflict`
        within       a session, a connection or a Django alias. The run starts if and only if its transaction commits
        resume       False leaves a failed run as it is when it is sent again
        fuse         True lets a worker go straight on to the next link, with no message
        allow_plain  True admits tasks that are not checkpointed
        retention    how long the run is kept once it has finished, in seconds or as a timedelta
        tags         a dict of text, by which `find_runs` finds it

        exclusive        runs with the same text go one at a time, in the order sent
        if_busy          "raise" raises `RunBusy` in place of waiting for that text
        undo_on_failure  True reverses the run if it fails, by its links' `ckpt_undo`
        deadline         an aware datetime, or a duration from now, after which the run is overdue
        on_deadline      "cancel" also cancels it then
        """
        self._refuse_misplaced_run_id(kwargs, options)
        if self.app.conf.task_always_eager:
            return self.apply(args, kwargs, **options)
        return submit.send(self.app, self._with(args, kwargs, options))

    def apply_async_on_commit(
        self, args: Args | None = None, kwargs: Kwargs | None = None, *, using: str | None = None, **options: Any
    ) -> Run:
        """Send the canvas when Django's transaction commits.

        The `Run` has its id at once, and is unknown to the store until then. A process that dies right after the commit
        never sends it, so prefer `apply_async(within=...)`.
        """
        from django.db import transaction

        self._refuse_misplaced_run_id(kwargs, options)
        canvas = self._with(args, kwargs, options)
        if canvas.options.get("within") is not None:
            raise InvalidChain("`within` waits for the commit itself. Pass it to apply_async.")
        prepared = submit.Prepared(self.app, canvas)
        transaction.on_commit(prepared.start, using=using)
        return prepared.run

    def delay_on_commit(self, *args: Any, **kwargs: Any) -> Run:
        """Call `apply_async_on_commit` with these arguments for the first tasks."""
        return self.apply_async_on_commit(args, kwargs)

    def apply(
        self, args: Args | None = None, kwargs: Kwargs | None = None, throw: bool | None = None, **options: Any
    ) -> Run:
        """Run the canvas in this process. Unless `task_always_eager` is set, the run is kept only in memory."""
        run = submit.apply(self.app, self._with(args, kwargs, options), throw)
        # A stock group's result takes only Celery's own kind.
        return cast(Run, submit.as_eager_result(run, run.id)) if "group_id" in options else run

    def freeze(self, _id: str | None = None, *positional: object, **canvas: object) -> Run:
        """Fix the run id, and return the run that sending this canvas will start."""
        if _id or positional or canvas:
            # A stock canvas is fixing the task id under which it will look for this one's result.
            return cast(Run, super().freeze(_id, *positional, **canvas))
        self.options.update(submit.fixed_options(self.app, self))
        return Run(self.options["run_id"], self.app)

    def AsyncResult(self, task_id: str) -> StockResult:
        """Return Celery's result for a task id. A stock canvas around this one calls it."""
        return self.app.AsyncResult(task_id)

    def stamp(self, visitor: object = None, append_stamps: bool = False, **headers: object) -> Self:
        """Stamp the canvas's tasks, as Celery's own does."""
        self.tasks[:] = [compat.as_signature(task) for task in self.tasks]
        self._as_stock().stamp(visitor, append_stamps, **headers)
        return self

    def __or__(self, other: Signature) -> "RunSignature":
        """Return a longer canvas of ours, with `other` after this one's tasks."""
        if not isinstance(other, Signature):
            return NotImplemented
        if compat.celery_is_joining():
            return cast(RunSignature, stock_chain(self, other, app=compat.own_app(self)))
        return self._followed_by(other)

    # Celery's own would call ours, and be taken for Celery joining signatures by itself.
    __ior__ = __or__

    def __ror__(self, other: Signature) -> "RunSignature":
        if not isinstance(other, Signature) or compat.celery_is_joining():
            return NotImplemented
        return self._preceded_by(other)

    @classmethod
    def _from_parts(cls, parts: Kwargs, app: Celery | None) -> Self:
        return cls([compat.as_signature(task, app=app) for task in parts["tasks"]], app=app)

    def _parts(self) -> Kwargs:
        """Return the signatures that it is made of, under their names in `kwargs`."""
        return {name: part for name, part in self.kwargs.items() if name != "kwargs"}

    def _as_stock(self) -> Signature:
        """Return Celery's canvas of this kind, which shares this one's tasks."""
        raise NotImplementedError

    def _for_stock(self, cloner: compat.Cloner) -> Signature:
        """Return what a stock canvas should get when it copies this one."""
        return self

    def _followed_by(self, other: Signature) -> "RunSignature":
        raise NotImplementedError

    def _preceded_by(self, other: Signature) -> "RunSignature":
        raise NotImplementedError

    def _take_run_options(self, other: Signature) -> Signature:
        """Make the run options of a canvas of ours this one's, and return a copy of it without them."""
        if not isinstance(other, RunSignature) or ("run_id" in other.options and "run_id" in self.options):
            return other  # with an id of its own, it is a child run
        other = other._with(None, None, {})
        for name in RUN_OPTIONS:
            if name in other.options and name not in self.options:
                self.options[name] = other.options.pop(name)
        return other

    def _refuse_misplaced_run_id(self, kwargs: Kwargs | None, options: Options) -> None:
        if "run_id" in (kwargs or ()) and options.get("run_id", self.options.get("run_id")) is None:
            raise InvalidRunId(
                "run_id was given as an argument of the first task, and the run has no id. Use apply_async(run_id=...)."
            )

    def _with(self, args: Args | None, kwargs: Kwargs | None, options: Options) -> Self:
        """Return a shallow copy, with partial arguments and options applied."""
        made = type(self).__new__(type(self))
        Signature.__init__(made, dict(self), app=compat.own_app(self))
        given = {name: value for name, value in options.items() if value is not None}
        parts = {name: copy(part) if isinstance(part, list) else part for name, part in self._parts().items()}
        made.update(kwargs=parts, options=_copied(self.options) | given)
        partial_kwargs = self.kwargs.get("kwargs", {})
        if not self.immutable:
            made["args"] = (*(args or ()), *self.args)
            partial_kwargs = partial_kwargs | dict(kwargs or {})
        if partial_kwargs:
            made.kwargs["kwargs"] = partial_kwargs
        return made


def _copied(options: Options) -> Options:
    return {name: value if name == "within" else deepcopy(value) for name, value in options.items()}


def _cloned(part: Canvas) -> Signature:
    return compat.as_signature(part, clone=True)


def is_several(given: object) -> bool:
    """Return whether an argument is a list or generator of signatures, and not one signature."""
    return isinstance(given, Iterable) and not isinstance(given, Mapping | str)


def first_app(parts: Iterable[object]) -> Celery | None:
    """Return the app of a canvas's first part. A stock canvas around ours may look no deeper for its app."""
    first = next(iter(parts), None)
    return compat.own_app(first) if isinstance(first, Signature) else None

"""`chain`: a signature that Celery's canvas treats as opaque, and that runs as a stored run."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any, NoReturn

from celery import current_app
from celery.canvas import Signature, maybe_signature

from celery_ckpt.bridge import compat
from celery_ckpt.canvas.compile import CHAIN_TYPE
from celery_ckpt.canvas.sending import RUN_OPTIONS, run_id_for, send
from celery_ckpt.errors import InvalidRunId, NotSupported
from celery_ckpt.ops.run import Run


class chain(Signature):  # type: ignore[misc]
    """Tasks that run one after another, as in `celery.chain`, with each result saved.

    Sending it returns a `Run`. Pass `run_id` to make sending it twice safe.
    """

    def __init__(self, *tasks: Any, app: Any = None, **options: Any) -> None:
        if len(tasks) == 1 and isinstance(tasks[0], Iterable) and not isinstance(tasks[0], Mapping | str):
            tasks = tuple(tasks[0])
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
        made["options"] = deepcopy(made.options)
        made.tasks[:] = [maybe_signature(task, clone=True) for task in made.tasks]
        return made

    partial = clone

    def __call__(self, *args: Any, **kwargs: Any) -> Run:
        return self.apply_async(args, kwargs)

    def delay(self, *args: Any, **kwargs: Any) -> Run:
        return self.apply_async(args, kwargs)

    def apply_async(self, args: Any = None, kwargs: Any = None, route_name: Any = None, **options: Any) -> Run:
        """Store the run and send its first link. See the docs for what a repeated `run_id` does."""
        if "run_id" in (kwargs or ()) and options.get("run_id", self.id) is None:
            raise InvalidRunId(
                "run_id was given as an argument of the first task, and the run has no id. Use apply_async(run_id=...)."
            )
        if self.app.conf.task_always_eager:
            self.apply()
        return send(self.app, self._with(args, kwargs, options))

    def apply(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotSupported("Eager mode is not supported in this version. Send the chain to a worker.")

    def freeze(self, _id: str | None = None, *positional: Any, **canvas: Any) -> Run:
        """Fix the run id, and return the run that sending this chain will start."""
        if positional or canvas:
            raise NotSupported(
                "A celery_ckpt.chain inside a stock chain, group or chord is not supported in this version. "
                "Make the outer one a celery_ckpt.chain."
            )
        self.options["run_id"] = run_id_for(self.options.get("run_id", _id))
        return Run(self.options["run_id"], self.app)

    @property
    def id(self) -> str | None:
        run_id: str | None = self.options.get("run_id")
        return run_id

    def __or__(self, other: Any) -> Any:
        if not isinstance(other, Signature):
            return NotImplemented
        joined = self._with(None, None, {})
        joined.tasks.extend(joined._absorb(other))
        return joined

    def __ror__(self, other: Any) -> Any:
        return chain(other, app=compat.own_app(self)) | self if isinstance(other, Signature) else NotImplemented

    def __repr__(self) -> str:
        return f"celery_ckpt.chain({', '.join(map(repr, self.tasks))})"

    def _with(self, args: Any, kwargs: Any, options: Mapping[str, Any]) -> "chain":
        """A shallow copy with partial arguments and options applied."""
        made = type(self)(self.tasks, app=compat.own_app(self))
        given = {name: value for name, value in options.items() if value is not None}
        made.update(args=self.args, options=self.options | given, immutable=self.immutable)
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

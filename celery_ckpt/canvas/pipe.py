"""Makes `a.s() | b.s()` a run, under `ckpt_pipe_makes_run`."""

from typing import Any

from celery import Signature
from celery import chain as stock_chain
from typing_extensions import override

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.protocols import App, Args, Kwargs
from celery_ckpt.canvas.chain import chain
from celery_ckpt.canvas.signature import RunSignature
from celery_ckpt.planner.links import is_checkpointed
from celery_ckpt.planner.shapes import task_names


class PipeableSignature(Signature):  # type: ignore[misc]
    """The signature of a checkpointed task, whose `|` makes our chain if what follows is checkpointed too."""

    def __or__(self, other: Signature) -> Signature:
        if not isinstance(other, Signature):
            return NotImplemented
        if compat.celery_is_joining():
            return super().__or__(other)
        return _Pipe(self)._followed_by(other)

    __ior__ = __or__

    def clone(self, args: Args | None = None, kwargs: Kwargs | None = None, **options: Any) -> "PipeableSignature":
        """Return a copy, with partial arguments and options applied."""
        return pipeable(super().clone(args, kwargs, **options))

    partial = clone


def pipeable(signature: Signature) -> PipeableSignature:
    """Return a task's signature as one whose `|` makes a run."""
    return PipeableSignature(signature, app=compat.own_app(signature))


class _Pipe(chain):
    """A chain that nobody has asked for by name. With a plain task in it, it is the stock chain that it was before."""

    @override
    def _followed_by(self, other: Signature) -> RunSignature:
        if isinstance(other, RunSignature) or _is_all_checkpointed(self.app, other):
            return super()._followed_by(other)
        made: RunSignature = self._unpiped() | other
        return made

    @override
    def _preceded_by(self, other: Signature) -> RunSignature:
        if _is_all_checkpointed(self.app, other):
            return _Pipe(other)._followed_by(self)
        made: RunSignature = other | self._unpiped()
        return made

    def _unpiped(self) -> Signature:
        # One that has options or arguments of its own keeps them, as one task of the stock chain.
        is_bare = not (self.options or self.args or self.kwargs.get("kwargs"))
        return stock_chain(self.tasks if is_bare else [self], app=self.app)


def _is_all_checkpointed(app: App, canvas: Signature) -> bool:
    return all(is_checkpointed(app.tasks.get(name)) for name in task_names(canvas))

"""Defines `chain`: tasks that run one after another, as a stored run."""

from collections.abc import Iterable
from typing import Any, cast

from celery import Celery, Signature
from celery import chain as stock_chain
from typing_extensions import override

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.continuations import CHAIN_TYPE
from celery_ckpt.adapter.protocols import Args, Canvas, Kwargs
from celery_ckpt.canvas.signature import RunSignature, first_app, is_several
from celery_ckpt.errors import InvalidChain
from celery_ckpt.ops.run import Run
from celery_ckpt.planner.shapes import is_empty_chain, kind_of, refuse_empty_replacement


class chain(RunSignature):
    """Tasks that run one after another, as in `celery.chain`, with each result saved.

        run = chain(fetch.s(day), match.s(), pay.s()).apply_async(run_id=f"reconcile:{day}")

    Members are signatures of `CheckpointTask`s, or groups, chords and chains of them. Sending the chain returns a
    `Run`. It takes Celery's usual options, and those of `apply_async`.
    """

    def __init__(self, *tasks: Signature | Iterable[Signature], app: Celery | None = None, **options: Any) -> None:
        members = list(tasks[0] if len(tasks) == 1 and is_several(tasks[0]) else tasks)
        app = app or first_app(members)
        super().__init__(CHAIN_TYPE, (), {"tasks": members}, app=app, subtask_type=CHAIN_TYPE, **options)

    @override
    def apply_async(
        self, args: Args | None = None, kwargs: Kwargs | None = None, route_name: str | None = None, **options: Any
    ) -> Run:
        if "parent_id" in options and is_empty_chain(self):  # it is a callback, and as on stock Celery does nothing
            return cast(Run, None)
        return super().apply_async(args, kwargs, **options)

    @override
    def freeze(self, _id: str | None = None, *positional: object, **canvas: object) -> Run:
        if _id:  # only a plain task's `replace()` gets this far with an empty chain
            refuse_empty_replacement(self)
        return super().freeze(_id, *positional, **canvas)

    def __repr__(self) -> str:
        return f"celery_ckpt.chain({', '.join(map(repr, self.tasks))})"

    @override
    def _as_stock(self) -> Signature:
        return stock_chain(self.tasks, app=self.app, **self.options)

    @override
    def _for_stock(self, cloner: compat.Cloner) -> Signature:
        # Celery passes over only its own empty chain.
        return stock_chain(app=self.app) if is_empty_chain(self) else self

    @override
    def _followed_by(self, other: Signature) -> RunSignature:
        joined = self._with(None, None, {})
        if any(name in joined.options for name in ("link", "link_error")):
            # They belong to the tasks that it has so far.
            inner, joined = joined, type(self)(app=compat.own_app(self))
            joined.tasks.extend(joined._absorb(inner))
        joined.tasks.extend(joined._absorb(other))
        return joined

    @override
    def _preceded_by(self, other: Signature) -> RunSignature:
        return joined(other, self)

    def _absorb(self, other: Signature) -> list[Signature]:
        """Return the members that `other` adds. They stay flat where they can, so that `|` builds no depth."""
        other = self._take_run_options(other)
        if not isinstance(other, chain) or other.options or other.args or other.immutable or other.kwargs.get("kwargs"):
            return [other]
        return other.tasks


Signature.register_type(CHAIN_TYPE)(chain)


def joined(first: Signature, second: Signature) -> chain:
    """Return the chain of two signatures, with the run options of either."""
    made = chain(app=first_app([second]) or first_app([first]))
    made.tasks.extend([*made._absorb(first), *made._absorb(second)])
    return made


def chain_under_test(canvas: Canvas) -> RunSignature:
    """Return a task as a `chain`, and a canvas of ours as it is. Refuse a stock canvas, which is no run."""
    if isinstance(canvas, RunSignature):
        return canvas
    if kind := kind_of(canvas):
        raise InvalidChain(f"This is a stock {kind}, which is not a run. Make it with celery_ckpt.chain.")
    return chain(canvas)

"""Defines `group` and `chord`: tasks that run side by side, as a stored run."""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any, TypeAlias, cast

from celery import Celery, Signature
from celery import chord as stock_chord
from celery import group as stock_group
from typing_extensions import Self, override

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.continuations import CHORD_TYPE, GROUP_TYPE
from celery_ckpt.adapter.options import RUN_OPTIONS
from celery_ckpt.adapter.protocols import Args, Kwargs, Options
from celery_ckpt.canvas.chain import joined
from celery_ckpt.canvas.signature import RunSignature, first_app, is_several
from celery_ckpt.errors import InvalidChain
from celery_ckpt.ops.run import Run
from celery_ckpt.planner.groups import GROUP_OPTIONS
from celery_ckpt.planner.shapes import MAX_LINKS, TOO_MANY_LINKS

Members: TypeAlias = Signature | Iterable[Signature]


class group(RunSignature):
    """Tasks that run side by side, as in `celery.group`, with each result saved.

        run = group(pay.s(invoice) for invoice in invoices).apply_async(run_id=f"payroll:{month}")

    Its result is the list of its members' results. Its `Run` also has `results`, `join()` and `completed_count()`.
    """

    def __init__(self, *tasks: Members, app: Celery | None = None, **options: Any) -> None:
        members = _members(tasks[0] if len(tasks) == 1 else tasks)
        app = app or first_app(members)
        super().__init__(GROUP_TYPE, (), {"tasks": members}, app=app, subtask_type=GROUP_TYPE, **options)

    @override
    def __call__(self, *args: Any, **options: Any) -> Run:
        """Send the group. As on `celery.group`, keywords are options and not arguments."""
        return self.apply_async(args, **options)

    def link(self, callback: Signature) -> Signature:
        """Add a callback for when every member has committed. As on `celery.group`, it gets no result."""
        return super().link(callback.clone().set(immutable=True))

    def skew(self, start: float = 1.0, stop: float | None = None, step: float = 1.0) -> Self:
        """Give each member a longer countdown than the one before it."""
        self._as_stock().skew(start, stop, step)
        return self

    def __len__(self) -> int:
        return len(self.tasks)

    def __repr__(self) -> str:
        return f"celery_ckpt.group({', '.join(map(repr, self.tasks))})"

    @override
    def _as_stock(self) -> Signature:
        return stock_group(self.tasks, app=self.app, **self.options)

    @override
    def _for_stock(self, cloner: compat.Cloner) -> Signature:
        """Become a stock group where Celery takes one apart, so that the results have the shape that they had."""
        if cloner != "group" and self.tasks:
            return self
        if own := next((name for name in (*RUN_OPTIONS, *GROUP_OPTIONS) if name in self.options), None):
            raise InvalidChain(
                f"A stock canvas would take this group apart, and lose its {own!r}. "
                "Use celery_ckpt's chain, group or chord around it."
            )
        return self._as_stock()

    @override
    def _followed_by(self, other: Signature) -> RunSignature:
        made = chord((), app=compat.own_app(self))
        made.kwargs.update(header=made._take_run_options(self), body=made._take_run_options(other))
        return made

    @override
    def _preceded_by(self, other: Signature) -> RunSignature:
        return joined(other, self)


class chord(RunSignature):
    """A group, and a body that gets the list of its results, as in `celery.chord`, with each result saved.

    run = chord((pay.s(invoice) for invoice in invoices), report.s()).apply_async(run_id=f"payroll:{month}")
    """

    def __init__(
        self,
        header: Members,
        body: Signature | None = None,
        *,
        args: Args | None = None,
        kwargs: Kwargs | None = None,
        app: Celery | None = None,
        **options: Any,
    ) -> None:
        # A group stays whole, with its options.
        kept = header if isinstance(header, group | stock_group) else _members(header)
        parts = {**(kwargs or {}), "header": kept, "body": body}
        super().__init__(CHORD_TYPE, args, parts, app=app, subtask_type=CHORD_TYPE, **options)
        compat.set_own_app(self, app or first_app(self.tasks) or first_app([body]))

    @property
    @override
    def tasks(self) -> list[Signature]:
        """The members of the chord's header."""
        header = self.kwargs["header"]
        return cast("list[Signature]", header if isinstance(header, list) else header.tasks)

    @property
    def body(self) -> Signature | None:
        """The signature that gets the header's results."""
        return self.kwargs["body"]

    @override
    def __call__(self, body: Signature | None = None, **options: Any) -> Run:
        """Send the chord, with this body if it has none yet."""
        return self.apply_async((), {} if body is None else {"body": body}, **options)

    @override
    def stamp(self, visitor: object = None, append_stamps: bool = False, **headers: object) -> Self:
        self._as_stock().stamp(visitor, append_stamps, **headers)
        return self

    def __repr__(self) -> str:
        return f"celery_ckpt.chord([{', '.join(map(repr, self.tasks))}], {self.body!r})"

    @override
    @classmethod
    def _from_parts(cls, parts: Kwargs, app: Celery | None) -> Self:
        header = parts["header"]
        rebuilt = partial(compat.as_signature, app=app)
        return cls([*map(rebuilt, header)] if is_several(header) else rebuilt(header), rebuilt(parts["body"]), app=app)

    @override
    def _as_stock(self) -> Signature:
        made = stock_chord([], app=self.app, **self.options)
        made.kwargs.update(header=self.tasks, body=self.body)
        return made

    @override
    def _followed_by(self, other: Signature) -> RunSignature:
        return joined(self, other)

    @override
    def _preceded_by(self, other: Signature) -> RunSignature:
        return joined(other, self)

    @override
    def _with(self, args: Args | None, kwargs: Kwargs | None, options: Options) -> Self:
        kwargs = dict(kwargs or {})
        body = kwargs.pop("body", None)
        made = super()._with(args, kwargs, options)
        made.kwargs["body"] = self.body if body is None else body
        return made


Signature.register_type(GROUP_TYPE)(group)
Signature.register_type(CHORD_TYPE)(chord)


def _members(given: Members) -> list[Signature]:
    if isinstance(given, group | stock_group) and given.options.keys().isdisjoint(("run_id", *GROUP_OPTIONS)):
        given = given.tasks
    members = list(islice(given, MAX_LINKS + 1)) if is_several(given) else [given]
    if len(members) > MAX_LINKS:
        raise InvalidChain(TOO_MANY_LINKS)
    return members

"""Collects a plan's links, and names them."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from celery_ckpt.adapter import compat, overrides
from celery_ckpt.adapter.catalog import limits_of
from celery_ckpt.adapter.options import LinkOptions, start_time, storable_options
from celery_ckpt.adapter.protocols import App, Canvas, Headers, Kwargs, Options, Task
from celery_ckpt.engine.core import Engine, encode_call
from celery_ckpt.errors import InvalidChain, NotSupported, UnstorableValue
from celery_ckpt.model.commands import Plan
from celery_ckpt.model.graph import JOIN_PREFIX, connect_links
from celery_ckpt.model.names import MAX_NAME, is_name, member_prefix
from celery_ckpt.model.records import Link, LinkKind, LinkPlan, Membership
from celery_ckpt.planner.shapes import task_names
from celery_ckpt.settings import check_undo

MAX_BYTES = 256 * 1024 * 1024


@dataclass(frozen=True)
class Call:
    """The arguments and options that a signature, and the canvases around it, give to its first tasks."""

    args: tuple[Any, ...] = ()
    kwargs: Kwargs = field(default_factory=dict)
    options: Options = field(default_factory=dict)
    immutable: bool = False


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a plan comes from, which its tasks' requests show."""

    root_id: str | None = None  # as the links are to store it
    has_root: bool = False  # if not, each first link is the root of what follows it
    parent_id: str | None = None
    nesting: int = 0
    is_sent: bool = True  # and not applied, for which Celery calls no `apply_async`
    texts: tuple[str, ...] = ()  # while a child is checked with its parent: each ancestor's exclusive text


class Span(NamedTuple):
    """The links of one member: those from one count of the plan's links up to another, and its last."""

    start: int
    stop: int
    last: str


def is_checkpointed(task: object) -> bool:
    """Return whether a task is a `CheckpointTask` with checkpoints switched on."""
    return isinstance(task, compat.TracedTask) and bool(task.ckpt_enabled) and not task.name.startswith("celery.")


class PlanBuilder:
    """Collects links in reading order, and checks each against its task."""

    def __init__(
        self,
        app: App,
        engine: Engine,
        origin: Origin,
        *,
        allow_plain: bool,
        parent: Link | None = None,
        undoes: str | None = None,
        headers: Headers | None = None,
    ) -> None:
        """Start a plan. A replacement's links have a `parent`, share its groups, and get its `headers`."""
        self.app = app
        self._headers = dict(headers or {})
        self.engine = engine
        self.origin = origin
        self.allow_plain = allow_plain
        self.exclusive = ""  # the run's own text, if it is known
        self._parent = parent.name if parent else None
        self._inherited = parent.plan if parent else LinkPlan(task="", undoes=undoes)
        self._order: list[str] = []
        self._children: set[str] = set()
        self._fixed_name: str | None = None
        self._links: dict[str, tuple[Link, LinkOptions]] = {}
        self._calls: dict[str, bytes] = {}
        self._repeats: Counter[str] = Counter()
        self._bytes = 0
        self._named: set[str] = set()
        self._prefix = member_prefix(parent.name) if parent else "" if undoes is None else "/undo/"

    def add_task(
        self, task_name: str, call: Call, after: str | None, scope: LinkOptions, *, parks: bool = False
    ) -> str:
        """Add a link that runs a task after the link `after`, and return its name."""
        name = self._fixed_name or self._name(task_name, call.options.get("ckpt_name"))
        try:
            return self._add_task(name, task_name, call, after, scope, parks)
        except (InvalidChain, NotSupported) as error:
            raise type(error)(str(error), link=name) from None
        except UnstorableValue as error:
            raise UnstorableValue(f"Its arguments cannot be stored: {error}", link=name) from error

    def add_join(self, members: list[str], after: str | None) -> str:
        """Add the link that ends a group, and return its name."""
        self._repeats[JOIN_PREFIX] += 1
        name = f"{JOIN_PREFIX}{self._prefix}group{self._repeats[JOIN_PREFIX]}"
        follows = tuple(members) or ((after,) if after else ())
        plan = LinkPlan(task="", kind="join", after=follows, immutable=not members)
        # What comes after it has a member as its parent, as on stock Celery.
        before = self._links.get(follows[-1]) if follows else None
        link = Link(name=name, plan=plan, task_id=before[0].task_id if before else str(uuid.uuid4()))
        # It may get the callbacks of the link that it replaces.
        return self._add(link, LinkOptions(given={"headers": self._headers} if self._headers else {}))

    def __len__(self) -> int:
        return len(self._order)

    def add_group(self, members: Sequence[Span], concurrency: int, tolerate: int | None) -> None:
        """Make links the members of a group, around any that they are in, if it limits or tolerates them."""
        if concurrency or tolerate != 0:
            self._repeats["group/"] += 1
            group = f"{self._prefix}group {self._repeats['group/']}"
            for position, (start, stop, last) in enumerate(members):
                member = Membership(group, last, position, concurrency, tolerate)
                for name in self._order[start:stop]:
                    self.change_plan(name, groups=(member, *self._links[name][0].plan.groups))

    def add_child(self, name: str, run_id: str) -> None:
        """Make a link stand for a child run."""
        if run_id in self._children:
            raise InvalidChain(f"Two child runs have the id {run_id!r}. Give each its own.")
        self._children.add(run_id)
        self.change_plan(name, child=run_id)

    def is_free(self, name: str) -> bool:
        """Return whether a link could be given this `ckpt_name`."""
        is_fit = is_name(name, MAX_NAME - len(self._prefix)) and not name.startswith(JOIN_PREFIX) and "/" not in name
        return is_fit and self._prefix + name not in self._links

    @contextmanager
    def naming(self, name: str) -> Iterator[None]:
        """Give the task that is added inside the block this very name."""
        self._fixed_name = name
        yield
        self._fixed_name = None

    def change_plan(self, name: str, **changes: Any) -> None:
        """Change fields of a link's plan."""
        link, options = self._links[name]
        self._links[name] = (replace(link, plan=replace(link.plan, **changes)), options)

    def add_callbacks(self, name: str, callbacks: list[Canvas], *, followed: bool = False) -> None:
        """Add callbacks that fire when a link commits."""
        link, options = self._links[name]
        self._links[name] = (link, replace(options, callbacks=[*options.callbacks, *callbacks], followed=followed))

    def build(self, last: str) -> Plan:
        """Return the plan, whose result is that of the link `last`."""
        links, previous = [], ("", b"")
        for link, options in self._links.values():
            if notified := [*options.callbacks, *options.errbacks, *options.shared_errbacks]:
                names = {name for signature in notified for name in task_names(signature)}
                options = replace(options, by_name=sorted(name for name in names if name not in self.app.tasks))
            # Most links have the options of the one before.
            text = "" if options.has_data else repr(options)
            if not text or text != previous[0]:
                previous = (text, self._counted(partial(options.encode, self.engine.codec)))
            plan = replace(
                link.plan,
                parent=self._parent,
                groups=(*self._inherited.groups, *link.plan.groups),
                undoes=link.plan.undoes or self._inherited.undoes,
                options=previous[1],
                # Its task's `apply_async` may add some.
                has_callbacks=bool(options.callbacks) or options.calls_apply_async,
                has_errbacks=bool(options.errbacks) or options.calls_apply_async,
            )
            links.append(replace(link, plan=plan))
        shared = any(options.shared_errbacks for _, options in self._links.values())
        return Plan(connect_links(links), self._calls, last, shared, frozenset(self._named))

    def _add_task(
        self, name: str, task_name: str, call: Call, after: str | None, scope: LinkOptions, parks: bool
    ) -> str:
        task = self.app.tasks.get(task_name)
        given = storable_options(self.app, call.options)
        if self._headers:
            given["headers"] = self._headers | given.get("headers", {})
        defaults = storable_options(self.app, compat.task_defaults(task)) if task else {}
        serializer = (defaults | given).get("serializer", self.app.conf.task_serializer)
        receives = after is not None and not call.immutable
        try:
            args, kwargs = (
                compat.checked_arguments(task, call.args, call.kwargs, receives, serializer)
                if task
                else (call.args, call.kwargs)
            )
        except TypeError as error:
            hint = " It receives the result before it first; use .si() if it should not." if receives else ""
            raise TypeError(f"link {name!r}: {error}.{hint}") from None
        self._calls[name] = self._counted(lambda: encode_call(self.engine.codec, args, kwargs, serializer))
        task_id = call.options.get("task_id") or str(uuid.uuid4())
        if not is_name(task_id):
            raise InvalidChain(f"A task id is text of at most {MAX_NAME} characters.")
        delay, not_before = start_time(call.options)
        plan = LinkPlan(
            task=task_name,
            kind=self._kind(task_name, task),
            after=() if after is None else (after,),
            immutable=call.immutable,
            delay=delay,
            not_before=not_before,
        )
        retries = int(call.options.get("retries") or 0)
        link = Link(name=name, plan=plan, task_id=task_id, retries=retries, park_on_crash=parks)
        # A task id that the app knows is one that it may revoke or look up, and that takes a message.
        scope = replace(scope, fuse=False) if call.options.get("task_id") else scope
        calls = task is not None and self.origin.is_sent and overrides.is_called(task, plan.kind)
        undo = self._undo(task, call.options.get("ckpt_undo"))
        scope = scope if undo is None else replace(scope, undo=undo or None, needs_no_undo=not undo)
        if getattr(task, "ckpt_limits", None):
            _ = self._limits  # which refuses two numbers for one key
        return self._add(
            link, replace(scope, given=given, defaults=defaults, allow_plain=self.allow_plain, calls_apply_async=calls)
        )

    def _undo(self, task: Task | None, given: object) -> Any:
        """Return a link's `ckpt_undo`, or else its task's. Refuse one that could not be called."""
        undo: Any = getattr(task, "ckpt_undo", None) if given is None else given
        if undo is None or undo is False:
            return undo
        try:
            check_undo(undo)
            options, reverser = undo.get("options") or {}, self.app.tasks.get(undo["task"])
            storable_options(self.app, options)
            self._kind(undo["task"], reverser)
            if options.get("ckpt_tolerate") or options.get("task_id"):
                raise ValueError("an undo takes neither ckpt_tolerate nor a task_id")
            if reverser:
                arguments = (tuple(undo.get("args") or ()), dict(undo.get("kwargs") or {}))
                compat.checked_arguments(reverser, *arguments, not undo.get("immutable"), reverser.serializer)
        except (ValueError, TypeError) as error:
            hint = " It receives the link's result first; use .si() if it should not." * isinstance(error, TypeError)
            raise InvalidChain(f"Bad ckpt_undo: {str(error).rstrip('.')}.{hint}") from None
        return dict(undo)

    @cached_property
    def _limits(self) -> object:
        return limits_of(self.app)

    def _kind(self, task_name: str, task: Task | None) -> LinkKind:
        if compat.takes_over_execution(task):
            raise NotSupported(
                f"{task_name} has a Strategy of its own, so a worker would never report how it ended. "
                "Send it from the body of a link instead."
            )
        if is_checkpointed(task):
            return "checkpointed"
        if task is None and not is_name(task_name):
            raise InvalidChain(f"A task's name is text of at most {MAX_NAME} characters.")
        if not self.allow_plain and (task is not None or self._on_workers.get(task_name) is False):
            raise InvalidChain(
                f"{task_name} is not checkpointed, so a crash would lose it. "
                "Give it base=CheckpointTask, or pass allow_plain=True to the chain."
            )
        return "by name" if task is None else "plain"

    @cached_property
    def _on_workers(self) -> Mapping[str, bool]:
        return self.engine.store.tasks()

    def _name(self, task_name: str, given: str | None) -> str:
        name = given
        if name is None:
            name = stem = str(task_name).rpartition(".")[2]
            while self._prefix + name in self._links:
                self._repeats[stem] += 1
                name = f"{stem}#{self._repeats[stem] + 1}"
        is_reserved = name.startswith((JOIN_PREFIX, "/undo")) if is_name(name, MAX_NAME - len(self._prefix)) else True
        if is_reserved or "/" in (given or ""):
            raise InvalidChain(
                f"A link's name has 1 to {MAX_NAME - len(self._prefix)} characters, no / and no leading #. "
                f"Set ckpt_name on {task_name}."
            )
        if self._prefix + name in self._links:
            raise InvalidChain("Two links have this name. Give one another ckpt_name.", link=name)
        if given is not None:
            self._named.add(self._prefix + name)
        return str(self._prefix + name)

    def _add(self, link: Link, options: LinkOptions) -> str:
        origin, before = self.origin, self._links.get(link.plan.after[-1]) if link.plan.after else None
        # The first link's id is the run's root.
        own_root = None if origin.has_root or not self._links else link.task_id
        root_id = before[1].root_id if before else origin.root_id or own_root
        parent_id = None if link.plan.after else origin.parent_id
        if root_id or parent_id or origin.nesting:
            options = replace(options, root_id=root_id, parent_id=parent_id, nesting=origin.nesting)
        self._links[link.name] = (link, options)
        self._order.append(link.name)
        return link.name

    def _counted(self, encode: Callable[[], bytes]) -> bytes:
        data = encode()
        self._bytes += len(data)
        if self._bytes > MAX_BYTES:
            raise InvalidChain(
                f"A plan's arguments and options may take {MAX_BYTES >> 20} MiB. Pass references instead."
            )
        return data

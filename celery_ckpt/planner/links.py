"""Collects a plan's links, and names them."""

import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from celery_ckpt.adapter import compat, overrides
from celery_ckpt.adapter.options import LinkOptions, start_time, storable_options
from celery_ckpt.adapter.protocols import App, Canvas, Headers, Kwargs, Options, Task
from celery_ckpt.engine.core import Engine, encode_call
from celery_ckpt.errors import InvalidChain, NotSupported, UnstorableValue
from celery_ckpt.model.commands import Plan
from celery_ckpt.model.graph import JOIN_PREFIX, connect_links
from celery_ckpt.model.names import MAX_NAME, is_name, member_prefix
from celery_ckpt.model.records import Link, LinkKind, LinkPlan
from celery_ckpt.planner.shapes import task_names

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
        parent: str | None = None,
        headers: Headers | None = None,
    ) -> None:
        """Start a plan. A replacement's links have a `parent`, and get its `headers` under their own."""
        self.app = app
        self._headers = dict(headers or {})
        self._engine = engine
        self._origin = origin
        self._allow_plain = allow_plain
        self._parent = parent
        self._links: dict[str, tuple[Link, LinkOptions]] = {}
        self._calls: dict[str, bytes] = {}
        self._repeats: Counter[str] = Counter()
        self._bytes = 0
        self._named: set[str] = set()
        self._prefix = "" if parent is None else member_prefix(parent)

    def add_task(
        self, task_name: str, call: Call, after: str | None, scope: LinkOptions, *, parks: bool = False
    ) -> str:
        """Add a link that runs a task after the link `after`, and return its name."""
        name = self._name(task_name, call.options.get("ckpt_name"))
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
                previous = (text, self._counted(partial(options.encode, self._engine.codec)))
            plan = replace(
                link.plan,
                parent=self._parent,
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
        self._calls[name] = self._counted(lambda: encode_call(self._engine.codec, args, kwargs, serializer))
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
        calls = task is not None and self._origin.is_sent and overrides.is_called(task, plan.kind)
        return self._add(
            link, replace(scope, given=given, defaults=defaults, allow_plain=self._allow_plain, calls_apply_async=calls)
        )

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
        if not self._allow_plain and (task is not None or self._on_workers.get(task_name) is False):
            raise InvalidChain(
                f"{task_name} is not checkpointed, so a crash would lose it. "
                "Give it base=CheckpointTask, or pass allow_plain=True to the chain."
            )
        return "by name" if task is None else "plain"

    @cached_property
    def _on_workers(self) -> Mapping[str, bool]:
        return self._engine.store.tasks()

    def _name(self, task_name: str, given: str | None) -> str:
        name = given
        if name is None:
            name = stem = str(task_name).rpartition(".")[2]
            while self._prefix + name in self._links:
                self._repeats[stem] += 1
                name = f"{stem}#{self._repeats[stem] + 1}"
        if not is_name(name, MAX_NAME - len(self._prefix)) or name.startswith(JOIN_PREFIX) or "/" in (given or ""):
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
        origin, before = self._origin, self._links.get(link.plan.after[-1]) if link.plan.after else None
        # The first link's id is the run's root.
        own_root = None if origin.has_root or not self._links else link.task_id
        root_id = before[1].root_id if before else origin.root_id or own_root
        parent_id = None if link.plan.after else origin.parent_id
        if root_id or parent_id or origin.nesting:
            options = replace(options, root_id=root_id, parent_id=parent_id, nesting=origin.nesting)
        self._links[link.name] = (link, options)
        return link.name

    def _counted(self, encode: Callable[[], bytes]) -> bytes:
        data = encode()
        self._bytes += len(data)
        if self._bytes > MAX_BYTES:
            raise InvalidChain(
                f"A plan's arguments and options may take {MAX_BYTES >> 20} MiB. Pass references instead."
            )
        return data

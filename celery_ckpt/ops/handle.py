"""Implements the reading half of `Run`, which is an `AsyncResult` that reads the store."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar, TypeVar, cast, overload

from celery import Celery, current_app
from celery.exceptions import TimeoutError as CeleryTimeoutError
from celery.result import AsyncResult, GroupResult

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.result import RunResult, read_run_result
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import UnknownRun
from celery_ckpt.model.graph import members_of
from celery_ckpt.model.names import validate_run_id
from celery_ckpt.model.records import Link, RunRecord
from celery_ckpt.model.states import RUN_STATES, RunState
from celery_ckpt.ops import poller
from celery_ckpt.ops.pending import once_stored
from celery_ckpt.ops.results import Links, PollingResult, count_committed, facts_of, parent_of, result_of
from celery_ckpt.ops.status import entry_of, run_progress, status_of, time_of
from celery_ckpt.ops.values import link_effects, link_result
from celery_ckpt.ops.views import HistoryEntry, RunProgress, RunStatus
from celery_ckpt.ops.waiter import wait_for_end

T = TypeVar("T")

# The seconds that `aget` gives its first read, however short its timeout is.
_FIRST_READ = 2.0


class Status(str):
    """A run's state as text, as on an `AsyncResult`. Calling it returns the run and all its links."""

    _run: "RunHandle"

    def __call__(self) -> RunStatus:
        """Return the run and all its links as they are at one moment, with the reason for its state."""
        return _read_status(self._run)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def _read_status(run: "RunHandle") -> RunStatus:
    return run._reading(lambda engine: status_of(engine, engine.store.read(run.id)))


class _StatusAttribute:
    """Makes `status`. Like a method and unlike a property, it can be patched on one run, and called on the class."""

    @overload
    def __get__(self, run: None, owner: type) -> Callable[["RunHandle"], RunStatus]: ...

    @overload
    def __get__(self, run: "RunHandle", owner: type) -> Status: ...

    def __get__(self, run: "RunHandle | None", owner: type) -> Callable[..., RunStatus]:
        if run is None:
            return _read_status
        status = Status("PENDING")  # as Celery calls an id that it does not know
        with suppress(UnknownRun):
            status = Status(run.state)
        status._run = run
        return status


class RunHandle(PollingResult):
    """A run's id, and the methods that read the run from the store."""

    _applied = False  # made by `apply()`, and kept in memory
    status: ClassVar[_StatusAttribute] = _StatusAttribute()

    def __init__(self, id: str, app: Celery | None = None) -> None:
        super().__init__(validate_run_id(id), app or current_app)

    @property
    def state(self) -> RunState:
        """The run's state: STARTED, WAITING, PARKED, FAILURE, REVOKED, IGNORED, SUCCESS or UNDONE."""
        return self._record().state

    @property
    def result(self) -> Any:
        """The last link's result, or the exception that `get()` would raise. None while the run is going."""
        return self._run_result().value_or_error

    @property
    def traceback(self) -> str | None:
        """The traceback of the error that stopped the run, as text, or None."""
        return self._run_result().traceback

    @property
    def parent(self) -> Any:
        """The result of the link or the group before the last one, or None."""
        if "parent" in vars(self):
            return vars(self)["parent"]
        with suppress(UnknownRun):
            links, last = self._plan()
            return parent_of(self.app, self._engine, self.id, links, last.name)
        return None

    @parent.setter
    def parent(self, parent: AsyncResult | None) -> None:  # a stock chain sets it in eager mode
        self.__dict__["parent"] = parent

    @property
    def children(self) -> list[Any]:
        """What the last link has sent, or a group's `results`."""
        engine, (_, last) = self._engine, self._plan()
        if last.plan.kind == "join":
            return self.results
        sent = sorted(engine.store.list_boundaries(self.id, [last.name], ["send"]), key=lambda one: one.at)
        runs = {}
        for one in sent:
            run = type(self)(one.digest, self.app)
            if one.state == "done" or run.status != "PENDING":
                runs[run.id] = run
        known = self.app.AsyncResult(last.task_id).children if compat.reply_address(self.app) else None
        return [*runs.values(), *(child for child in known or () if child.id not in runs)]

    @property
    def results(self) -> list[AsyncResult | GroupResult]:
        """The result of each member, in a run that ends in a group. Other runs have no such attribute."""
        links, last = self._group()
        return [result_of(self.app, self._engine, self.id, links, name) for name in members_of(last)]

    def completed_count(self) -> int:
        """Return how many members have their result, in a run that ends in a group."""
        links, last = self._group()
        return count_committed(links, last.name)

    def join(
        self,
        timeout: float | None = None,
        propagate: bool = True,
        interval: float = 0.25,
        callback: Callable[[str, Any], object] | None = None,
        **options: Any,
    ) -> list[Any]:
        """Wait for a group, and return its members' results. With `propagate=False`, errors stand in their place."""
        members = self.results
        values = self.get(timeout, propagate, interval, **options)
        if callback is None and not isinstance(values, Exception):
            return list(values)
        values = [member.get(timeout, propagate=False, **options) for member in members]
        if callback is None:
            return list(values)
        for member, value in zip(members, values, strict=True):
            callback(member.id, value)
        return []

    def ready(self) -> bool:
        """Return whether the run has ended or stopped, so that `get()` would not wait."""
        return not self._record().is_live

    def successful(self) -> bool:
        """Return whether the run has ended in success."""
        return self.state == "SUCCESS"

    def failed(self) -> bool:
        """Return whether the run has stopped because a link failed."""
        return self.state == "FAILURE"

    def get(
        self,
        timeout: float | None = None,
        propagate: bool = True,
        interval: float = 0.25,
        *,
        disable_sync_subtasks: bool = True,
        callback: Callable[[str, Any], object] | None = None,
        on_interval: Callable[[], object] | None = None,
        on_message: Callable[[dict[str, Any]], object] | None = None,
        no_ack: bool = True,
        follow_parents: bool = True,
    ) -> Any:
        """Wait for the run to end or stop, and return its last link's result.

        A failed run raises its link's exception, a parked one `RunParked`, one whose link raised `Ignore` `RunStopped`,
        an undone one `RunUndone`, and a cancelled one Celery's `TaskRevokedError`. With `propagate=False` the exception
        is returned. After `timeout` seconds this raises Celery's `TimeoutError`, and the run goes on. A read of the
        store is not cut short for that. `interval` is the longest pause between polls. The other arguments are
        `AsyncResult`'s.
        """
        began, found, told = time.monotonic(), self._run_result(), None

        def before_pause() -> None:
            nonlocal told
            if disable_sync_subtasks:
                compat.assert_may_block()
            if on_interval:
                on_interval()
            if on_message and told != (news := self._news()):
                on_message(told := news)

        if found.run.is_live:
            deadline = math.inf if timeout is None else began + timeout
            found = wait_for_end(self._engine, found.run, deadline, interval, before_pause, listens=not on_message)
        if found.run.is_live:
            raise self._timed_out(timeout)
        value = found.value_or_error
        if on_message:
            on_message({"task_id": self.id, "status": found.run.state, "result": value})
        if propagate and found.error is not None:
            raise found.error
        if callback:
            callback(self.id, value)
        return value

    async def aget(self, timeout: float | None = None, propagate: bool = True) -> Any:
        """Do as `get` does, without blocking the event loop. All of a loop's waiters share one thread's polls."""
        began = time.monotonic()
        try:
            found = await asyncio.wait_for(self._look(), None if timeout is None else max(timeout, _FIRST_READ))
            if found.run.is_live:
                compat.assert_may_block()
                left = None if timeout is None else began + timeout - time.monotonic()
                found = await asyncio.wait_for(poller.outcome_of(self._engine, self.id), left)
        except asyncio.TimeoutError:
            raise self._timed_out(timeout) from None
        if propagate and found.error is not None:
            raise found.error
        return found.value_or_error

    def progress(self) -> RunProgress:
        """Return how many links are done, and how far the running ones are. It is one read, whatever the run's size."""
        return self._reading(lambda engine: run_progress(*engine.store.progress(self.id)))

    def result_of(self, link: str) -> Any:
        """Return what a link returned, by its name. Raise `InvalidAction` if it has no result."""
        return self._reading(lambda engine: link_result(engine, self.id, link))

    def effects_of(self, link: str) -> dict[str, Any]:
        """Return what a link's effects and atomic blocks gave, by their names. Only those that happened are there."""
        return self._reading(lambda engine: link_effects(engine, self.id, link))

    def history(self) -> list[HistoryEntry]:
        """Return every attempt's start and end and every operator action, oldest first."""
        return self._reading(lambda engine: [entry_of(engine, event) for event in engine.store.history(self.id)])

    @property
    def _engine(self) -> Engine:
        return engine_of(self.app, eager=self._applied)

    def _reading(self, read: Callable[[Engine], T]) -> T:
        """Return what `read` gives. A run that a transaction has left in the app's database is stored first."""
        engine = self._engine
        return once_stored(engine, self.id, lambda: read(engine))

    def _record(self) -> RunRecord:
        return self._reading(lambda engine: engine.store.read(self.id, ()).run)

    def _run_result(self) -> RunResult:
        return self._reading(lambda engine: read_run_result(engine.store, engine.codec, self.id))

    async def _look(self) -> RunResult:
        try:
            return await poller.look_at(self._engine, self.id)
        except UnknownRun:
            if not self._engine.settings.databases:
                raise
        # Apart from the poller, so that a slow database holds up no other waiter.
        return await asyncio.to_thread(self._run_result)

    def _timed_out(self, timeout: float | None) -> Exception:
        return cast(Exception, CeleryTimeoutError(f"run {self.id!r} has not ended after {timeout} s. It goes on."))

    def _plan(self) -> tuple[Links, Link]:
        """Return the links as they were planned, and the one whose result is the run's."""
        links = {link.name: link for link in self._reading(lambda engine: engine.store.planned_links(self.id))}
        return links, next(link for link in links.values() if not (link.plan.successors or link.plan.parent))

    def _group(self) -> tuple[Links, Link]:
        links, last = self._plan()
        if last.plan.kind != "join":
            raise AttributeError(f"Run {self.id!r} does not end in a group, so it has no members' results.")
        return links, last

    def _news(self) -> dict[str, Any]:
        meta = self.backend.get_task_meta(self.id) if compat.reply_address(self.app) else {}
        is_own = meta.get("status") not in (None, "PENDING", *RUN_STATES)
        return {"task_id": self.id, "status": meta["status"] if is_own else "STARTED", "result": meta.get("result")}

    def _meta(self) -> dict[str, object]:
        found = self._run_result()
        value = found.value_or_error
        [last] = self._engine.store.read(self.id, [found.run.last_link]).links
        done = None if found.run.is_live else time_of(found.run.updated_at)
        return facts_of(last) | {"status": found.run.state, "result": value, "date_done": done}

    def __copy__(self) -> "RunHandle":
        made = type(self)(self.id, self.app)
        made.__dict__.update(vars(self))
        return made

    def __reduce__(self) -> tuple[type["RunHandle"], tuple[str]]:
        return type(self), (self.id,)

    def __repr__(self) -> str:
        return f"<Run: {self.id!r}>"

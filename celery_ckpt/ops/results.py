"""Presents a run's links as Celery's results, for `Run.parent` and a group's `Run.results`."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from celery import Celery
from celery.exceptions import TaskRevokedError
from celery.exceptions import TimeoutError as CeleryTimeoutError
from celery.result import AsyncResult, GroupResult

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.result import error_of_link
from celery_ckpt.engine.core import Engine, decode_result
from celery_ckpt.model.graph import group_id, last_of, members_of
from celery_ckpt.model.records import Link, Snapshot
from celery_ckpt.model.states import LinkState
from celery_ckpt.ops.status import time_of

Links = Mapping[str, Link]
# Celery reads a tuple's parents by recursion.
MAX_PARENTS = 100
_STOPPED: tuple[LinkState, ...] = ("FAILURE", "PARKED", "IGNORED")


class PollingResult(compat.StoredResult):
    """What a run and a link share of `AsyncResult`'s methods."""

    supports_native_join = False

    @property
    def backend(self) -> Any:
        """The app's result backend."""
        return self.app.backend

    @property
    def info(self) -> Any:
        """The result or the error. Until there is one, the `meta` of the last `update_state`, or None."""
        if self.ready():
            return self.result
        return self.backend.get_task_meta(self.id).get("result") if compat.reply_address(self.app) else None

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        """Call `get`."""
        return self.get(*args, **kwargs)

    def maybe_throw(self, propagate: bool = True, callback: Callable[[str, Any], object] | None = None) -> Any:
        """Do what `get` does if there is an outcome, and otherwise return None."""
        return self.get(propagate=propagate, callback=callback) if self.ready() else None

    maybe_reraise = maybe_throw

    def then(self, callback: Callable[..., object], on_error: Any = None, weak: bool = False) -> Any:
        """Call back when the result backend has the outcome, as an `AsyncResult` of the same id does."""
        return self.__dict__.setdefault("_subscribed", self.app.AsyncResult(self.id)).then(callback, on_error, weak)

    def forget(self) -> None:
        """Remove the result backend's copy. The store keeps the run until it is pruned."""
        if compat.reply_address(self.app):
            self.backend.forget(self.id)

    def as_tuple(self) -> tuple[Any, None]:
        """Return this id and those of the nearest parents, which `result_from_tuple` looks up in the result backend."""
        parents: list[AsyncResult] = []
        node = self.parent
        while node is not None and len(parents) < MAX_PARENTS:
            parents.append(node)
            node = node.parent
        above: object = None
        for parent in reversed(parents):
            members = [((one.id, None), None) for one in parent.results] if isinstance(parent, GroupResult) else None
            above = ((parent.id, above), members)
        return (self.id, above), None


class LinkResult(PollingResult):
    """One link of a run, read from the store. Its `id` is the link's task id."""

    def __init__(self, app: Celery, engine: Engine, run_id: str, links: Links, name: str) -> None:
        super().__init__(links[name].task_id, app)
        self._engine, self._run_id, self._links, self._name = engine, run_id, links, name

    @property
    def parent(self) -> AsyncResult | GroupResult | None:
        """The result of what comes before the link."""
        return parent_of(self.app, self._engine, self._run_id, self._links, self._name)

    def ready(self) -> bool:
        """Return whether the link has committed, or cannot without a person."""
        return self.state in ("SUCCESS", "REVOKED", *_STOPPED)

    def get(
        self,
        timeout: float | None = None,
        propagate: bool = True,
        interval: float = 0.25,
        *,
        callback: Callable[[str, Any], object] | None = None,
        disable_sync_subtasks: bool = True,
        **_celerys: object,
    ) -> Any:
        """Wait for the link and return its result, or raise its error or that of a link before it."""
        began = time.monotonic()
        while not self.ready():
            if disable_sync_subtasks:
                compat.assert_may_block()
            waited = time.monotonic() - began
            if waited >= (math.inf if timeout is None else timeout):
                raise CeleryTimeoutError(f"link {self._name!r} of run {self._run_id!r} has not ended. It goes on.")
            time.sleep(min(max(0.002, waited / 8), interval))
        meta = self._meta()
        if propagate and meta["status"] != "SUCCESS" and isinstance(meta["result"], Exception):
            raise meta["result"]
        if callback:
            callback(self.id, meta["result"])
        return meta["result"]

    def revoke(self, *args: Any, **kwargs: Any) -> None:
        """Revoke the link's task, which cancels its run."""
        self.app.AsyncResult(self.id).revoke(*args, **kwargs)

    @property
    def state(self) -> str:
        """The link's state. Until it starts that is PENDING, or the state of a link that holds it up."""
        return self._state()[0]

    status = state

    def __reduce__(self) -> tuple[type[AsyncResult], tuple[str]]:
        return AsyncResult, (self.id,)

    def __copy__(self) -> "LinkResult":
        return self

    def _state(self) -> tuple[str, Link]:
        """Return the state, and the link that explains it."""
        store = self._engine.store
        snapshot = store.read(self._run_id, [self._name])
        run, [link] = snapshot.run, snapshot.links or [self._links[self._name]]
        while link.replaced_by and (ends := store.read(self._run_id, [link.replaced_by]).links):
            [link] = ends
        if link.committed or link.is_tolerated or link.is_bypassed:  # the last two give a `Failed`
            return "SUCCESS", link
        if run.undo is not None and link.state == "PENDING":
            return "REVOKED", link
        if link.state == "PENDING" and any(run.tally[state] for state in _STOPPED):
            link = _held_up_by(store.read(self._run_id), link.name) or link
        if link.state in _STOPPED or link.state == "STARTED":
            return link.state, link
        return "REVOKED" if run.halted else "WAITING" if link.state == "WAITING" else "PENDING", link

    def _meta(self) -> dict[str, object]:
        engine, (state, link) = self._engine, self._state()
        value, traceback = None, None
        if state == "SUCCESS":
            value = decode_result(engine.codec, engine.store.result(self._run_id, self._name))
        elif state == "REVOKED":
            value = TaskRevokedError(f"run {self._run_id!r} was cancelled, or has ended without this link.")
        elif state in _STOPPED:
            value, traceback = error_of_link(engine.codec, self._run_id, link)
        return {"status": state, "result": value, "traceback": traceback, **facts_of(link)}


def facts_of(link: Link) -> dict[str, object]:
    """Return what a result backend knows of a task besides its outcome."""
    done = link.finished_at and time_of(link.finished_at)
    return {"name": link.plan.task or None, "worker": link.worker, "retries": link.retries, "date_done": done}


def result_of(app: Celery, engine: Engine, run_id: str, links: Links, name: str) -> AsyncResult | GroupResult:
    """Return a link's result, or the `GroupResult` of a join. `links` are the run's, as they were planned."""
    if links[name].plan.kind != "join":
        return LinkResult(app, engine, run_id, links, name)
    members = [result_of(app, engine, run_id, links, member) for member in members_of(links[name])]
    made = compat.group_result(app, group_id(run_id, name), members)
    made.parent = parent_of(app, engine, run_id, links, name)
    return made


def parent_of(app: Celery, engine: Engine, run_id: str, links: Links, name: str) -> AsyncResult | GroupResult | None:
    """Return the result of what comes before a link, or before all the members of a join."""
    before = links[name].plan.after[:1]
    if members := members_of(links[name]):
        shared = set(_ancestors(links, members[-1]))
        before = tuple(one for one in _ancestors(links, members[0]) if one in shared)[:1]
    return result_of(app, engine, run_id, links, before[0]) if before else None


def count_committed(links: Links, join: str) -> int:
    """Return how many members of a group have their result."""
    return sum(last_of(links, member).committed for member in members_of(links[join]))


def _ancestors(links: Links, name: str) -> list[str]:
    found = []
    while after := links[name].plan.after:
        found.append(name := after[0])
    return found


def _held_up_by(snapshot: Snapshot, name: str) -> Link | None:
    """Return a stopped link that the named one comes after."""
    needed = {name}
    for link in reversed(snapshot.links):
        if link.name in needed:
            if link.state in _STOPPED and not link.is_tolerated:
                return link
            needed.update(link.plan.after)
    return None

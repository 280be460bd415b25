"""Polls the store for all of an event loop's `aget()` calls together, so that they share one thread and connection."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field

from celery_ckpt.adapter.result import RunResult, read_run_result
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import StoreUnavailable

_SHORTEST, _LONGEST = 0.005, 0.25


@dataclass(eq=False)
class _Waiter:
    run_id: str
    is_first_look: bool
    answer: "asyncio.Future[RunResult]"
    began: float = field(default_factory=time.monotonic)
    due_at: float = 0.0


async def look_at(engine: Engine, run_id: str) -> RunResult:
    """Return a run's result as it is now."""
    return await _poller(engine).wait(run_id, is_first_look=True)


async def outcome_of(engine: Engine, run_id: str) -> RunResult:
    """Return a run's result once it has ended or stopped. An outage of the store is waited out."""
    return await _poller(engine).wait(run_id, is_first_look=False)


class _Poller:
    """The waiters of one loop on one store. It lasts while there are any."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self._waiters: dict[_Waiter, None] = {}
        self._news = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "celery_ckpt-aget")  # the loop's own may all be busy
        # It outlives its first caller, and must not run in that one's context.
        self._task = Context().run(self._loop.create_task, self._poll())
        self._task.add_done_callback(self._close)

    @property
    def is_polling(self) -> bool:
        return not self._task.done()

    async def wait(self, run_id: str, *, is_first_look: bool) -> RunResult:
        waiter = _Waiter(run_id, is_first_look, self._loop.create_future())
        self._waiters[waiter] = None
        self._news.set()
        try:
            return await waiter.answer
        finally:
            del self._waiters[waiter]
            self._news.set()

    async def _poll(self) -> None:
        while self._waiters:
            began = time.monotonic()
            due = defaultdict(list)
            for waiter in self._waiters:
                if waiter.due_at <= began + _SHORTEST:
                    due[waiter.run_id].append(waiter)
            new = {waiter.run_id for waiter in self._waiters if waiter.is_first_look}
            found = await self._loop.run_in_executor(self._thread, _read, self._engine, list(due), new) if due else {}
            for run_id, waiters in due.items():
                for waiter in waiters:
                    _tell(waiter, found.get(run_id))
            # However many wait, polling takes at most half of the time.
            await asyncio.sleep(min(max(time.monotonic() - began, _SHORTEST), _LONGEST))
            await self._until_one_is_due()

    async def _until_one_is_due(self) -> None:
        self._news.clear()
        if (pause := min((waiter.due_at for waiter in self._waiters), default=0.0) - time.monotonic()) > 0:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._news.wait(), pause)

    def _close(self, _task: object) -> None:
        self._thread.shutdown(wait=False)
        if _pollers.get(key := (self._loop, id(self._engine))) is self:
            del _pollers[key]
        for waiter in self._waiters if self._task.cancelled() or self._task.exception() else ():
            waiter.answer.cancel()


_pollers: dict[tuple[asyncio.AbstractEventLoop, int], _Poller] = {}


def _poller(engine: Engine) -> _Poller:
    key = (asyncio.get_running_loop(), id(engine))
    if key not in _pollers or not _pollers[key].is_polling:
        _pollers[key] = _Poller(engine)
    return _pollers[key]


def _tell(waiter: _Waiter, found: RunResult | Exception | None) -> None:
    """Answer a waiter, or set when its run is next read."""
    now = time.monotonic()
    waiter.due_at = now + min((now - waiter.began) / 8, _LONGEST)
    must_wait = isinstance(found, StoreUnavailable) or (isinstance(found, RunResult) and found.run.is_live)
    if found is None or waiter.answer.done() or (must_wait and not waiter.is_first_look):
        return
    if isinstance(found, Exception):
        waiter.answer.set_exception(found)
    else:
        waiter.answer.set_result(found)


def _read(engine: Engine, ids: Collection[str], new: Collection[str]) -> dict[str, RunResult | Exception]:
    """Return the result of each run that is `new` to the poller, or may have stopped. One read rules out the others."""
    try:
        going = engine.store.backend.going(ids).difference(new)
    except Exception as error:
        return dict.fromkeys(ids, error)
    found: dict[str, RunResult | Exception] = {}
    for run_id in ids:
        try:
            if run_id in going:
                engine.publisher.run_eagerly(run_id)
            else:
                found[run_id] = read_run_result(engine.store, engine.codec, run_id)
        except Exception as error:
            found[run_id] = error
    return found

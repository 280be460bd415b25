"""Opens an fsspec file system so that it works in every pool: after a fork, and under gevent."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from typing_extensions import override

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

P = ParamSpec("P")
T = TypeVar("T")

# fsspec drops these in a child, where their finalizers would take the parent's sockets out of their shared epoll.
_opened: dict[int, "AbstractFileSystem"] = {}


def open_filesystem(url: str) -> tuple["AbstractFileSystem", str]:
    """Return this process's file system for a URL, and the URL's path in it."""
    import fsspec

    _keep_loop_out_of_gevent()
    system, path = fsspec.core.url_to_fs(url)
    if system.async_impl:
        _opened[id(system)] = system
    return system, path


def survives_a_fork() -> bool:
    """Return whether this version of fsspec gives a forked child an event loop of its own."""
    from fsspec import asyn

    return hasattr(asyn, "reset_after_fork")


class _GreenletExecutor(ThreadPoolExecutor):
    """Runs each job in a greenlet of the loop's thread. The usual workers would hang the exit, which joins them."""

    @override
    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> "Future[T]":
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work(*args, **kwargs))
                except Exception as error:
                    future.set_exception(error)

        sys.modules["gevent"].spawn(run)
        return future


def _keep_loop_out_of_gevent() -> None:
    """Run fsspec's event loop on a real thread.

    Under gevent its own thread is a greenlet. Every other greenlet would then seem to be inside a running loop, where
    fsspec refuses to wait and Django to query.
    """
    from fsspec import asyn

    monkey = sys.modules.get("gevent.monkey")
    if not (monkey and monkey.is_module_patched("threading")) or asyn.loop[0] is not None:
        return
    start_thread, new_lock = monkey.get_original("_thread", ["start_new_thread", "allocate_lock"])
    ready = new_lock()
    ready.acquire()

    def run() -> None:
        try:
            loop = asyn.loop[0] = asyncio.new_event_loop()  # here, since gevent ties a selector to its thread
            loop.set_default_executor(_GreenletExecutor())
        finally:
            ready.release()
        loop.run_forever()

    start_thread(run, ())
    ready.acquire()  # holds up every greenlet, so that no other starts a loop

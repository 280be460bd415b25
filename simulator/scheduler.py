"""Runs simulated processes and threads one at a time, on a virtual clock.

A thread is a greenlet. It runs until it sleeps or waits, and the clock then jumps to whatever is due next.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from celery import Celery
from greenlet import getcurrent, greenlet


class Killed(BaseException):
    """Unwinds a thread that has been killed. It can make no call on the way."""


@dataclass(eq=False)
class Process:
    """Threads that are killed and frozen together. `on_death` is given the seconds until it starts again."""

    name: str
    app: Celery
    on_death: Callable[[float], None] = lambda _: None
    threads: list[Thread] = field(default_factory=list)
    frozen_until: float = 0.0
    on_thaw: list[Callable[[], None]] = field(default_factory=list)
    is_stopping: bool = False


class Thread(greenlet):
    def __init__(self, run: Callable[[], None], process: Process, name: str) -> None:
        super().__init__(run)
        self.process = process
        self.name = name
        self.link: str | None = None  # the link that it works on, if it stands for a pool's child
        self.on_death: Callable[[], None] = lambda: None
        self.helpers: list[Thread] = []  # threads that die with it
        self.is_killed = False
        self.naps = 0  # a wake-up that was meant for an earlier one is ignored


class Scheduler:
    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self.now = 0.0
        self._on_error = on_error
        self._hub = getcurrent()
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()
        self._threads: dict[Thread, None] = {}

    @property
    def current(self) -> Thread | None:
        """The running thread, or None in a function given to `call_later`."""
        thread = getcurrent()
        return thread if isinstance(thread, Thread) else None

    def call_later(self, seconds: float, function: Callable[[], object]) -> None:
        """Call a function outside every thread, where it takes no time and meets no fault."""
        heapq.heappush(self._due, (self.now + seconds, next(self._order), function))

    def run(self, is_over: Callable[[], bool]) -> None:
        """Run until `is_over()`, then kill every thread."""
        try:
            while not is_over():
                self.now, _, function = heapq.heappop(self._due)
                function()
        finally:
            for thread in list(self._threads):
                thread.is_killed = True
                self._unwind(thread)

    def spawn(self, process: Process, name: str, work: Callable[[], object], after: float = 0.0) -> Thread:
        def run() -> None:
            try:
                work()
            except Killed:
                pass
            except Exception as error:
                if not thread.is_killed:
                    self._on_error(error)

        thread = Thread(run, process, name)
        thread.parent = self._hub
        process.threads.append(thread)
        self._threads[thread] = None
        self.call_later(after, partial(self._wake, thread, 0))
        return thread

    def sleep(self, seconds: float | None, wakers: list[Callable[[], None]] | None = None) -> None:
        """Suspend the running thread for so long, or until someone calls what this adds to `wakers`."""
        thread = self.current
        if thread.is_killed:
            raise Killed
        thread.naps += 1
        wake = partial(self._wake, thread, thread.naps)
        if seconds is not None:
            self.call_later(seconds, wake)
        if wakers is not None:
            wakers.append(partial(self.call_later, 0.0, wake))
        self._hub.switch()

    def kill(self, *threads: Thread) -> None:
        """End threads as SIGKILL would. This does not return to one of them."""
        for thread in threads:
            thread.is_killed = True
            self.call_later(0.0, partial(self._unwind, thread))
        if self.current in threads:
            raise Killed

    def freeze(self, seconds: float) -> None:
        """Stop the running thread's process, as SIGSTOP would, and return when it has thawed."""
        process = self.current.process
        process.frozen_until = until = self.now + seconds
        self.call_later(seconds, lambda: process.frozen_until == until and self.thaw(process))
        self.sleep(0.0)

    def thaw(self, process: Process) -> None:
        process.frozen_until = 0.0
        while process.on_thaw:
            self.call_later(0.0, process.on_thaw.pop(0))

    def _wake(self, thread: Thread, nap: int) -> None:
        if thread.is_killed or thread.dead or thread.naps != nap:
            return
        if thread.process.frozen_until:
            thread.process.on_thaw.append(partial(self._wake, thread, nap))
            return
        thread.process.app.set_current()
        thread.switch()
        if thread.dead:
            self._forget(thread)

    def _unwind(self, thread: Thread) -> None:
        if thread:  # it has started, and not ended
            thread.throw(Killed)
        self._forget(thread)

    def _forget(self, thread: Thread) -> None:
        if thread in self._threads:
            del self._threads[thread]
            thread.process.threads.remove(thread)


class Flag:
    """A `threading.Event` for simulated threads."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._is_set = False
        self._wakers: list[Callable[[], None]] = []

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        while self._wakers:
            self._wakers.pop(0)()

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        if not self._is_set:
            self._scheduler.sleep(timeout, self._wakers)
        return self._is_set

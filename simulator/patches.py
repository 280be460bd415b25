"""Connects the product to a simulation: its clock, its random ids, its threads, its store and the app's database.

The product has no code for this. It reads the time through `time`, which each of its modules is given anew here.
"""

import logging
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from kombu.common import get_node_id

from celery_ckpt.adapter import apps, shutdown
from celery_ckpt.boundaries import progress
from celery_ckpt.engine import faults
from celery_ckpt.maintenance import waker
from celery_ckpt.maintenance.periodic import PeriodicThread
from celery_ckpt.store.store import Store
from celery_ckpt.worker import bootsteps
from simulator import tasks
from simulator.scheduler import Flag
from simulator.senders import Databases
from simulator.stores import EPOCH, SimulatedStore
from simulator.world import World


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make every uuid and random number follow from a seed."""
    get_node_id()  # kombu draws this once in a process's life, which would shift the ids of whichever seed came first
    source, state = random.Random(seed).randbytes, random.getstate()
    random.seed(seed)
    with patch.object(os, "urandom", source), patch.object(random, "_urandom", source):
        yield
    random.setstate(state)


@contextmanager
def connected(services: tasks.Services, store: SimulatedStore, databases: Databases) -> Iterator[None]:
    world, scheduler = services.world, services.world.scheduler
    clock = SimpleNamespace(monotonic=lambda: scheduler.now, time=lambda: EPOCH + scheduler.now, sleep=scheduler.sleep)

    def spawn(name: str, work: Callable[[], object]) -> None:
        process = scheduler.current.process
        scheduler.spawn(process, f"{process.name} {name.removeprefix('celery_ckpt-')}", work)

    def start_periodic(thread: PeriodicThread) -> None:
        thread._woken = Flag(scheduler)
        spawn(thread.name, thread.run)

    def pass_point(point: str, run: str, link: str, _boundary: str | None) -> None:
        if run.partition(".")[0] in world.scenario.jobs:
            scheduler.current.link = f"{run} {link}"  # a fused link has no message to say so
        world.faults.pass_point(point)

    with ExitStack() as stack:

        def replace(owner: object, name: str, value: object) -> None:
            stack.enter_context(patch.object(owner, name, value, create=True))

        stack.enter_context(seeded(world.scenario.seed))
        for name, module in list(sys.modules.items()):
            if name.startswith("celery_ckpt.") and vars(module).get("time") is time:
                replace(module, "time", clock)
        replace(PeriodicThread, "start", start_periodic)
        replace(progress, "threading", SimpleNamespace(Event=partial(Flag, scheduler), Thread=_threads(world)))
        replace(shutdown, "has_begun", lambda: scheduler.current.process.is_stopping)
        replace(faults, "hooks", [pass_point])
        for module in (apps, bootsteps):
            replace(module, "open_store", lambda _: Store(store.backend))
        replace(apps, "databases_of", lambda *_: databases)
        replace(waker, "_RATE_POLL", 2.0)  # or most of the time would go into finding nothing
        replace(tasks, "services", services)
        for signal, handler in tasks.HANDLERS.items():
            signal.connect(handler)
            stack.callback(signal.disconnect, handler)
        stack.enter_context(_logs_captured(world))
        yield


def _threads(world: World) -> Callable[..., SimpleNamespace]:
    """Return a stand-in for `threading.Thread` in a pool's child. Such a thread dies with the child."""

    def thread(target: Callable[[], object], name: str, daemon: bool) -> SimpleNamespace:
        child, scheduler = world.scheduler.current, world.scheduler

        def start() -> None:
            child.helpers.append(scheduler.spawn(child.process, f"{child.name} progress", target))

        return SimpleNamespace(start=start)

    return thread


class _Errors(logging.Handler):
    """Records each exception that a background thread has logged as unexpected."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            self._world.record_error(record.exc_info[1])


@contextmanager
def _logs_captured(world: World) -> Iterator[None]:
    ours, celerys = logging.getLogger("celery_ckpt"), logging.getLogger("celery")
    levels = ours.level, celerys.level
    ours.setLevel(logging.ERROR)
    celerys.setLevel(logging.CRITICAL + 1)
    with patch.multiple(ours, handlers=[_Errors(world)], propagate=False):
        yield
    ours.setLevel(levels[0])
    celerys.setLevel(levels[1])

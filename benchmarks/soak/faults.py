"""The workers, and what is done to them and their servers."""

import random
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.support.process import LocalProcess
from tests.support.servers.base import Server
from tests.support.servers.redis import Redis
from tests.support.site import ROOT
from tests.support.waiting import until

LEASE = 3  # the example's


class Faults:
    def __init__(self, stack: ExitStack, folder: Path, store: Server, broker: Redis, seed: int) -> None:
        self._store, self._broker, self._random = store, broker, random.Random(seed)
        self.done: Counter[str] = Counter()
        self.exits = 0
        # The veteran meets every fault but a kill, so that its memory can be watched.
        self._veteran, self._victim = (self._worker(stack, folder, name) for name in ("veteran", "victim"))

    def _worker(self, stack: ExitStack, folder: Path, name: str) -> LocalProcess:
        command = [sys.executable, "-m", "celery", "-A", "benchmarks.soak.worker_app", "worker", "-n", name, "-c", 2]
        command += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        worker = LocalProcess(name, command, folder / f"{name}.log", cwd=ROOT).start()
        stack.callback(worker.teardown)
        return worker

    def plan(self, count: int) -> list[str]:
        kinds = ["kill_worker", "kill_child", "freeze_worker", "wipe_broker", "restart_store"]
        return self._random.sample((kinds * count)[:count], count)

    def strike(self, kind: str) -> None:
        self.supervise()
        getattr(self, kind)()
        self.done[kind] += 1

    def supervise(self) -> None:
        """Starts a worker again that has exited by itself, which is a finding."""
        for worker in (self._veteran, self._victim):
            if worker.status != "running":
                print(f"{worker.name} has exited by itself:\n{worker.logs()[-5000:]}", flush=True)
                self.exits += 1
                worker.start()

    def kill_worker(self) -> None:
        self._until_busy()
        self._victim.restart()

    def kill_child(self) -> None:
        # Celery stops a worker that loses a child while it is starting.
        until(lambda: f"{self._victim.pid} is consuming" in self._victim.logs())
        with suppress(psutil.NoSuchProcess):
            self._until_busy().kill()

    def freeze_worker(self) -> None:
        worker = self._random.choice([self._veteran, self._victim])
        worker.kill("SIGSTOP")
        time.sleep(self._random.uniform(0.5, 2) * LEASE)
        worker.kill("SIGCONT")

    def wipe_broker(self) -> None:
        self._broker.wipe()

    def restart_store(self) -> None:
        """It is crashed, not shut down."""
        self._store.stop()
        time.sleep(self._random.uniform(0, 1.5) * LEASE)
        self._store.start()

    def _until_busy(self) -> psutil.Process:
        """One of the victim's children, and if any is soon at work, that one."""
        deadline = time.monotonic() + LEASE
        while True:
            children = until(self._children)
            with suppress(psutil.NoSuchProcess):
                busy = [child for child in children if child.status() == psutil.STATUS_RUNNING]
                if busy or time.monotonic() > deadline:
                    return (busy or children)[0]
            time.sleep(0.002)

    def _children(self) -> list[psutil.Process]:
        self.supervise()
        return psutil.Process(self._victim.pid).children()

    def megabytes(self) -> float:
        veteran = psutil.Process(self._veteran.pid)
        return sum(process.memory_info().rss for process in (veteran, *veteran.children())) / 1e6

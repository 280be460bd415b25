"""Submits a drill's runs, and keeps its workers going until the runs have stopped."""

import json
import os
import random
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from celery_ckpt.adapter.protocols import App, Canvas
from celery_ckpt.canvas.chain import chain_under_test
from celery_ckpt.drill import isolation
from celery_ckpt.drill.report import LogLine, Report, report
from celery_ckpt.drill.worker import ORDERS_UP_TO, order_name
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import CheckpointError, InvalidChain, InvalidSetting
from celery_ckpt.model.semaphores import LIMIT_LABEL
from celery_ckpt.ops.run import Run

_WORKERS = 2
_QUIET_SECONDS = 1.5  # longer than any broker is polled at


@dataclass(frozen=True, kw_only=True)
class Drill:
    """The settings of one drill. `make` takes an index, and returns the chain to run."""

    app: App
    app_name: str
    module: str
    make: Callable[[int], Canvas]
    runs: int
    kills: int
    seed: int
    lease: float
    timeout: float

    def run(self) -> Report:
        """Run the drill, and return its report. From here on, nothing that this process sends reaches a live queue."""
        if self.app.conf.task_always_eager:
            raise InvalidSetting("A drill needs workers, and task_always_eager is set. Turn it off.")
        self.app.loader.import_default_modules()
        name = f"drill-{uuid.uuid4().hex[:12]}"
        engine = isolation.isolate(self.app, name, self.lease)
        engine.store.identity()
        with TemporaryDirectory(prefix="celery_ckpt_drill_") as temporary, ExitStack() as cleanup:
            folder, workers = Path(temporary), list[subprocess.Popen[bytes]]()
            cleanup.callback(isolation.remove, self.app, engine)
            cleanup.callback(_end, workers)
            ids = [self._submit(index, f"{name}:{index}").id for index in range(self.runs)]
            self._order_kills(engine, ids, folder)
            self._supervise(engine, name, folder, workers)
            _end(workers)
            event_log = [LogLine(*json.loads(line)) for line in (folder / "events").read_text().splitlines()]
            return report(engine, ids, event_log)

    def _submit(self, index: int, run_id: str) -> Run:
        try:
            made = chain_under_test(self.make(index))
            if made.app.conf is not self.app.conf:
                raise InvalidChain(
                    f"The chain's tasks belong to another Celery app than {self.app_name}. Name it with -A."
                )
            return made.apply_async(run_id=run_id)
        except CheckpointError:
            raise
        except Exception as error:
            raise InvalidChain(f"The chain for the index {index} cannot be made: {error!r}") from None

    def _order_kills(self, engine: Engine, ids: list[str], folder: Path) -> None:
        (folder / "events").touch()
        (folder / "orders").mkdir()
        dice = random.Random(self.seed)
        links = [
            (run_id, link.name)
            for run_id in ids
            for link in engine.store.read(run_id).links
            if link.plan.kind in ("checkpointed", "by name")
        ]
        dice.shuffle(links)
        for number in range(self.kills if links else 0):
            (folder / "orders" / f"{order_name(*links[number % len(links)])}.{number}").write_text(
                str(dice.uniform(0, ORDERS_UP_TO))
            )

    def _supervise(self, engine: Engine, name: str, folder: Path, workers: list["subprocess.Popen[bytes]"]) -> None:
        command = [sys.executable, "-m", "celery_ckpt.drill.worker", self.app_name, self.module]
        command += [name, str(self.lease), str(folder)]
        deadline, worker_log, busy = time.monotonic() + self.timeout, folder / "log", folder / "busy"
        environment = os.environ | {"TMPDIR": str(folder)}  # a killed worker leaves its temporary files
        while (left := deadline - time.monotonic()) > 0:
            if _is_moving(engine, left):
                busy.touch()
            elif not busy.exists() or time.time() - busy.stat().st_mtime > _QUIET_SECONDS:
                return
            for worker in [worker for worker in workers if worker.poll() is not None]:
                if worker.returncode != -signal.SIGKILL:
                    raise CheckpointError(
                        f"A worker of the drill exited: {worker_log.read_text(errors='replace')[-1500:]}"
                    )
                _end([worker])
                workers.remove(worker)
            with worker_log.open("ab") as output:
                while len(workers) < _WORKERS:
                    # It ends itself when its standard input closes, so none outlives a drill that is killed.
                    workers.append(
                        subprocess.Popen(
                            command,
                            stdin=subprocess.PIPE,
                            stdout=output,
                            stderr=output,
                            start_new_session=True,
                            env=environment,
                        )
                    )
            time.sleep(0.1)


def _is_moving(engine: Engine, seconds_left: float) -> bool:
    """Return whether some run can go on without a person, and in the time that is left."""
    if engine.store.runs("STARTED", 1):
        return True
    runs = engine.store.runs(None, 1_000_000)
    waiting = [engine.store.read(run.id) for run in runs if run.state == "WAITING"]
    waits = (
        link.outbox.send_at - snapshot.now for snapshot in waiting for link in snapshot.links if link.outbox.send_at
    )
    pending = any(run.state == "STARTED" or any(one.kind != "deadline" for one in run.notices) for run in runs)
    limited = any((link.blocked_by or "").startswith(LIMIT_LABEL) for snapshot in waiting for link in snapshot.links)
    return pending or limited or any(wait < seconds_left for wait in waits)


def _end(workers: list["subprocess.Popen[bytes]"]) -> None:
    for worker in workers:
        if worker.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
        worker.communicate()
    workers.clear()

"""Runs a drill's worker: the user's app, with a log of each fault point and a switch that kills it."""

import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from celery.signals import import_modules, worker_ready

from celery_ckpt import signals
from celery_ckpt.adapter import compat
from celery_ckpt.adapter.protocols import App
from celery_ckpt.drill.isolation import isolate
from celery_ckpt.engine import faults
from celery_ckpt.model.names import run_key

# An order holds a number. One under 1 is a share of the time that its link last took. Others, and those for a link
# that has yet to be timed, strike at the worst moments: the end of the body or, for the highest, of a boundary's work.
ORDERS_UP_TO, _AFTER_WORK_FROM = 1.5, 1.25


def order_name(run_id: str, link: str) -> str:
    """Return the start of the name of a file that orders a link to be killed."""
    return run_key(run_id, link)


class FaultInjector:
    """Logs the fault points that a worker passes, and kills it as the files in `orders` say."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._order: tuple[Path, float] | None = None
        self._timer: threading.Timer | None = None
        self._claimed_at = 0.0

    def fault_point(self, point: str, run_id: str, link: str, boundary: str | None) -> None:
        """Log a fault point, and kill the worker if an order is due there."""
        self.log(point, run_id, link, boundary)
        ended = point in ("after_body", "after_raise")
        if point == "after_claim":
            self._claimed_at = time.monotonic()
            self._arm(run_id, link)
        elif point == "after_body":
            self._duration_of(link).write_text(str(time.monotonic() - self._claimed_at))
        if self._order and (ended or (point == "after_work" and self._order[1] >= _AFTER_WORK_FROM)):
            self._kill(run_id, link, self._order[0])

    def finished(self, run_id: str, link: str, state: str, action: str, **_: object) -> None:
        """Log the end of an attempt, and call off its kill."""
        self._order = None  # it waits, and the order stands for its next attempt
        if self._timer:
            self._timer.cancel()
        self.log(action if action in ("committed", "replaced") else "ended", run_id, link, None)

    def log(self, *what: str | None) -> None:
        """Append a line to the log that all workers share."""
        # One appending write, so that lines do not mix and a kill loses none.
        with open(self._folder / "events", "ab", buffering=0) as log:
            log.write(json.dumps([time.time(), *what]).encode() + b"\n")

    def _arm(self, run_id: str, link: str) -> None:
        for order in sorted((self._folder / "orders").glob(f"{order_name(run_id, link)}*"))[:1]:
            with suppress(FileNotFoundError, ValueError):  # not timed yet, or just being written
                self._order = order, float(order.read_text())
                delay = self._order[1] * float(self._duration_of(link).read_text())
                if self._order[1] < 1:
                    self._timer = threading.Timer(delay, self._kill, (run_id, link, order))
                    self._timer.start()

    def _duration_of(self, link: str) -> Path:
        """Return the file that holds how long a link last took. A kill would lose anything in memory."""
        return self._folder / f"duration-{order_name('', link)}"

    def _kill(self, run_id: str, link: str, order: Path) -> None:
        with suppress(FileNotFoundError):
            order.unlink()
            self.log("killed", run_id, link, None)
            os.killpg(0, signal.SIGKILL)
        time.sleep(60)  # the other thread is doing it


def _die_with_the_drill() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _say_when_busy(sign: Path) -> None:
    """Touch a file while the worker has tasks. The store knows nothing of callbacks and plain tasks."""
    ready = threading.Event()
    worker_ready.connect(lambda **_: ready.set(), weak=False)
    while True:
        if compat.holds_messages() or not ready.is_set():
            sign.touch()
        time.sleep(0.02)


def _join_drill(app: App, name: str, lease: str, folder: str) -> None:
    """Isolate this process, and have it log its fault points."""
    isolate(app, name, float(lease))
    injector = FaultInjector(Path(folder))
    faults.hooks.append(injector.fault_point)
    signals.link_finished.connect(injector.finished, weak=False)


def _join_as_child(sender: App, **_: object) -> None:
    import_modules.disconnect(_join_as_child)
    _join_drill(sender, *sys.argv[3:])


def main(app_name: str, module: str, name: str, lease: str, folder: str) -> None:
    """Run a worker on the drill's own queue and namespace, until it is killed."""
    threading.Thread(target=_say_when_busy, args=(Path(folder, "busy"),), daemon=True).start()
    app = compat.find_app(app_name)
    _join_drill(app, name, lease, folder)
    app.loader.import_from_cwd(module)  # it may define tasks
    threading.Thread(target=_die_with_the_drill, daemon=True).start()
    alone = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    app.worker_main(["worker", "-Q", name, "-n", f"{name}-{os.getpid()}@%h", "-P", "prefork", "-c", "2", *alone])


if __name__ == "__main__":
    main(*sys.argv[1:])
elif __name__ == "__mp_main__":
    # A spawned child has the worker's arguments, and nothing else of it. It joins before it imports the tasks.
    import_modules.connect(_join_as_child)

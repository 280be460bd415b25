"""A drill's worker: the user's app, with a diary of what it reaches and a kill switch. Run by `drill.running`."""

import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from celery.app.utils import find_app

from celery_ckpt import signals
from celery_ckpt.drill.scratch import isolate
from celery_ckpt.engine import faults
from celery_ckpt.model.names import run_key

_FIRST_GUESS = 0.05  # of how long a link runs, in seconds


def order_name(run_id: str, link: str) -> str:
    """The file of an order to kill a link starts with this, and holds how far into the link to do it."""
    return run_key(run_id, link)


class Saboteur:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._armed: tuple[threading.Timer, Path] | None = None
        self._claimed_at = 0.0
        self._durations: dict[str, float] = {}

    def reach(self, point: str, run_id: str, link: str, boundary: str | None) -> None:
        self.note(point, run_id, link, boundary)
        if point == "after_claim":
            self._claimed_at = time.monotonic()
            self._arm(run_id, link)
        elif point == "after_body":
            if self._armed:
                self._kill(run_id, link, self._armed[1])  # the link was quicker than the timer
            self._durations[link] = time.monotonic() - self._claimed_at

    def finished(self, run_id: str, link: str, state: str, action: str, **_: Any) -> None:
        if self._armed:  # it waits or has failed. The order stands for its next attempt
            self._armed[0].cancel()
            self._armed = None
        self.note(action if action in ("committed", "replaced") else "ended", run_id, link, None)

    def note(self, *what: Any) -> None:
        # One appending write, so that lines do not mix and a kill loses none.
        with open(self._folder / "diary", "ab", buffering=0) as diary:
            diary.write(json.dumps([time.time(), *what]).encode() + b"\n")

    def _arm(self, run_id: str, link: str) -> None:
        for order in sorted((self._folder / "orders").glob(f"{order_name(run_id, link)}*"))[:1]:
            delay = float(order.read_text()) * self._durations.get(link, _FIRST_GUESS)
            self._armed = threading.Timer(delay, self._kill, (run_id, link, order)), order
            self._armed[0].start()

    def _kill(self, run_id: str, link: str, order: Path) -> None:
        with suppress(FileNotFoundError):
            order.unlink()
            self.note("killed", run_id, link, None)
            os.killpg(0, signal.SIGKILL)
        time.sleep(60)  # the other thread is doing it


def _die_with_the_drill() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main(app_name: str, name: str, lease: str, folder: str) -> None:
    app, saboteur = find_app(app_name), Saboteur(Path(folder))
    isolate(app, name, float(lease))
    faults.hooks.append(saboteur.reach)
    signals.link_finished.connect(saboteur.finished, weak=False)
    threading.Thread(target=_die_with_the_drill, daemon=True).start()
    alone = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    app.worker_main(["worker", "-Q", name, "-n", f"{name}-{os.getpid()}@%h", "-P", "prefork", "-c", "2", *alone])


if __name__ == "__main__":
    main(*sys.argv[1:])

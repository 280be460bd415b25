"""Real Celery workers for the demo, each in a process group of its own."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


class Worker:
    def __init__(self, name: str, folder: Path, concurrency: int = 1) -> None:
        self.name = f"{name}@example"
        self.log = folder / f"{name}.log"
        self.killed = False
        command = [sys.executable, "-m", "celery", "-A", "example_project.app", "worker", "-n", self.name]
        options = [
            f"--concurrency={concurrency}",
            "--loglevel=INFO",
            "--without-gossip",
            "--without-mingle",
            "--without-heartbeat",
        ]
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                command + options,
                cwd=Path(__file__).parent.parent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def check(self) -> None:
        if not self.killed and self._process.poll() is not None:
            raise RuntimeError(f"{self.name} exited:\n{self.log.read_text(errors='replace')}")

    def kill(self) -> None:
        if not self.killed:
            self.killed = True
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

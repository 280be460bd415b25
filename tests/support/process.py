"""A local process in the place of the Docker container that pytest-celery's nodes expect."""

import os
import signal
import subprocess
from contextlib import suppress


class LocalProcess:
    def __init__(self, name, command, log, **popen_options):
        self.name = self.id = name
        self.command = [str(part) for part in command]
        self.log = log
        self._options = popen_options
        self._process = None

    def start(self):
        with open(self.log, "ab") as log:
            self._process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, **self._options
            )
        return self

    @property
    def pid(self):
        return self._process.pid

    @property
    def status(self):
        return "running" if self._process and self._process.poll() is None else "exited"

    def logs(self):
        return self.log.read_text(errors="replace")

    def kill(self, signal="SIGKILL"):
        """As in a container, SIGKILL and the freezing signals reach every process, and others the first."""
        whole = signal in ("SIGKILL", "SIGSTOP", "SIGCONT")
        with suppress(ProcessLookupError):
            (os.killpg if whole else os.kill)(self.pid, _number(signal))
        if signal == "SIGKILL":
            self.wait()

    def wait(self, timeout=60):
        return self._process.wait(timeout)

    def reload(self):
        """`status` is always current."""

    def restart(self, timeout=None):
        self.teardown()
        self.start()

    def teardown(self):
        if self.status == "running":
            self.kill()


def _number(name):
    return signal.Signals[name]

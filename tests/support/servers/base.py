"""What all test servers share."""

import itertools
import os
import pwd
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.process import LocalProcess
from tests.support.waiting import until


def program(name, package, folders=()):
    path = os.pathsep.join([*folders, os.environ.get("PATH", ""), "/usr/sbin"])
    if found := shutil.which(name, path=path):
        return Path(found)
    return missing(f"{name} is not installed. On Debian or Ubuntu: sudo apt-get install {package}")


def missing(message):
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


# Below the range that the kernel hands to clients, and apart from the other test processes' ports.
_ports = itertools.cycle(range(1000))
_first_port = 20_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 10)
_offset = os.getpid() * 101


def free_port():
    while True:
        port = _first_port + (next(_ports) + _offset) % 1000
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


class Server:
    process = None

    def __init__(self):
        self.port = free_port()
        # Not under pytest's folder, which only its owner may enter.
        self.folder = Path(tempfile.mkdtemp(prefix="ckpt-test-"))

    def command(self):
        raise NotImplementedError

    def answers(self):
        return True

    def popen_options(self):
        return {}

    def start(self):
        name = type(self).__name__
        self.process = LocalProcess(name, self.command(), self.folder / "log", cwd=self.folder, **self.popen_options())
        self.process.start()
        until(self._is_up, timeout=120)
        return self

    def _is_up(self):
        assert self.process.status == "running", self.process.logs()
        return self.listens() and self.answers()

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        if self.process:
            self.process.teardown()

    def close(self):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()


class Unprivileged(Server):
    """For a server that refuses to run as root."""

    def popen_options(self):
        if os.geteuid() != 0:
            return {}
        nobody = pwd.getpwnam("nobody")
        os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

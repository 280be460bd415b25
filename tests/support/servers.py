"""Real servers, started from installed programs on free loopback ports."""

import glob
import itertools
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest
import redis

from tests.support.process import LocalProcess
from tests.support.waiting import until


def program(name, package, folders=()):
    path = os.pathsep.join([*folders, os.environ.get("PATH", ""), "/usr/sbin"])
    if found := shutil.which(name, path=path):
        return Path(found).resolve() if folders else Path(found)
    message = f"{name} is not installed. On Debian or Ubuntu: sudo apt-get install {package}"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    process = None

    def __init__(self):
        self.port = free_port()
        # Not under pytest's folder, which only its owner may enter.
        self.folder = Path(tempfile.mkdtemp(prefix="ckpt-test-"))

    def command(self):
        raise NotImplementedError

    def answers(self):
        raise NotImplementedError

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
        return self.answers()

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


class Redis(Server):
    def command(self):
        return [program("redis-server", "redis-server"), "--bind", "127.0.0.1", "--port", self.port, "--save", ""]

    def url(self, database=0):
        return f"redis://127.0.0.1:{self.port}/{database}"

    def client(self, database=0):
        return redis.Redis.from_url(self.url(database))

    def answers(self):
        try:
            with socket.create_connection(("127.0.0.1", self.port)), self.client() as client:
                return client.ping()
        except (OSError, redis.RedisError):
            return False

    def wipe(self):
        with self.client() as client:
            client.flushall()

    def waiting(self, queue="celery"):
        with self.client() as client:
            return client.llen(queue)


class Postgres(Unprivileged):
    _numbers = itertools.count()

    def command(self):
        folders = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
        postgres = program("postgres", "postgresql", folders).resolve()
        data = self.folder / "data"
        if not data.exists():
            initdb = [postgres.with_name("initdb"), "-D", data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "-N"]
            subprocess.run([*initdb, "--no-locale"], check=True, capture_output=True, cwd="/", **self.popen_options())
        return [postgres, "-D", data, "-h", "127.0.0.1", "-p", self.port, "-k", self.folder]

    def connect(self, database="postgres"):
        return psycopg.connect(host="127.0.0.1", port=self.port, user="postgres", dbname=database, autocommit=True)

    def answers(self):
        try:
            self.connect().close()
        except psycopg.OperationalError:
            return False
        return True

    def new_database(self):
        name = f"test{next(self._numbers)}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql+psycopg://postgres@127.0.0.1:{self.port}/{name}"

    def stop(self):
        # Its backends leave the process group. SIGQUIT has the server end them, as in a crash.
        if self.process and self.process.status == "running":
            self.process.kill("SIGQUIT")
            self.process.wait()

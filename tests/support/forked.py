"""Starts workers from a process that has made their imports already, which is most of what a start costs."""

import gc
import multiprocessing
import os
import sys

from tests.support.process import LocalProcess
from tests.support.waiting import until

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("alembic.command", "psycopg", "pymysql", "redis", "sqlalchemy.dialects.sqlite", "sqlalchemy.orm"),
        *("celery.apps.worker", "celery.backends.redis", "celery.bin.celery", "celery.worker.consumer"),
        *("celery_ckpt.canvas.task", "celery_ckpt.store.sql.backend", "celery_ckpt.store.redis.backend"),
        __name__,
    ]
)


class ForkedCelery(LocalProcess):
    """`command` is `python -m celery ...`. Not for gevent, which must patch before anything is imported."""

    def start(self):
        self.log.touch()
        child = _context.Process(target=_celery, name="MainProcess", args=(self.command[3:], self.log, self._options))
        child.start()
        self._process = _AsPopen(child)
        until(lambda: self.status != "running" or os.getpgid(self.pid) == self.pid, interval=0.002)
        return self


class _AsPopen:
    def __init__(self, child):
        self._child = child
        self.pid = child.pid

    def poll(self):
        return self._child.exitcode

    def wait(self, timeout):
        until(lambda: self.poll() is not None, timeout, interval=0.005)
        return self.poll()


def _celery(arguments, log, options):
    from celery.bin.celery import main

    gc.freeze()  # a collection would copy every page that is shared with the parent
    gc.set_threshold(50_000)
    os.setsid()
    os.chdir(options["cwd"])
    os.environ.clear()
    os.environ.update(options["env"])
    for stream, path in ((sys.stdout, log), (sys.stderr, options.get("errors", log))):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream.fileno())
        stream.reconfigure(line_buffering=True)
    sys.argv = ["celery", *arguments]
    main()

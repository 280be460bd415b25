"""One test's deployment: an app, its servers and its workers."""

import json
import os
import signal
import sys
from collections import namedtuple
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pytest_celery import CeleryTestWorker

from celery_ckpt import Run, chain
from celery_ckpt.adapter.apps import engine_of
from tests.support.destination import Destination
from tests.support.forked import ForkedCelery
from tests.support.process import LocalProcess
from tests.support.tasks import make_app
from tests.support.waiting import TIMEOUT, until

ROOT = Path(__file__).parents[2]
APP = "tests.support.worker_app"
LEASE = 2.0
SWEEP = 0.25
NO_RESENDS = {"ckpt_lease": 3600, "ckpt_resend_after": 3600}
Finished = namedtuple("Finished", "returncode output errors")


class Site:
    def __init__(self, folder, broker, conf):
        self.folder = folder
        self.broker = broker
        self.out = Destination(folder)
        self.conf = {
            "ckpt_lease": LEASE,
            "ckpt_sweep_interval": SWEEP,
            "ckpt_resend_after": LEASE,
            **conf,
        }
        self.app, self.tasks = make_app(self.conf, self.out)
        self.engine = engine_of(self.app)
        self.store = self.engine.store
        self.workers = []
        self.fuse = False
        self.module = APP
        self.queue = self.app.conf.task_default_queue

    def environment(self, **conf):
        return {**os.environ, "TEST_FOLDER": str(self.folder), "TEST_CONF": json.dumps(self.conf | conf)}

    def celery(self, *arguments):
        return [sys.executable, "-m", "celery", "-A", self.module, *arguments]

    def command(self, *arguments, **conf):
        """Runs `celery ...` to its end, and gives its exit code and its two streams."""
        log, errors = self.folder / "command.log", self.folder / "command-errors.log"
        for stream in (log, errors):
            stream.write_text("")
        options = {"cwd": ROOT, "env": self.environment(**conf), "errors": errors}
        process = ForkedCelery("command", self.celery(*arguments), log, **options)
        return Finished(process.start().wait(), process.logs(), errors.read_text())

    def launch(self, *options, pool="prefork", concurrency=1, gossip=False, **conf):
        name = f"w{len(self.workers)}@test"
        quiet = ["--without-mingle", "--without-heartbeat", *([] if gossip else ["--without-gossip"])]
        command = self.celery("worker", "-n", name, "-l", "INFO", "-P", pool, "-c", concurrency, *quiet, *options)
        kind = LocalProcess if pool == "gevent" or self.module != APP else ForkedCelery
        process = kind(name, command, self.folder / f"{name}.log", cwd=ROOT, env=self.environment(**conf))
        self.workers.append(CeleryTestWorker(process.start(), self.app))
        return self.workers[-1]

    def worker(self, *options, **more):
        return self.ready(self.launch(*options, **more))

    def two_workers(self, *options, **more):
        return [self.ready(worker) for worker in [self.launch(*options, **more) for _ in range(2)]]

    def ready(self, worker):
        def is_up():
            up = f"{worker.name()} ready." in worker.logs()
            assert up or worker.container.status == "running", worker.logs()
            return up

        until(is_up)
        return worker

    def control(self):
        """The app's remote control, once each worker hears it. On Redis that is only after it says that it is ready."""
        for worker in self.workers:
            until(partial(self.app.control.ping, [worker.name()], timeout=0.5))
        return self.app.control

    def worker_of(self, run, link):
        return next(worker for worker in self.workers if worker.name() == link_of(run, link).worker)

    def received(self):
        return self._messages("] received")

    def dropped(self):
        return self._messages("dropped a message")

    def arrivals(self):
        """The links whose messages came, under the flag `note arrivals`."""
        self._require_no_resends()
        return "".join(effect["link"] for effect in self.out.effects("arrived"))

    def _messages(self, logged):
        self._require_no_resends()
        return sum(worker.logs().count(logged) for worker in self.workers)

    def _require_no_resends(self):
        # A sweeper may repeat any message that has waited, as one does for a worker that is slow to start.
        assert NO_RESENDS.items() <= self.conf.items(), "Mark a test that counts messages with no_resends."

    def chain(self, names, task="work", **behaviours):
        """A link for each name. `behaviours` gives some of them keyword arguments, and perhaps another `task`."""
        links = []
        for name in names:
            kwargs = dict(behaviours.get(name, {}))
            made = getattr(self.tasks, kwargs.pop("task", task))
            options = kwargs.pop("options", {})
            links.append(made.s(*([] if links else [[]]), name, **kwargs).set(ckpt_name=name, **options))
        return chain(links, fuse=self.fuse)

    @contextmanager
    def frozen(self, pid):
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def run(self, run_id):
        return Run(run_id, self.app)

    def close(self):
        for worker in self.workers:
            worker.teardown()
            print(f"--- {worker.name()}\n{worker.logs()[-6000:]}")
        if consumer := getattr(self.app.backend, "result_consumer", None):
            # An AsyncResult that is collected after its test would wait for a server that is gone.
            consumer.cancel_for = lambda task_id: None
        self.store.close()
        self.app.close()


def link_of(run, name):
    return next(link for link in run.status().links if link.name == name)


def result(run):
    return run.get(timeout=TIMEOUT)


def stopped(run):
    """The exception that a run stops with."""
    error = run.get(timeout=TIMEOUT, propagate=False)
    assert isinstance(error, Exception), error
    return error

"""The real engine and a real store in this process, for rules that need no worker to show."""

import json
from contextlib import suppress
from types import SimpleNamespace

from celery import Celery
from click.testing import CliRunner

from celery_ckpt import CheckpointTask, Run, chain
from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.cli import ckpt
from celery_ckpt.engine import faults, outcomes


class Crash(BaseException):
    pass


def cli(app, *arguments, code=0, **options):
    """What `celery ckpt` prints, or with --json what it means."""
    # Before click 8.2, the two streams are one unless it is told otherwise.
    apart = {"mix_stderr": False} if "--json" in arguments and hasattr(CliRunner(), "mix_stderr") else {}
    done = CliRunner(**apart).invoke(
        ckpt, list(map(str, arguments)), obj=SimpleNamespace(app=app), catch_exceptions=False, **options
    )
    assert done.exit_code == code, done.output
    return json.loads(done.stdout) if "--json" in arguments else done.output


class Lab:
    def __init__(self, conf):
        self.app = Celery("lab", broker="memory://", set_as_current=False)
        self.app.conf.update(conf, task_always_eager=True)
        self.run = Run("run", self.app)
        self._crashes = []
        faults.hooks.append(self._strike)

    @property
    def engine(self):
        return engine_of(self.app)

    def task(self, function=None, **options):
        """Defining a name again replaces the task, as a deploy does."""
        if function is None:
            return lambda function: self.task(function, **options)
        name = options.get("name", function.__name__)
        function.__name__ = name.rpartition(".")[2]
        self.app.tasks.pop(name, None)
        defaults = {"name": name, "base": CheckpointTask, "bind": True, "shared": False, "lazy": False}
        return self.app.task(**defaults | options)(function)

    def start(self, *signatures, run_id="run", **options):
        self.run = Run(run_id, self.app)
        return self.surviving(lambda: chain(*signatures).apply_async(run_id=run_id, **options))

    def abandon(self, *signatures, run_id, **options):
        """Start a run that crashes, and leave it so."""
        with suppress(Crash):
            chain(*signatures).apply_async(run_id=run_id, **options)

    def crash_at(self, point, boundary=None):
        self._crashes.append((point, boundary))

    def surviving(self, action):
        while True:
            try:
                action()
                return self.run
            except Crash:
                self.crash()
                action = lambda: self.engine.publisher.run_eagerly(self.run.id)  # noqa: E731

    def crash(self):
        """End each running attempt, as a sweeper would."""
        for link in self.engine.store.read(self.run.id).links:
            if link.state == "STARTED":
                self.engine.store.complete(
                    self.run.id, link.name, link.lease.token, outcomes.crash_outcome("run", link, "test"), 0
                )

    def cli(self, *arguments, code=0, **options):
        return cli(self.app, *arguments, code=code, **options)

    def link(self, name=None):
        return next(link for link in self.run.status().links if name in (None, link.name))

    def _strike(self, point, run_id, link, boundary):
        if self._crashes[:1] == [(point, boundary)]:
            del self._crashes[0]
            raise Crash

    def close(self):
        faults.hooks.remove(self._strike)
        self.engine.store.close()
        self.app.close()
        assert not self._crashes

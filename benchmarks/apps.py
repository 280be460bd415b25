"""The apps that are timed. Their links do nothing, and return 200 bytes."""

import json
import os
from types import SimpleNamespace
from typing import Any

from celery import Celery

RESULT = "x" * 200


def make(conf: dict[str, Any]) -> SimpleNamespace:
    """A stock app, unless `conf` names a store."""
    app = Celery("bench", set_as_current=False)
    app.conf.update(conf)
    base = app.Task
    if "ckpt_store_url" in conf:
        from celery_ckpt import CheckpointTask as base
    task = app.task(base=base, bind=True, shared=False)

    @task
    def link(self, _before=None):
        return RESULT

    @task
    def steps(self, count):
        for number in range(count):
            self.ckpt.step(f"step {number}", lambda: RESULT)
        return RESULT

    @task
    def fail_once(self, _before):
        if self.app.backend.client.incr(self.ckpt.key) == 1:
            raise ValueError
        return RESULT

    return SimpleNamespace(app=app, link=link, steps=steps, fail_once=fail_once)


if "BENCH_CONF" in os.environ:
    app = make(json.loads(os.environ["BENCH_CONF"])).app

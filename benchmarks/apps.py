"""The apps that are timed. Their links do nothing, and return 200 bytes."""

import json
import os
from functools import cache
from types import SimpleNamespace
from typing import Any

from celery import Celery

RESULT = "x" * 200


def bare_commit(database: str) -> None:
    """The least that a durable write costs: one prepared INSERT, on the driver's own connection."""
    _connection(database).execute("INSERT INTO results (result) VALUES (%s)", [RESULT], prepare=True)


@cache
def _connection(database: str) -> Any:
    import psycopg  # a stock worker's memory is measured without it

    return psycopg.connect(database, autocommit=True)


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

    @task
    def commit_twice(self, _before=None):
        bare_commit(conf["bench_database"])
        bare_commit(conf["bench_database"])
        return RESULT

    @task
    def hop(self, result, left, last_id):
        commit_twice.run()
        if left:
            hop.apply_async((result, left - 1, last_id), task_id=None if left > 1 else last_id, add_to_parent=False)
        return RESULT

    return SimpleNamespace(app=app, link=link, steps=steps, fail_once=fail_once, commit_twice=commit_twice, hop=hop)


if "BENCH_CONF" in os.environ:
    app = make(json.loads(os.environ["BENCH_CONF"])).app

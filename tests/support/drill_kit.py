"""What a user gives to a drill."""

import atexit
import json
import os
import time

from celery_ckpt import CheckpointTask, chain
from tests.support.tasks import make_app
from tests.support.worker_app import app, out


def careless(index):
    work = app.tasks["tests.work"]
    return chain(work.s([], f"a{index}", seconds=0.1), work.s(f"b{index}", seconds=0.1).set(queue="elsewhere"))


def duplicates():
    return len(out.names()) - len(set(out.names()))


other_app, other_tasks = make_app(json.loads(os.environ["TEST_CONF"]), out)


def of_another_app(index):
    return chain(other_tasks.count.s(0))


@app.task(base=CheckpointTask, bind=True, name="drill_kit.slow", shared=False)
def slow(self):
    """Known only to this module. Its payment comes late, and it renews a step and sends tasks of its own."""
    self.ckpt.step("token", str, ttl=0.001)
    if not self.request.retries:
        raise self.retry(countdown=0)
    time.sleep(0.5)
    out.record("paid")
    other_tasks.plain.delay(0)
    app.send_task("tests.stock_node", kwargs={"name": "mailed"})


def late_payment(index):
    return chain(slow.s())


def sends_at_exit(index):
    atexit.register(lambda: (other_tasks.plain.delay(0), careless("at exit").delay(), out.record("sent at exit")))
    return careless(index)

"""An app whose pool spawns its children. They import this anew, and get a pickled copy of the app."""

import json
import os
import time

import billiard
from celery import Celery

from celery_ckpt import CheckpointTask, chain
from tests.support.destination import Destination

out = Destination(os.environ["TEST_FOLDER"])
app = Celery("spawned")
app.conf.update(json.loads(os.environ["TEST_CONF"]))
if app.conf.get("test_as_on_macos"):
    billiard.set_start_method("spawn", force=True)


@app.task(base=CheckpointTask, bind=True, name="tests.add_up")
def add_up(self, size, pause):
    for item in self.ckpt.iterate("items", range(size), key=int):
        out.record("item", item=item, worker=self.request.hostname, started_by=billiard.get_start_method())
        time.sleep(pause)


def drilled(index):
    return chain(add_up.si(1, 0.1), add_up.si(1, 0.1))

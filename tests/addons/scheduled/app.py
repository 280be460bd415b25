"""A Django project with django-celery-results, whose scheduled task is the manual's own sample."""

import os

from celery import Celery
from django.conf import settings

from celery_ckpt import CheckpointTask, chain
from tests.docs import manual
from tests.support.destination import Destination

out = Destination(os.environ["TEST_FOLDER"])
app = Celery("scheduled")
app.conf.update(settings.CELERY, beat_schedule={"night": {"task": "start_night", "schedule": 0.5}})


@app.task(base=CheckpointTask, name="read")
def read(day):
    out.record("read", day=day)
    return day


@app.task(base=CheckpointTask, name="post")
def post(day):
    if not out.is_set("fixed"):
        raise ValueError("the books are closed")
    return day


[sample] = (block.text for block in manual.blocks("docs/how-to/schedules.md") if "def start_night" in block.text)
exec(
    sample, {"app": app, "CheckpointTask": CheckpointTask, "chain": chain, "read": read, "post": post, "__name__": "x"}
)

"""What a user gives to a drill."""

from celery_ckpt import chain
from tests.support.worker_app import app, out


def careless(index):
    work = app.tasks["tests.work"]
    return chain(work.s([], f"a{index}", seconds=0.1), work.s(f"b{index}", seconds=0.1).set(queue="elsewhere"))


def duplicates():
    return len(out.names()) - len(set(out.names()))

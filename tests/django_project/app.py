import os
import signal

from celery import Celery

from celery_ckpt.engine import faults
from tests.support.destination import Destination

app = Celery("shop", task_cls="celery_ckpt.django:DjangoCheckpointTask")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
out = Destination(os.environ["TEST_FOLDER"])


def strike(point, run_id, link, boundary):
    if out.take(f"kill {point} {boundary}"):
        out.record("killed")
        os.kill(os.getpid(), signal.SIGKILL)


faults.hooks.append(strike)

"""What a test's worker runs: the shared app, with a kill switch at each named fault point."""

import json
import os
import signal
import time

from celery import signals

from celery_ckpt.engine import faults
from tests.support.destination import Destination
from tests.support.tasks import make_app

out = Destination(os.environ["TEST_FOLDER"])
app, _ = make_app(json.loads(os.environ["TEST_CONF"]), out)

if skew := app.conf.get("test_clock_skew"):
    import time_machine

    time_machine.travel(time.time() + skew, tick=True).start()


def strike(point, run_id, link):
    for victim in ("child", "worker"):
        if out.take(f"kill {victim} {point} {link}"):
            out.record("killed", point=point)
            os.kill(os.getpid() if victim == "child" else -os.getpgrp(), signal.SIGKILL)


faults.hooks.append(strike)


@signals.before_task_publish.connect
def measure(body, headers, **_):
    if out.is_set("measure messages"):
        out.record("message", size=len(json.dumps([body, headers], default=repr)))


@signals.task_received.connect
def note_arrival(request, **_):
    if out.is_set("note arrivals"):
        out.record("arrived", link=request.args[1])

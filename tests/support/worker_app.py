"""What a test's worker runs: the shared app, with a kill switch at each named fault point."""

import json
import math
import os
import random
import signal
import time

from celery import signals
from kombu import Queue

from celery_ckpt import Run
from celery_ckpt.engine import attempt, faults
from celery_ckpt.ops import bulk
from celery_ckpt.worker import lone
from tests.support.destination import Destination
from tests.support.tasks import make_app
from tests.support.tenant_tasks import add_tenants

out = Destination(os.environ["TEST_FOLDER"])
app, _ = make_app(json.loads(os.environ["TEST_CONF"]), out)

if how := app.conf.get("test_tenants"):
    add_tenants(app, how)

if queues := app.conf.get("test_queues"):
    app.conf.task_queues = [Queue(name, queue_arguments=arguments) for name, arguments in queues.items()]

if app.conf.get("test_no_pauses"):
    attempt.FRESH_ANSWER = math.inf  # so that a busy machine makes the round trips of an idle one

if skew := app.conf.get("test_clock_skew"):
    import time_machine

    time_machine.travel(time.time() + skew, tick=True).start()


def freeze_if_asked(place):
    if out.take(f"freeze {place}"):
        out.record("frozen")
        os.kill(-os.getpgrp(), signal.SIGSTOP)


def strike(point, run_id, link, boundary):
    link = (link if boundary is None else f"{link} {boundary}").replace("/", "_")
    place = f"{point} {run_id} {link}"
    if out.is_set("chaos") and random.Random(place).random() < 0.04 and not out.is_set(place):
        out.set(place)
        out.record("killed", point=point, run=run_id)
        os.kill(os.getpid(), signal.SIGKILL)
    freeze_if_asked(f"{point} {link}")
    for victim in ("child", "worker"):
        if out.take(f"kill {victim} {point} {link}"):
            out.record("killed", point=point)
            os.kill(os.getpid() if victim == "child" else -os.getpgrp(), signal.SIGKILL)


def create_lone_run(engine, task, *rest, create=lone.create_lone_run):
    if out.take(f"kill child before storing {task.name}"):
        out.record("killed", point="before storing")
        os.kill(os.getpid(), signal.SIGKILL)
    return create(engine, task, *rest)


def act_on(app, order, target, act=bulk.act_on):
    """Die between a bulk action's change to a run and its record of that."""
    before = Run(target.run, app).status().revision
    outcome = act(app, order, target)
    if out.is_set("kill after each order") and before == target.revision:
        out.record("killed after an order", run=target.run)
        os.kill(-os.getpgrp(), signal.SIGKILL)
    return outcome


bulk.act_on = act_on
faults.hooks.append(strike)
lone.create_lone_run = create_lone_run


@signals.worker_ready.connect
def note_shutdown(**_):
    """Connected last, so that the library has heard the signal by the time that a test does."""
    signals.worker_shutting_down.connect(lambda **_: out.set("shutting down"), weak=False)


@signals.before_task_publish.connect
def measure(body, headers, **_):
    if out.is_set("measure messages"):
        out.record("message", size=len(json.dumps([body, headers], default=repr)))


@signals.task_received.connect
def note_arrival(request, **_):
    if out.is_set("note arrivals"):
        out.record("arrived", link=request.args[1])


@signals.task_received.connect
def repeat(request, **_):
    """Put a third of all messages on the queue again, as they came."""
    message = request.message
    if out.is_set("chaos") and random.Random(str(request.kwargs)).random() < 0.3 and "copy" not in message.headers:
        form = {"content_type": message.content_type, "content_encoding": message.content_encoding}
        with app.producer_or_acquire() as producer:
            producer.publish(message.body, routing_key="celery", headers=message.headers | {"copy": 1}, **form)


@signals.before_task_publish.connect
def lose_our_header(headers, **_):
    if out.is_set("rewrite headers"):
        headers.pop("ckpt", None)


@signals.task_prerun.connect
@signals.task_postrun.connect
def note_signal(signal, task, task_id, args, **_):
    freeze_if_asked(signal.name)
    if out.is_set("note signals"):
        request = task.request
        out.record(signal.name, id=task_id, args=args, parent=request.parent_id, tenant=request.get("tenant"))

"""The app that the tests and their workers share. Each task records every start of its body."""

import ast
import ctypes
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from types import SimpleNamespace

from celery import Celery
from celery.exceptions import Ignore, Reject, Retry
from celery.worker.request import Request
from kombu import serialization
from kombu.utils.encoding import bytes_to_str

from celery_ckpt import CheckpointTask, chain
from tests.support.canvas_tasks import add_canvas_tasks
from tests.support.habit_tasks import add_habit_tasks
from tests.support.lifecycle_tasks import add_lifecycle_tasks
from tests.support.money_tasks import add_money_tasks
from tests.support.night_tasks import add_night_tasks
from tests.support.tenant_tasks import add_tenant_tasks

# Knows sets, which JSON does not.
serialization.register(
    "literal", repr, lambda text: ast.literal_eval(bytes_to_str(text)), content_type="text/x-literal"
)


class Declined(Exception):
    def __init__(self, code):
        super().__init__(f"declined with {code}")
        self.code = code


@dataclass(frozen=True)
class Closed(Exception):
    account: str


def error_in_a_handler():
    try:
        return {}["iban"]
    except KeyError:
        raise Declined(14)  # noqa: B904


def awkward_error():
    return Declined(threading.Lock())


VALUES = {
    "set": lambda: {1, 2},
    "undecodable": lambda: {"__type__": "nothing", "__value__": 1},
    "large": lambda: "x" * 200_000,
    "long": lambda: "xxx" + random.Random(0).randbytes(200_000).hex(),
    "typed": lambda: {"amount": Decimal("1.10"), "day": date(2026, 1, 2), "pair": (1, 2), 3: b"\xff"},
}
ERRORS = {
    "declined": lambda: Declined(51),
    "awkward": awkward_error,
    "frozen": lambda: Closed("CH93"),
    "in a handler": error_in_a_handler,
    "ignore": Ignore,
    "reject": lambda: Reject("no", requeue=False),
    "requeue": lambda: Reject("later", requeue=True),
    "bare retry": Retry,
}


def route_by_argument(name, args, kwargs, options, task=None):
    return {"queue": args[0][:1]} if name == "tests.show" else None


def route_by_name(name, args, kwargs, options, task=None):
    return {"queue": "celery"} | {"a": {"headers": {"tenant": "north"}}, "c": {"countdown": 0.1}}.get(args[1], {})


def make_app(conf, out):
    app = Celery("tests", set_as_current=False)
    app.conf.update(conf)
    tasks = SimpleNamespace()

    def task(name, function, base=CheckpointTask, **options):
        made = app.task(name=f"tests.{name}", base=base, bind=True, shared=False, lazy=False, **options)(function)
        setattr(tasks, name, made)

    def work(self, trail, name, gate=None, fail_until=None, error="declined", die_until=None, do=None, seconds=0):
        """Returns `trail` with its own name added, so a run's result shows what each link was given."""
        out.record(name, trail=trail, key=self.ckpt.key, retries=self.request.retries, id=self.request.id)
        if gate:
            out.wait_for(gate)
        if fail_until and not out.is_set(fail_until):
            raise ERRORS[error]()
        if die_until and not out.is_set(die_until):
            os.kill(os.getpid(), signal.SIGKILL)
        if do == "hold the GIL":
            ctypes.PyDLL(None).sleep(seconds)
        elif do == "end the chain":
            self.request.chain = None
        elif do == "exit once" and out.take("exit"):
            sys.exit(3)
        elif do == "sign":
            return [*trail, os.getpid()]
        else:
            time.sleep(seconds)
        return [*trail, name]

    def produce(self, kind):
        out.record("produce")
        return VALUES[kind]()

    def show(self, value):
        out.record("show", seen=repr(value)[:200])
        return repr(value)[:200]

    def count(self, number):
        return number + 1

    def repeat(self, text, times):
        out.record(self.name.removeprefix("tests."), times=times)
        return text * times

    def retrying(self, value, times, style="raise", **options):
        out.record("retrying", value=value, retries=self.request.retries, key=self.ckpt.key, via=_queue(self))
        if self.request.retries >= times:
            return value
        options = {"countdown": 0, **options}
        if style == "new arguments":
            options.update(args=(value + 1, times), kwargs={"style": style})
        if style == "swallow":
            try:
                self.retry(**options)
            except Exception:
                return "swallowed"
        return self.retry(exc=Declined(self.request.retries), throw=style != "return", **options)

    def misuse(self, how):
        if how == "child run":
            return chain(tasks.work.s([], "child")).apply_async(run_id=f"{self.ckpt.key}:child").id
        if how == "no connection":
            return self.ckpt.connection
        if how == "key in a thread":
            ThreadPoolExecutor(1).submit(lambda: self.ckpt.key).result()
        elif how == "call another":
            return [self.ckpt.key, tasks.work([], "called"), self.ckpt.key]
        return None

    class OwnRequest(Request):
        def on_accepted(self, pid, time_accepted):
            out.record("own request")
            super().on_accepted(pid, time_accepted)

    class Hooked(CheckpointTask):
        Request = OwnRequest

        def __call__(self, *args, **kwargs):
            value = self.run(*args, **kwargs)
            if out.take("fail in __call__"):
                raise Declined("in __call__")
            return value

        def before_start(self, task_id, args, kwargs):
            out.record("before_start", size=len(str(args)))
            if out.take("fail in before_start"):
                raise Declined("in before_start")

        def on_success(self, retval, task_id, args, kwargs):
            out.record("on_success")
            while out.is_set("stay in on_success"):
                time.sleep(0.02)
            if out.take("reject in on_success"):
                raise Reject("from a hook")

        def on_failure(self, exc, task_id, args, kwargs, einfo):
            out.record("on_failure")

    for function in (work, produce, show, count, repeat, retrying, misuse):
        task(function.__name__, function)
    task("careful", work, ckpt_on_crash="park")
    task("careful_producer", produce, ckpt_on_crash="park")
    task("fragile", work, ckpt_max_crashes=1)
    task("shadowed", work, shadow_name=lambda self, args, kwargs, options: f"work on {args[0]}")
    task("limited", work, time_limit=60)
    task("late", work, acks_late=True, reject_on_worker_lost=True)
    task("hooked", work, base=Hooked, track_started=True)
    task("autoretrying", work, autoretry_for=(Exception,), max_retries=2, default_retry_delay=0)
    task("literal", produce, serializer="literal")
    task("disabled", count, ckpt_enabled=False)
    task("plain", count, base=app.Task)
    task("plain_repeat", repeat, base=app.Task)
    add_canvas_tasks(app, task, tasks, out)
    add_habit_tasks(app, task, tasks, out)
    add_lifecycle_tasks(app, task, out)
    add_money_tasks(app, task, out)
    add_night_tasks(app, task, out)
    add_tenant_tasks(app, task, tasks, out)
    return app, tasks


def _queue(task):
    return task.request.delivery_info["routing_key"]

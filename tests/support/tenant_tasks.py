"""An app with tenants, as its add-ons would keep them, and tasks that record the tenant that they run as."""

import os
import signal
import time
from contextlib import contextmanager
from contextvars import ContextVar

import celery
from celery import signals
from celery.exceptions import Ignore, Reject

tenant = ContextVar("tenant", default=None)


@contextmanager
def as_tenant(name):
    previous = tenant.set(name)
    try:
        yield
    finally:
        tenant.reset(previous)


def _stamp(headers, **_):
    headers.update({"tenant": tenant.get()} if tenant.get() else {}, sent_at=time.time())


def _enter(task, **_):
    tenant.set(task.request.get("tenant"))


def _leave(**_):
    tenant.set(None)


def add_tenants(app, how):
    """By a `signal` that overwrites, or by a `send_task` that adds what is missing and keeps a tracer's copy."""
    send = app.send_task

    def send_task(*args, headers=None, **options):
        headers = ({"tenant": tenant.get()} if tenant.get() else {}) | (headers or {})
        return send(*args, headers=headers | {"headers": headers | headers.get("headers", {})}, **options)

    if how == "send_task":
        app.send_task = send_task
    handlers = [(signals.task_prerun, _enter), (signals.task_postrun, _leave)]
    handlers += [(signals.before_task_publish, _stamp)] if how == "signal" else []
    for event, handler in handlers:
        event.connect(handler)
    return lambda: [event.disconnect(handler) for event, handler in handlers]


def add_tenant_tasks(app, task, tasks, out):
    def visit(self, *_, name, how=None):
        request = self.request
        seen = {"headers": request.headers, "redelivered": request.delivery_info.get("redelivered")}
        out.record("visit", link=name, tenant=tenant.get(), sent_at=request.get("sent_at"), **seen)
        is_first = sum(one["link"] == name for one in out.effects("visit")) == 1
        if how == "sleep":
            self.ckpt.sleep("nap", 0.1)
        elif how == "replace":
            members = (tasks.visit.si(name=f"{name} {way}", how=way) for way in ("retry", "sleep"))
            return self.replace(celery.group(members))
        elif how == "child":
            tasks.visit.apply_async(kwargs={"name": f"{name}'s child"}, headers=request.headers)
        elif how == "die" or (is_first and how in ("crash", "crash, then retry")):
            os.kill(os.getpid(), signal.SIGKILL)
        elif (is_first and how == "retry") or (how == "crash, then retry" and not request.retries):
            raise self.retry(countdown=0.1)
        elif is_first and how in ("fail", "ignore", "reject", "requeue"):
            raise {"fail": ValueError(), "ignore": Ignore(), "reject": Reject(), "requeue": Reject(requeue=True)}[how]
        return name

    def visit_errback(request, error, traceback, name):
        out.record("visit", link=name, tenant=tenant.get(), of_request=request.get("tenant"))

    task("visit", visit)
    task("fragile_visit", visit, ckpt_max_crashes=1)
    task("plain_visit", visit, base=app.Task)
    tasks.visit_errback = app.task(visit_errback, name="tests.visit_errback", shared=False, lazy=False)

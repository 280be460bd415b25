"""Tasks with the habits of stock Celery apps: hooks, sends from a body, and bases that override `apply_async`."""

import os
import signal
import time

import celery
from celery.contrib.abortable import AbortableTask
from celery_once import QueueOnce
from celery_singleton import Singleton

from celery_ckpt import CheckpointTask, chain, group
from tests.support.tenant_tasks import as_tenant, tenant

HOOKS = ("before_start", "on_success", "on_failure", "on_retry", "after_return")
REQUEST = ("id", "parent_id", "root_id", "replaced_task_nesting", "group", "group_index", "retries", "called_directly")


def add_habit_tasks(app, task, tasks, out):
    def hook(which):
        def heard(self, *_):
            out.record("hook", hook=which, **_who(self))

        return heard

    def observed(self, *inputs, name, case, does=None, canvas=None):
        request = {field: self.request.get(field) for field in REQUEST}
        request |= {"chord": bool(self.request.chord), "chain": bool(self.request.chain)}
        request |= {"headers": self.request.get("label"), "queue": self.request.delivery_info["routing_key"]}
        out.record("hook", hook="body", inputs=inputs, request=request, **_who(self))
        if does == "fail":
            raise ValueError(name)
        if does == "retry" and not self.request.retries:
            raise self.retry(countdown=0)
        if canvas is not None:
            return self.replace(celery.signature(canvas, app=app))
        return {name: inputs} if inputs else name

    def told(request, error, traceback, *, name, case):
        out.record("told", who=name, case=case, error=type(error).__name__)

    def send_runs(self, names, die=False):
        runs = [chain(tasks.work.s([], name)).delay() for name in names]
        runs.append(group(tasks.node.s(name=f"member {name}") for name in names).delay())
        if die and out.take("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        return [run.id for run in runs]

    def send_for_tenants(self):
        for name in (out.folder / "tenants").read_text().split():
            with as_tenant(name):
                chain(tasks.note_tenant.s()).delay()

    def note_tenant(self):
        out.record("sent for", tenant=tenant.get())

    def add_members(self, names):
        for name in names:
            self.add_to_chord(tasks.node.s(name=name))
        return "adder"

    def start_others(self, many):
        return celery.group(tasks.count.s(1), tasks.count.s(2)).delay() if many else chain(tasks.count.s(1)).delay()

    def report(self, *_):
        self.update_state(state="PROGRESS", meta={"done": 3})
        while not self.is_aborted():
            time.sleep(0.02)
        return self.is_aborted()

    def describe_message(self, *_):
        seen = {name: self.request.get(name) for name in ("signed", "parent_id", "root_id")}
        seen |= {"queue": self.request.delivery_info["routing_key"], "group": self.request.properties.get("GroupId")}
        out.record("message", **seen)
        return seen

    def approved(self):
        self.ckpt.wait_for("yes")
        self.update_state(state="PROGRESS")
        out.wait_for("finish")

    def await_a_run(self):
        run = chain(tasks.count.s(1)).delay()
        out.record("sent", run=run.id)
        out.wait_for("look")
        return app.AsyncResult(run.id).get(timeout=30)

    def mail(self, to, gate=None):
        out.record("mail", to=to)
        if gate:
            out.wait_for(gate)
        return to

    class Signing(celery.Task):
        def apply_async(self, args=None, kwargs=None, **options):
            out.record("apply_async")
            options["headers"] = {**(options.get("headers") or {}), "signed": tenant.get()}
            if out.take("kill in apply_async"):
                os.kill(os.getpid(), signal.SIGKILL)
            return super().apply_async(args, kwargs, **options | {"queue": "signed"})

    def base(*bases):
        return type("Mixed", bases, {})

    hooks = type("Hooks", (celery.Task,), {name: hook(name) for name in HOOKS})
    task("stock_observed", observed, base=hooks)
    task("observed", observed, base=base(CheckpointTask, hooks))
    tasks.told = app.task(told, name="tests.told", shared=False, lazy=False)
    for function in (send_runs, send_for_tenants, note_tenant, add_members, start_others, describe_message, approved):
        task(function.__name__, function)
    task("await_a_run", await_a_run)
    task("abortable", report, base=base(AbortableTask, CheckpointTask))
    called = {"ckpt_call_apply_async": True}
    task("signed", describe_message, base=base(CheckpointTask, Signing), **called)
    if url := app.conf.get("test_locks"):
        app.conf.ONCE = {"backend": "celery_once.backends.Redis", "settings": {"url": url}}
        app.conf.singleton_backend_url = url
        task("once", mail, base=base(QueueOnce, CheckpointTask), **called)
        task("singleton", mail, base=base(CheckpointTask, Singleton), **called)


def _who(task):
    return {"who": task.request.kwargs["name"], "case": task.request.kwargs["case"]}

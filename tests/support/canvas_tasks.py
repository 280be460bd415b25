"""Tasks for the tests of groups, chords, callbacks and replacements."""

import os
import signal
from dataclasses import dataclass
from decimal import Decimal

import celery
from kombu.utils.json import register_type
from pydantic import BaseModel


class Invoice(BaseModel):
    amount: Decimal


@dataclass
class Account:
    number: str


register_type(Account, "account", lambda account: account.number, Account)


def add_canvas_tasks(app, task, tasks, out):
    def node(self, *inputs, name, case=None, gate=None, fail_until=None):
        """Its result shows all that it was given."""
        out.record(name, inputs=inputs, case=case, task=self.name, id=self.request.id)
        if gate:
            out.wait_for(gate)
        if fail_until and not out.is_set(fail_until):
            raise ValueError(f"{name} failed")
        return {name: inputs} if inputs else name

    def become(self, *inputs, canvas):
        out.record("become")
        return self.replace(celery.signature(canvas, app=app))

    def count_down(self, number):
        return self.replace(tasks.count_down.s(number - 1)) if number else "lift-off"

    def keyed(self, *items):
        out.record("keyed", key=self.ckpt.key)
        return sum(items)

    def describe(self, *inputs):
        request = self.request
        seen = {
            "queue": request.delivery_info["routing_key"],
            "priority": request.delivery_info["priority"],
            "limits": request.timelimit,
            "header": request.get("tenant"),
            "stamps": request.stamps,
            "expires": bool(request.expires),
        }
        out.record("describe", seen=seen)
        if not out.is_set("fixed"):
            raise ValueError("not yet")
        return seen

    def double(invoice: Invoice) -> Invoice:
        return Invoice(amount=invoice.amount * 2)

    def errback(request, error, traceback, name="errback"):
        out.record(name, error=str(error), id=request.id)
        if name == "deadly":
            os.kill(os.getpid(), signal.SIGKILL)

    def join_late(self):
        if not self.request.retries:
            raise self.retry(countdown=0)
        self.add_to_chord(tasks.node.s(name="lone added"))

    for function in (node, become, count_down, keyed, describe, join_late):
        task(function.__name__, function)
    task("stock_node", node, base=app.Task)
    task("stock_become", become, base=app.Task)
    unbound = {"shared": False, "lazy": False}
    tasks.double = app.task(double, name="tests.double", base=type(tasks.node).__base__, pydantic=True, **unbound)
    if not app.conf.get("test_without_errback"):
        tasks.errback = app.task(errback, name="tests.errback", **unbound)

"""Tasks for the tests of limits, child runs and undo on real workers."""

import os
import signal
import time

from celery_ckpt import Limit
from tests.support.bank import ask


def add_night_tasks(app, task, out):
    def occupy(self, *arguments, hold=False, throttles=0):
        """Notes when it is inside, and stays there while the test holds it."""
        name = arguments[-1]
        out.record("in", item=name)
        if out.take(f"die in {name}"):
            out.record("out", item=name)
            os.kill(os.getpid(), signal.SIGKILL)
        if hold:
            out.wait_for(f"go {name}")
        for _ in range(throttles):
            self.ckpt.throttle()
            out.record("in", item=name)
        time.sleep(0.01)
        out.record("out", item=name)
        return name

    def transfer(self, bank, invoice):
        def call(key):
            answer = ask(bank, {"key": key, "invoice": invoice})
            out.record("transfer", invoice=invoice)
            return answer

        self.ckpt.effect("transfer", call, lookup=lambda key: ask(f"{bank}/{key}"), settle=0.2)
        return invoice

    def reverse(self, invoice, bank):
        return transfer(self, bank, f"back {invoice}")

    task("occupy", occupy)
    task("transfer", transfer)
    task("reverse", reverse)
    if app.conf.get("test_limits"):  # a rate has every worker of the app poll
        task("two_at_once", occupy, ckpt_limits=[Limit(concurrency=2)])
        task("one_by_letter", occupy, ckpt_limits=[Limit(concurrency=1, key=lambda name, **_: name[0])])
        task("one_an_hour", occupy, ckpt_limits=[Limit(rate="1/h")])
        task("ten_a_second", occupy, ckpt_limits=[Limit(rate="10/s", key="bank")])

from collections import Counter
from contextlib import suppress

import pytest
from celery.exceptions import Ignore

from celery_ckpt import Run, RunDamaged, chain
from tests.support.indexes import assert_indexes_agree


class Declined(Exception):
    pass


class Shop:
    """Books and a bank that honour no key, so every call counts. `log` has each, in order."""

    def __init__(self, lab):
        self.lab, self.log, self.keys, self.errors = lab, [], [], []
        self.closed, self.silent, self.stuck = set(), set(), set()

        @lab.task
        def fetch(task, name):
            self.log.append(f"fetch {name}")
            return name

        @lab.task
        def reverse(task, name):
            return task.ckpt.effect("reverse", self._call, ("reverse", name or task.ckpt.effects_of()["post"]))

        @lab.task(ckpt_undo=reverse.s())
        def post(task, name):
            return task.ckpt.effect("post", self._call, ("post", name))

        @lab.task
        def pay(task, name):
            return task.ckpt.effect("pay", self._call, ("pay", name), not_applied=Declined)

        @lab.task
        def approve(task, name):
            if not task.ckpt.wait_for("approval", subject=name):
                raise Ignore()
            return name

        @lab.task
        def report(task, results):
            self.log.append("report")
            return results

        @lab.task
        def fan(task, *_):
            return task.replace(self.replacement())

        @lab.app.task(name="errback", shared=False)
        def errback(request, error, traceback, who):
            self.errors.append((who, type(error).__name__))

        self.fetch, self.post, self.reverse, self.pay, self.approve = fetch, post, reverse, pay, approve
        self.report, self.fan, self.errback = report, fan, errback
        self.replacement = None

    def _call(self, key, what, name):
        if what == "pay" and name in self.closed:
            raise Declined(f"{name} is closed")
        if what == "reverse" and name in self.stuck:
            raise TimeoutError("the books are away")
        self.log.append(f"{what} {name}")
        self.keys.append(key)
        if what == "pay" and name in self.silent:
            raise TimeoutError("no answer")
        return name

    def payout(self, name, **options):
        return chain(self.fetch.si(name), self.post.s(), self.pay.s(), **options)

    def awaited(self, name, **options):
        return chain(self.fetch.si(name), self.approve.s(), self.pay.s(), **options)

    def calls(self, *kinds):
        return [entry for entry in self.log if entry.split()[0] in kinds]

    def names(self, kind):
        return "".join(entry.split()[1] for entry in self.calls(kind))

    def doubled(self):
        return [entry for entry, count in Counter(self.calls("pay")).items() if count > 1]

    def run(self, run_id):
        return Run(run_id, self.lab.app)

    def answer(self, name, value=True, run_id="run"):
        self.run(run_id).signal("approval", value, subject=name)

    def states(self, run_id="run"):
        return {link.name: link.state for link in self.run(run_id).status().links}


@pytest.fixture
def shop(lab):
    yield Shop(lab)
    for run in lab.engine.store.runs(None, 3):
        with suppress(RunDamaged):
            assert_indexes_agree(lab.engine.store, run.id)

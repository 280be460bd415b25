from collections import Counter

import pytest
from celery import group


class Payroll:
    """A file of payees, and a bank that honours no key: every call is a payment."""

    def __init__(self, lab):
        self.lab, self.payees, self.calls, self.closed = lab, [], [], set()
        self.shape = lambda payees: group(self.pay.s(payee) for payee in payees)

        @lab.task
        def read(task):
            return self.payees

        @lab.task
        def fetch(task, payee):
            return payee

        @lab.task
        def pay(task, payee, *_):
            if payee in self.closed:
                raise ValueError(f"{payee} is closed")
            return task.ckpt.effect(f"transfer:{payee}", self.transfer, (payee,))

        @lab.task
        def fan(task, payees):
            return task.replace(self.shape(payees))

        self.read, self.fetch, self.pay, self.fan = read, fetch, pay, fan

    def transfer(self, key, payee):
        self.calls.append((key, payee))
        return payee

    def start(self, payees, *more):
        self.payees = list(payees)
        return self.lab.start(self.read.s(), self.fan.s(), *more)

    def edit(self, payees):
        self.payees = list(payees)
        self.lab.surviving(lambda: self.lab.run.rewind("read"))
        return self.lab.run

    @property
    def paid(self):
        return "".join(sorted(payee for _, payee in self.calls))

    def doubled(self):
        return [payee for payee, count in Counter(payee for _, payee in self.calls).items() if count > 1]

    def parked(self):
        return [link.name for link in self.lab.run.status().links if link.state == "PARKED"]


@pytest.fixture
def payroll(lab):
    return Payroll(lab)

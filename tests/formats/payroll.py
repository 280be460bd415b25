"""A second app whose runs are kept in each format: fan-outs, doubts, errbacks and messages, stopped halfway.

It may gain tasks and runs, but those it has must stay as they are.
"""

from types import SimpleNamespace

from celery import group

from celery_ckpt import Run, chain
from celery_ckpt.engine import outbox

CONF = {"ckpt_namespace": "payroll"}


def deploy(lab, *, fixed):
    """Its `paid` lists the key and the payee of each call to the bank. `payees` is the file that `read` reads."""
    world = SimpleNamespace(paid=[], refunds=[], payees=["B", "C", "D"], down=set() if fixed else {"C"})

    def transfer(key, payee):
        world.paid.append((key, payee))
        return payee

    @lab.task
    def read(self):
        if "file" in world.down:
            raise OSError("the file is missing")
        return world.payees

    @lab.task
    def pay(self, payee):
        if payee in world.down:
            raise ValueError("the account is closed")
        return self.ckpt.effect(f"transfer:{payee}", transfer, (payee,))

    @lab.task
    def pay_all(self, payees):
        return self.replace(group(pay.s(payee) for payee in payees))

    @lab.task
    def wait(self):
        return self.ckpt.wait_for("go")

    @lab.task(bind=False)
    def refund(request, error, traceback):
        world.refunds.append(str(error))

    @lab.task
    def receipt(self):
        transfer(self.ckpt.key, "receipt")
        return object()

    @lab.task
    def guarded(self):
        return bool(self.request.delivery_info.get("redelivered"))

    vars(world).update({task.name: task for task in (read, pay, pay_all, wait, refund, receipt, guarded)})
    return world


def play(lab):
    world = deploy(lab, fixed=False)
    payroll = (world.read.s(), world.pay_all.s())
    lab.start(*payroll, run_id="member failed")
    lab.start(chain(group(world.pay.si("C"), world.wait.si())).on_error(world.refund.s()), run_id="refunded")
    world.down = set()
    lab.start(*payroll, run_id="paid")
    lab.start(*payroll, run_id="rewound")
    world.down = {"file"}
    lab.run.rewind("read")
    world.down = set()
    lab.crash_at("after_work", "transfer:C")
    lab.start(*payroll, run_id="in doubt")
    lab.start(world.receipt.s(), run_id="result lost")
    lab.crash_at("after_body")
    lab.abandon(world.guarded.s(), run_id="crashed")
    lab.run = Run("crashed", lab.app)
    lab.crash()
    return world


def send(lab, world):
    """Leave in the broker the members of a replacement, and a lone task."""
    run = chain(world.pay_all.s(["B", "C"])).apply_async(run_id="members in flight")
    seen = lab.engine.store.read(run.id)
    world.pay_all.apply_link(lab.engine, outbox.ticket_for(lab.engine, run.id, seen.links[0], seen.now), {})
    world.pay.apply_async(("E",), task_id="lone in flight", headers={"tenant": "acme"})

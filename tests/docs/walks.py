"""For each page, a function that runs its samples as a reader would, and checks what the page says of them."""

import os
from contextlib import closing
from contextvars import ContextVar
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace as Stub
from unittest import mock

import pytest
import sqlalchemy as sa
from celery import signals

from celery_ckpt import CheckpointTask, Run, chain, group
from celery_ckpt.ops import transfer
from celery_ckpt.ops.queries import Filter
from celery_ckpt.signals import run_overdue, run_state_changed
from celery_ckpt.testing.sandbox import Sandbox
from tests.docs.stand_ins import Bank, Books

HOUR = timedelta(hours=1)
INVOICES = [{"id": number, "iban": "XX00", "amount": 10 * number} for number in (1, 2)]


def quickstart(page):
    bank = Bank()
    page.run("Celery(")
    page.run("def pay", bank=bank)
    page.task("match", lambda statement: INVOICES)
    page.task("post", list)
    page.run("run_id=", path="statement.sta")
    page.run("run_id=")
    assert bank.paid == [[invoice] for invoice in INVOICES]


def moving(page):
    for name in ("read", "match", "audit"):
        page.task(name, str.upper)
    posted = []
    page.task("post", posted.append)
    page.run("chain(read", path="a")
    assert posted == [["A", "A"]]
    page.task("pay", lambda invoice: invoice["amount"])
    page.run("def pay_all")
    assert chain(page.pay_all.s(INVOICES)).delay().get() == [10, 20]


def sending(page):
    paid, invoices = [], [7, 8]
    page.task("pay", paid.append), page.task("mail", str)
    page.run("def pay_all", unpaid=lambda day: invoices)
    run = chain(page.pay_all.s("2026-12-24")).delay()
    invoices.append(9)
    run.rewind("pay_all")
    assert (paid, [child.status().parent_run for child in run.children]) == ([7, 8, 9], [run.id] * 3)


def overrides(page):
    page.run("class Audited", audit=Stub(note=(noted := []).append))
    assert chain(page.pay.s(1), page.pay.s()).delay().get() == 1
    assert noted == [page.pay.name] * 2


def schedules(page):
    days = []
    page.task("read", days.append), page.task("post", str)
    page.run("def start_night")
    page.run("beat_schedule")
    for _ in range(2):
        page.app.tasks[page.app.conf.beat_schedule["night"]["task"]].delay()
    assert len(days) == 1

    pages = []
    failing = page.task("fail", lambda: 1 / 0)
    page.run("deadline=six", pager=Stub(send=pages.append), datetime=lambda *_, tzinfo: datetime.now(tzinfo) + HOUR)
    try:
        with _sandbox(page) as sandbox:
            late = sandbox.run(chain(failing.s(), deadline=page.six))
            sandbox.advance(2 * HOUR)
            assert late.run.status().overdue
    finally:
        run_overdue.disconnect(page.warn)
    assert [text.split()[0] for text in pages] == [late.run.id]


def limits(page):
    bank = Bank()
    bank.balance = len
    page.run("def pay", bank=bank)
    page.run("def export", write_export=lambda tenant, day: tenant)
    page.run("def balances")
    assert (page.export.delay("acme", 1).get(), page.balances.delay("a", "bc").get()) == ("acme", [1, 2])
    page.task("fetch", lambda merchant: INVOICES[0])
    page.run("exclusive=", merchant=7)
    assert (bank.paid, page["run"].status().exclusive) == ([[1]], "merchant:7")


def undo(page):
    books, declines = Books(), [True]

    def post_journal(connection, amount):
        books.post(connection, amount)
        return amount

    page.task("pay", lambda payout: 1 / 0 if declines.pop() else "paid")
    reverse_journal = lambda connection, amount: books.post(connection, -amount)  # noqa: E731
    page.run("def reverse", payout=5, engine=books.engine, post_journal=post_journal, reverse_journal=reverse_journal)
    assert (page["run"].state, books.posted) == ("UNDONE", [5, -5])
    declines.append(False)
    page.run("run.redo")
    assert (page["run"].get(), books.posted) == ("paid", [5, -5, 5])


def approvals(page):
    asked, payout = [], {"amount": 500}
    page.run("def approve", LIMIT=100, mail=Stub(ask_for_approval=lambda key, payout: asked.append(payout)))
    approved, rejected = (chain(page.approve.s(payout)).delay() for _ in range(2))
    assert approved.status().links[0].awaits.subject == payout
    page.run("against the contract", run=approved, payout=payout)
    rejected.signal("approval", False, subject=payout)
    assert (approved.get(), rejected.state, asked) == (payout, "IGNORED", [payout, payout])
    both = group(page.approve.s(payout), page.approve.s(payout)).delay()
    page.run("link=", run=both)
    assert (page.outcome.delivered_to, both.progress().waiting) == (("approve#2",), 1)


def boundaries(page):
    bank, books = Bank(), Books()
    rates = Stub(latest={"EUR": 2}.pop)  # it answers once
    page.run("def settle", bank=bank, rates=rates, post_journal=books.post, engine=books.engine)
    read, match = page.task("read", lambda: {"currency": "EUR"}), page.task("match", lambda statement: INVOICES)
    bank.loses = "reply"
    run = chain(read.s(), match.s(), page.settle.s()).delay()
    run.resume()
    assert (run.get(), books.posted, bank.paid) == ([60], [60], [[60]])


def long_loops(page):
    page.run("def match", ledger=Stub(match=lambda entry: 1))
    assert chain(page.match.s(INVOICES)).delay().get() == {"matched": 2}
    bank = Bank()
    page.run("def pay_due", bank=bank, invoices=Stub(due=lambda day, after, limit: INVOICES[after : after + 1]))
    chain(page.pay_due.s("2026-12-24")).delay().get()
    assert bank.paid == [[1, 10], [2, 20]]


def pay_once(page):
    bank = Bank()
    page.run("def pay", bank=bank)
    for lost in ("request", "reply"):
        bank.transfers, bank.loses = {}, lost
        run = chain(page.pay.s(INVOICES[0])).delay()
        page.run("run.resolve", run=run)
        assert [run.get()] == bank.paid == [["XX00", 10]]
    page.run("run.rewind")
    assert bank.paid == [["XX00", 10]] * 2

    books, metadata = Books(), sa.MetaData()
    page.run("def post_journal", journals=books.journals, engine=books.engine)
    chain(page.post.s([{"id": 1}, {"id": 2}])).delay().rewind("post")
    page.run("atomic_table", Base=Stub(metadata=metadata))
    assert (books.posted, list(metadata.tables)) == ([1, 2], ["ckpt_pending_runs", "ckpt_atomic_records"])


def fan_out(page):
    closed = {42}
    page.task("pay", lambda number: 1 / (number not in closed))
    page.run("def report", invoices=range(100))
    assert page["run"].get() == ["pay#43"]
    closed.clear()
    page.run("tolerated=True")
    assert page["run"].get() == []

    closed.add(2)
    page.task("post", int)
    page.run("def settlement", merchants=[1, 2])
    paid, failed = page.night.get()
    assert (paid, failed.link, Run("settle:2", page.app).state) == (1, "settle:2", "UNDONE")

    bank, invoices = Bank(), INVOICES[1:]
    page.task("read", lambda path: invoices)

    @page.app.task(base=CheckpointTask, bind=True, shared=False)
    def pay(self, invoice):
        return self.ckpt.effect("transfer", bank.transfer, (invoice["id"],))

    page.run("def pay_all", pay=pay, path="invoices.csv")
    invoices = INVOICES
    page.run("run.rewind")
    assert bank.paid == [[2], [1]]


def tenants(page):
    current = ContextVar("tenant")
    page.run("def add_tenant", current_tenant=current)
    try:
        current.set("acme")
        page.add_tenant(headers := {})
        current.set("globex")
        page.enter_tenant(Stub(request=headers))
        assert current.get() == "acme"
    finally:
        signals.before_task_publish.disconnect(page.add_tenant)
        signals.task_prerun.disconnect(page.enter_tenant)


def deploys(page):
    page.run("def to_cents")
    assert page.read.ckpt_migrations[1]({"amount": 0.42}) == {"cents": 42}
    match, pay = page.task("match", lambda statement: 1), page.task("pay", lambda amount: "paid")
    page.task("audit", lambda amount: amount)
    with mock.patch.object(match, "run", side_effect=OSError):
        run = chain(page.read.s("statement.sta"), match.s(), pay.s()).delay()
    page.run("run.replan", run=run, path="statement.sta")
    run.resume()
    assert (run.get(), [link.name for link in run.status().links]) == ("paid", ["read", "match", "audit", "pay"])

    page.run("ckpt_inputs")
    Path("statement.sta").write_text("as sent")
    run = chain(page.read.s("statement.sta"), page.task("fail", lambda statement: 1 / 0).s()).delay()
    Path("statement.sta").write_text("corrected")
    run.resume()
    assert run.state == "PARKED"

    page.run("ckpt_ttl")
    assert chain(page.login.s(), page.pay.s()).delay().state == "SUCCESS"


def storage(page):
    with mock.patch.dict(os.environ, CKPT_KEY="0123456789abcdef" * 2):
        page.run("ckpt_encryption_keys", os=os)
    assert chain(page.task("echo", str).s("a secret")).delay().get() == "a secret"


def fusing(page):
    for name in ("parse", "validate", "enrich"):
        page.task(name, str.upper)
    page.run("fuse=True", path="a")
    assert page.imported.get() == "A"


def runbook(page):
    page.run("worker_task_log_format")
    pages = []
    page.run("def page_someone", pager=Stub(send=pages.append))
    try:
        # With no result for the link before it, a link parks.
        first, second = page.task("first", str), page.task("second", str)
        with _sandbox(page) as sandbox:
            sandbox.run(chain(first.s(), second.s()), run_id="recon", start_at="second")
    finally:
        run_state_changed.disconnect(page.page_someone)
    assert pages == ["recon needs a decision"]


def testing(page):
    for words in ("def payout", "def test_pay_by_itself", "restore("):
        page.run(words)
    waiting = page.payout([5000]).delay()
    Path("waiting.jsonl").write_text(
        "".join(transfer.export_runs(page.app, [waiting.id], Filter(), complain=pytest.fail))
    )
    for test in page.tests():
        with _sandbox(page) as sandbox:
            test(sandbox)


def _sandbox(page):
    return closing(Sandbox(page.app))

"""The mark of a store that has gone back, and what runs do under it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from celery import group

from celery_ckpt import Run, RunParked, UnknownRun, chain
from celery_ckpt.appdb.alchemy import AlchemyDatabase
from celery_ckpt.boundaries.journal import Journal
from celery_ckpt.canvas.submit import Prepared
from celery_ckpt.engine import faults
from celery_ckpt.worker import lone
from tests.support.dashboard import client_of, get
from tests.support.kinds import on_each_store
from tests.support.lab import Lab, cli
from tests.support.money_tasks import post
from tests.support.site import result
from tests.support.waiting import until


@pytest.fixture
def bank(lab):
    class Bank:
        def __init__(self):
            self.calls, self.lookups = [], []

            @lab.task
            def pay(task, payee, how="neither", settle=0):
                options = {"lookup": self.find if how == "lookup" else None, "idempotent": how == "keys"}
                return task.ckpt.effect("transfer", self.transfer, (payee,), settle=settle, **options)

            self.pay, self.gate = pay, lab.task(lambda task: task.ckpt.wait_for("go"), name="gate")

        def transfer(self, key, payee):
            self.calls.append((key, payee))
            return payee

        def find(self, key):
            self.lookups.append(key)
            return dict(self.calls).get(key)

        @property
        def paid(self):
            return "".join(sorted(payee for _, payee in self.calls))

    return Bank()


def mark(lab):
    at = lab.cli("db", "restored", "--json")["restored_at"]
    until(lambda: lab.engine.store.backend.now() > lab.engine.store.backend.restore_mark().at)
    return at


def go_back(lab, exported):
    """Put the store's runs back as they were exported."""
    for run in lab.engine.store.runs(None, 100):
        lab.engine.store.erase(run.id)
    lab.cli("import", "-", input=exported)


@on_each_store
def test_what_was_paid_in_the_lost_time_is_found_repeated_under_its_key_or_parked(lab, bank, make_books):
    books = make_books("sqlite")
    book = lab.task(lambda self: self.ckpt.atomic("post", post, ("J",), using=books.engine), name="book")
    members = [bank.pay.si(*one).set(ckpt_name=one[0]) for one in (("A", "lookup"), ("B", "keys"), ("C", "neither"))]
    run = lab.start(bank.gate.s(), group(*members, book.si()))
    backup = lab.cli("export")
    run.signal("go")
    go_back(lab, backup)
    marked_at = mark(lab)
    run.signal("go")
    assert [link.state for link in run.status().links[1:]] == ["SUCCESS", "SUCCESS", "PARKED", "SUCCESS"]
    assert (bank.paid, len(dict(bank.calls)), books.entries()) == ("ABBC", 3, ["J"])
    doubt = lab.link("C").doubt
    assert (doubt.since.isoformat(), dict(bank.calls)[doubt.key]) == (marked_at, "C")
    with pytest.raises(RunParked, match="The store has gone back"):
        run.get()
    # Lifting the mark settles no doubt.
    lab.cli("db", "restored", "--clear", "--yes")
    run.resume()
    run.resolve("C", "transfer", happened=True, value="C")
    assert (run.get(), bank.paid) == (["A", "B", "C", "posted J"], "ABBC")


@on_each_store
def test_a_run_that_was_lost_whole_asks_first_and_new_work_is_not_held_up(lab, bank):
    backup = lab.cli("export")
    lab.start(bank.pay.s("A", "lookup"))
    go_back(lab, backup)
    mark(lab)
    assert lab.start(bank.pay.s("A", "lookup"), bank.pay.si("B", "lookup", 60), bank.pay.si("C")).get() == "C"
    assert (bank.paid, len(bank.lookups)) == ("ABC", 2)


def test_nothing_found_permits_a_call_only_after_settle_from_the_mark(lab, bank):
    run = lab.start(bank.gate.s(), bank.pay.si("A", "lookup", 60))
    mark(lab)
    run.signal("go")
    assert (run.state, bank.paid) == ("WAITING", "")
    assert (lab.link("pay").due_at - lab.link("pay").doubt.since).total_seconds() == pytest.approx(60)


@on_each_store
def test_an_answer_stands_until_the_next_mark(lab, bank):
    careful = lab.task(lambda self, _: bank.transfer(None, "P"), name="careful", ckpt_on_crash="park")
    run = lab.start(bank.gate.s(), bank.pay.si("A"), careful.s())
    mark(lab)
    run.signal("go")
    run.cancel()
    run.resolve("pay", "transfer", happened=False)
    mark(lab)
    run.resume()
    assert (run.state, bank.paid) == ("PARKED", "")
    run.resolve("pay", "transfer", happened=False)
    assert (lab.link("careful").parked_by, bank.paid) == ("crash", "A")
    assert not run.resume().changed
    run.rerun("careful", attempt=1)
    assert (run.state, bank.paid) == ("SUCCESS", "AP")


def test_a_run_that_had_finished_is_not_covered_by_a_rewind(lab, payroll):
    payroll.start("B")
    mark(lab)
    assert (payroll.edit("AB").state, payroll.paid) == ("SUCCESS", "AB")


@on_each_store
def test_clearing_for_one_run_and_for_all(lab, bank):
    runs = {name: lab.start(bank.gate.s(), bank.pay.si(name), run_id=name) for name in "ABC"}
    mark(lab)
    lab.cli("db", "restored", "A", code=2)
    lab.cli("db", "restored", "--clear", "A", code=1)
    lab.cli("db", "restored", "--clear", "B", "typo", "--yes", code=3)
    assert lab.cli("db", "restored", "--clear", "A", "--yes", "--json")["cleared"] == ["A"]
    assert [lab.cli("show", name, "--json")["restored_at"] is None for name in "AB"] == [True, False]
    runs["A"].signal("go"), runs["B"].signal("go")
    assert lab.cli("db", "restored", "--clear", "--yes", "--json")["restored_at"] is None
    runs["C"].signal("go")
    assert ([run.state for run in runs.values()], bank.paid) == (["SUCCESS", "PARKED", "SUCCESS"], "AC")
    assert "cleared" in [entry.action for entry in runs["A"].history()]


@on_each_store
def test_check_the_metrics_and_the_dashboard_show_the_mark(lab):
    def shown():
        [gauge] = [one["value"] for one in lab.cli("metrics", "--json") if one["name"] == "celery_ckpt_store_restored"]
        return [gauge, "marked as restored" in lab.cli("check"), "marked as restored" in get(client_of(lab), "/")]

    assert shown() == [0, False, False]
    marked_at = mark(lab)
    assert (shown(), lab.cli("check", "--json")["restored_at"]) == ([1, True, True], marked_at)
    lab.cli("db", "restored", "--clear", "--yes")
    assert shown() == [0, False, False]


def test_the_mark_moves_with_an_export_and_stays_in_its_namespace(lab, bank, tmp_path, request):
    lab.start(bank.gate.s(), bank.pay.si("A"))
    mark(lab)
    other = Lab({"ckpt_store_url": lab.app.conf.ckpt_store_url, "ckpt_namespace": "other"})
    request.addfinalizer(other.close)
    assert other.cli("check", "--json")["restored_at"] is None
    exported = lab.cli("export")
    lab.engine.store.close()
    lab.app.conf.ckpt_store_url = f"sqlite:///{tmp_path / 'new.db'}"
    lab.cli("import", "-", "--dry-run", input=exported)
    assert lab.cli("check", "--json")["restored_at"] is None
    lab.cli("import", "-", input=exported)
    Run("run", lab.app).signal("go")
    assert (lab.run.state, bank.paid) == ("PARKED", "")


@on_each_store
@pytest.mark.parametrize("lost", ["nothing", "commit", "intent", "result", "run"])
def test_a_worker_notices_the_loss_of_a_write_after_its_last_pulse(lab, bank, lost, caplog):
    engine, backups = lab.engine, {"run": lab.cli("export")}
    engine.restore_watch.open()

    def transfer(key):
        backups["result"] = lab.cli("export")

    @lab.task
    def watched(self):
        backups["intent"] = lab.cli("export")
        self.ckpt.effect("transfer", transfer)
        backups["commit"] = lab.cli("export")
        if lost in ("intent", "result"):  # and the attempt goes on, in a store that still has its claim
            go_back(lab, backups[lost])
            engine.restore_watch.beat(engine.store)

    lab.start(bank.pay.s("A"), run_id="pruned", retention=0)
    lab.cli("prune")
    lab.start(watched.s())
    if lost in ("commit", "run"):
        go_back(lab, backups[lost])
    engine.restore_watch.beat(engine.store)
    assert engine.store.backend.restore_mark().is_set == ("has gone back" in caplog.text) == (lost != "nothing")


@on_each_store
def test_a_loss_that_was_marked_and_cleared_is_not_marked_again(lab):
    store = lab.engine.store
    lost_at = store.backend.now()
    assert store.mark_restored("one worker", lost_at)
    lab.cli("db", "restored", "--clear", "--yes")
    assert not store.mark_restored("a slower worker", lost_at)
    assert store.mark_restored("a worker, after another loss", store.backend.restore_mark().at + 1)


@on_each_store
@pytest.mark.parametrize("named", [False, True])
def test_a_list_that_the_store_may_have_lost_hands_out_no_keys_by_position(lab, payroll, bank, named):
    def member(payee):
        return bank.pay.si(payee, "lookup").set(ckpt_name=payee if named else None)

    payroll.shape, payroll.payees = lambda payees: group(map(member, payees)), list("BC")
    run = lab.start(bank.gate.s(), payroll.read.si(), payroll.fan.s())
    backup = lab.cli("export")
    run.signal("go")
    for payees in ("ABC", "BC"):
        go_back(lab, backup), mark(lab)
        payroll.payees = list(payees)
        run.signal("go")
        assert (run.state, bank.paid) == (("SUCCESS", "ABC") if named else ("PARKED", "BC"))
    if not named:
        assert "before the store went back" in lab.cli("show", "run")
        run.rerun("fan/pay", attempt=1), run.rerun(all=True)
    assert (run.get(), bank.paid) == (list("BC"), "ABC" if named else "BC")


def test_a_block_whose_key_was_taken_in_the_lost_time_is_in_doubt_if_its_database_cannot_be_asked(
    lab, bank, make_books, monkeypatch
):
    books = make_books("sqlite")

    @lab.task
    def settle(self):
        with suppress(sa.exc.DBAPIError):
            return self.ckpt.atomic("post", post, ("journal",), using=books.engine)
        return self.ckpt.effect("voucher", bank.transfer, ("V",), idempotent=True)

    run = lab.start(bank.gate.si(), settle.si())
    exported = lab.cli("export", "run")
    run.signal("go")
    go_back(lab, exported)
    mark(lab)
    monkeypatch.setattr(AlchemyDatabase, "find", lambda *_: 1 / 0)
    run.signal("go")
    assert (run.state, lab.link("settle").doubt.effect, bank.paid) == ("PARKED", "post", "")
    monkeypatch.undo()
    run.resume()
    assert (run.get(), books.entries(), bank.paid) == ("posted journal", ["journal"], "")


@on_each_store
@pytest.mark.parametrize("then", ["wait", "end", "step"])
def test_an_attempt_whose_writes_were_lost_records_no_more(lab, bank, then):
    copies = []

    def lose_writes(point, *_):
        if point == "after_claim" and not copies:
            copies.append(lab.cli("export", "run"))
        elif point == ("after_intent" if then == "wait" else "after_record") and len(copies) == 1:
            go_back(lab, copies[0])
            copies.append(mark(lab))

    @lab.task
    def settle(self):
        if then == "wait":
            return self.ckpt.wait_for("go")
        receipt = self.ckpt.effect("transfer", bank.transfer, ("A",), lookup=bank.find)
        return self.ckpt.step("note", str, (receipt,)) if then == "step" else receipt

    faults.hooks.append(lose_writes)
    try:
        run = lab.start(settle.s())
    finally:
        faults.hooks.remove(lose_writes)
    assert lab.link().state == "STARTED"
    lab.crash()
    run.signal("go", "A")
    assert (run.get(), lab.link().attempts) == ("A", 2)
    if then != "wait":
        run.rewind("settle")
        assert (run.get(), bank.paid) == ("A", "A")


def test_a_lone_task_whose_run_is_lost_while_a_copy_looks_for_it_gets_it_again(lab, bank, monkeypatch):
    def store_run():
        return lone.create_lone_run(lab.engine, bank.pay, ("A",), {}, {"id": "run"}, "delivery")

    def lose_first(run_id):
        monkeypatch.undo()
        lab.engine.store.erase(run_id)
        return lab.engine.store.run_record(run_id)

    first = store_run()
    monkeypatch.setattr(lab.engine.store, "run_record", lose_first)
    assert (store_run(), lab.link().state) == (first, "QUEUED")


@on_each_store
@pytest.mark.parametrize("frozen", ["in the call", "before the fallback"])
def test_an_attempt_that_the_store_goes_back_to_does_not_hide_a_later_ones_payment(lab, bank, frozen):
    attempts = []

    def taken_over_and_restored():
        backup = lab.cli("export")
        lab.crash()
        lab.engine.publisher.run_eagerly("run")
        go_back(lab, backup)
        mark(lab)

    def transfer(key):
        if len(attempts) > 1:
            return bank.transfer(key, "A")
        if frozen == "in the call":
            ThreadPoolExecutor().submit(taken_over_and_restored).result()
        raise PermissionError

    @lab.task
    def pay(self):
        attempts.append(self.request.id)
        try:
            return self.ckpt.effect("transfer", transfer, lookup=bank.find, settle=0, not_applied=PermissionError)
        except PermissionError:
            if frozen == "before the fallback":
                ThreadPoolExecutor().submit(taken_over_and_restored).result()
            return self.ckpt.effect("voucher", bank.transfer, ("V",), lookup=bank.find, settle=0)

    assert (lab.start(pay.s()).get(), bank.paid, len(attempts)) == ("A", "A", 3)


@pytest.mark.parametrize("store", ["sqlite", "postgres", "redis"])
def test_a_worker_that_thaws_on_a_store_that_went_back_to_its_intent_does_not_pay_again(make_site, make_bank, store):
    site, bank = make_site(store), make_bank()
    operator = SimpleNamespace(engine=site.engine, cli=partial(cli, site.app))
    site.out.set("freeze after_intent pay_one pay:one")
    frozen = site.worker()
    run = chain(site.tasks.pay_one.s(bank.url, "one")).delay()
    until(lambda: site.out.effects("frozen"))
    backup = operator.cli("export")
    successor = site.worker()
    paid = result(run)
    successor.kill()
    go_back(operator, backup)
    mark(operator)
    frozen.kill("SIGCONT")
    assert (result(run), bank.paid()) == (paid, {"one": 1})


def test_a_lone_task_whose_run_is_lost_before_it_reads_its_canvas_raises_nothing(lab):
    attempt = SimpleNamespace(engine=lab.engine, run_id="lost")
    assert lone.canvas_of(attempt, "delivery") == {}


@on_each_store
@pytest.mark.parametrize("lost", ["before the check", "after the check"])
@pytest.mark.parametrize("as_child", [False, True], ids=["sent by a body", "child"])
def test_a_run_that_is_lost_before_its_link_notes_it_is_sent_again(lab, bank, monkeypatch, as_child, lost):
    copies = []

    def copy_and_store(prepared, *given, store=Prepared._store):
        if prepared.run.id != "run" and not copies:
            copies.append(lab.cli("export", "run"))
        store(prepared, *given)

    def lose_the_run(when):
        if when == lost and len(copies) == 1:
            go_back(lab, copies[0])
            copies.append(mark(lab))

    def check(*given, confirm=Journal.confirm_sent_run):
        lose_the_run("before the check")
        confirm(*given)
        lose_the_run("after the check")

    monkeypatch.setattr(Prepared, "_store", copy_and_store)
    monkeypatch.setattr(Journal, "confirm_sent_run", check)
    payment = bank.pay.si("A", "lookup")
    send = lab.task(lambda _: chain(payment).delay().id, name="send")
    with suppress(UnknownRun):  # eager mode goes on to the lost child, whose message a worker would drop
        lab.start(chain(payment, run_id="child") if as_child else send.s())
    run = Run("run", lab.app)
    if lost == "after the check":
        assert lab.link().state == "STARTED"
        lab.crash()
        lab.engine.publisher.run_eagerly("run")
    assert (len(copies), run.state) == (2, "SUCCESS")
    assert (run.get() if as_child else Run(run.get(), lab.app).get(), bank.paid) == ("A", "A")

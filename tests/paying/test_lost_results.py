"""A task that has done its work, and returns what cannot be stored."""

import pytest
from celery import group

from celery_ckpt import Run, UnstorableValue
from tests.support.kinds import on_each_store
from tests.support.money_tasks import post


@pytest.fixture
def charge(lab, payroll):
    return lab.task(lambda self, payee: payroll.transfer(None, payee) and object(), name="charge", ignore_result=True)


@on_each_store
def test_a_lone_task_whose_result_nobody_reads_succeeds(lab, payroll, charge):
    assert charge.apply_async(("A",), task_id="lone").state == "SUCCESS"
    assert Run("lone", lab.app).get() is None
    assert charge.apply_async(("B",), link=payroll.fetch.s()).state == "FAILURE"
    assert charge.apply_async(("C",), ignore_result=False).state == "FAILURE"
    assert isinstance(lab.start(charge.s("D")).result, UnstorableValue)
    lone = {flag: [run["id"] for run in lab.cli("ls", flag, "--json")] for flag in ("--lone", "--no-lone")}
    assert (len(lone["--lone"]), lone["--no-lone"]) == (3, ["run"])


def test_so_does_one_that_is_an_atomic_block(lab, make_books):
    books = make_books("sqlite")
    book = lab.task(
        lambda self: post(self.ckpt.connection, "a") and object(),
        name="book",
        ignore_result=True,
        ckpt_atomic=books.engine,
    )
    assert (book.delay().state, books.entries()) == ("SUCCESS", ["a"])


@on_each_store
@pytest.mark.parametrize("keys", [None, "k" * 32])
def test_only_a_person_who_names_the_run_has_the_work_done_again(lab, payroll, charge, keys):
    lab.app.conf.ckpt_encryption_keys, payroll.closed = keys, {"B"}
    plan = group(charge.s("A"), payroll.pay.s("B"))
    run = lab.start(plan)
    payroll.closed = set()
    [done] = lab.cli("resume", "--state", "FAILURE", "--yes", "--json")
    assert (done["changed"], done["left"], payroll.paid) == (True, ["charge"], "AB")
    assert "Left charge of run: its work is done" in lab.cli("resume", "--no-lone", "--yes")
    lab.start(plan)
    assert (run.state, lab.link("charge").result_lost, payroll.paid) == ("FAILURE", True, "AB")
    assert " skip " in lab.cli("show", "run", "--json")["next"][0]["command"]
    lab.cli("resume", "run")
    run.skip("charge", value="done")
    assert (run.get(), payroll.paid) == (["done", "B"], "AAB")

"""A loop over a query that leaves out what the loop has touched."""

import pytest

from celery_ckpt import RunParked
from tests.support.kinds import on_each_store
from tests.support.lab import Crash


@pytest.fixture
def invoices(lab, payroll):
    class Invoices:
        """Each is marked, and then paid. `stop_at` ends an attempt between the two, once."""

        def __init__(self):
            self.marked, self.stop_at = set(), {}

        def unmarked(self, last=None):
            return [payee for payee in "ABCDE" if payee > (last or "") and payee not in self.marked]

        def start(self, *, as_list=False, marks_last=False, **options):
            @lab.task
            def pay_due(task):
                loop = task.ckpt.iterate("due", self.unmarked() if as_list else self.unmarked, key=str, **options)
                for payee in loop:
                    self.marked |= set() if marks_last else {payee}
                    if payee in self.stop_at:
                        raise self.stop_at.pop(payee)
                    task.ckpt.effect(f"pay:{payee}", payroll.transfer, (payee,), idempotent=True)
                    self.marked.add(payee)
                    loop.state = None if loop.state is None else loop.state + 1
                return loop.state

            run = lab.start(pay_due.s())
            if run.failed():
                run.resume()
            return run

    return Invoices()


@pytest.mark.parametrize("ending", [Crash, ValueError])
@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("every", [1, 2, 100])
@pytest.mark.parametrize("payee", "ADE")
def test_an_item_that_was_begun_is_never_lost_in_silence(lab, payroll, invoices, payee, every, as_list, ending):
    invoices.stop_at[payee] = ending
    run = invoices.start(as_list=as_list, every=every)
    assert (run.state, lab.link().parked_by in ("missing", "changed")) == ("PARKED", True)
    # A later item may have been paid before the loop could know.
    assert payroll.paid.startswith("ABCDE".partition(payee)[0])
    assert "ABCDE".replace(payee, "").startswith(payroll.paid)
    if lab.link().parked_by == "changed":  # the list lacks saved items too, and the advice is to rewind
        run.rewind("pay_due")
    assert f"{payee!r}" in run.status().reason or every > 1


@on_each_store
@pytest.mark.parametrize("way", ["put it back", "by hand", "rewind"])
def test_the_ways_on(lab, payroll, invoices, way):
    invoices.stop_at["C"] = Crash
    run = invoices.start()
    with pytest.raises(RunParked, match="began the item 'C' of 'due'"):
        run.get()
    run.resume()
    assert (lab.link().parked_by, payroll.paid) == ("missing", "AB")
    if way == "put it back":
        invoices.marked.remove("C")
        run.resume()
    else:
        if way == "rewind":  # which does not forget it
            run.rewind("pay_due")
            assert (lab.link().parked_by, payroll.paid) == ("missing", "ABDE")
        payroll.transfer("by hand", "C")
        assert any(" rerun " in step["command"] for step in lab.cli("show", "run", "--json")["next"])
        run.rerun("pay_due", attempt=lab.link().attempts)
    assert (run.state, payroll.paid) == ("SUCCESS", "ABCDE")


@pytest.mark.parametrize("every", [1, 100])
def test_a_loop_that_marks_an_item_last_goes_on_by_itself(lab, payroll, invoices, every):
    lab.crash_at("after_record", "pay:B")
    invoices.stop_at["D"] = ValueError
    assert (invoices.start(marks_last=True, every=every).state, payroll.paid) == ("SUCCESS", "ABCDE")


def test_a_state_that_would_lack_finished_items_parks(lab, invoices):
    lab.crash_at("after_record", "pay:C")
    run = invoices.start(marks_last=True, every=100, state=0)
    assert "state lacks them" in run.status().reason
    invoices.marked.clear()
    run.resume()
    assert run.get() == 5


def test_an_inner_loop_is_watched_too_and_an_encrypted_key_is_not_shown(lab, payroll):
    lab.app.conf.ckpt_encryption_keys, marked = "k" * 32, set()

    @lab.task
    def pay_due(self):
        for day in self.ckpt.iterate("days", "12", key=str):
            due = [day + payee for payee in ("secret", "other") if day + payee not in marked]
            for payee in self.ckpt.iterate(f"due:{day}", due, key=str, every=5):
                self.ckpt.step(f"mark:{len(marked)}", marked.add, (payee,))
                payroll.transfer(None, payee)

    lab.crash_at("after_record", "mark:2")
    run = lab.start(pay_due.s())
    assert "began an item of 'due:2'" in run.status().reason
    assert "secret" not in lab.cli("export")


@pytest.mark.parametrize("every", [1, 100])
@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("returns_early", [False, True])
def test_a_query_that_leaves_out_only_what_is_claimed(lab, payroll, every, as_list, returns_early):
    claimed = set()

    def unclaimed(last=None):
        return [payee for payee in "ABCD" if payee > (last or "") and payee not in claimed]

    @lab.task
    def pay_due(self):
        if returns_early and claimed:
            return
        for payee in self.ckpt.iterate("due", unclaimed() if as_list else unclaimed, key=str, every=every):
            claimed.add(payee)
            if payee == "C":
                raise Crash
            self.ckpt.effect(f"pay:{payee}", payroll.transfer, (payee,))
            claimed.remove(payee)

    with pytest.raises(RunParked, match="began the item 'C'"):
        lab.start(pay_due.s()).get()
    assert payroll.paid == "AB"


def test_new_items_may_come_before_the_one_that_was_begun(lab, payroll):
    rows = ["C", "D"]

    @lab.task
    def pay_due(self):
        for payee in self.ckpt.iterate("due", lambda last: (one for one in rows if one > (last or "")), key=str):
            if "A" not in rows:
                rows[:0] = "AB"
                raise Crash
            self.ckpt.effect(f"pay:{payee}", payroll.transfer, (payee,))

    assert (lab.start(pay_due.s()).state, payroll.paid) == ("SUCCESS", "ABCD")

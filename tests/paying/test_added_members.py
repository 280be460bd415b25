"""`add_to_chord` in a member of a run's group."""

import pytest

from celery_ckpt import InvalidChain, chain, chord, group
from tests.support.kinds import on_each_store
from tests.support.site import result


@pytest.fixture
def adding(lab, payroll):
    """Starts a chord whose first member does `body`, which by default adds a payment for each payee."""

    def add_each(task):
        for payee in payroll.payees:
            task.add_to_chord(payroll.pay.s(payee))
        return "adder"

    def start(payees, body=add_each):
        payroll.payees = list(payees)
        adder = lab.task(lambda task: body(task), name="adder")
        return lab.start(chord([adder.s(), payroll.pay.s("Z")], payroll.fetch.s()))

    start.add_each = add_each
    return start


@on_each_store
def test_they_join_once_through_a_crash_and_keep_their_keys_through_a_rewind(lab, payroll, adding):
    lab.crash_at("after_body")
    run = adding("ABB")
    assert run.get() == ["adder", "A", "B", "B", "Z"]
    payroll.payees = list("CBAB")
    run.rewind("adder")
    assert (run.get(), payroll.paid) == (["adder", "C", "B", "A", "B", "Z"], "ABBCZ")
    payroll.payees = list("CBXB")
    run.rewind("adder")
    assert (run.state, payroll.paid) == ("PARKED", "ABBCZ")


@on_each_store
def test_what_a_step_or_an_earlier_try_added_is_not_lost(lab, payroll, adding):
    def body(task):
        task.ckpt.step("add", lambda: task.add_to_chord(payroll.pay.s("S")).id)
        if not task.request.retries:
            adding.add_each(task)
            raise task.retry(countdown=0)
        task.ckpt.sleep("nap", 0)

    assert adding("ABCDEF", body).get() == [None, *"SABCDEFZ"]


def test_what_an_effect_added_survives_a_rewind_as_the_effect_does(lab, payroll, adding):
    payroll.closed = {"A"}
    run = adding("A", lambda task: task.ckpt.effect("add", lambda key: adding.add_each(task)))
    payroll.closed = set()
    run.rewind("adder")
    assert (run.get(), payroll.paid) == (["adder", "A", "Z"], "AZ")


@pytest.mark.parametrize(("answer", "added"), [("rerun", "AB"), ("rewind", "B")])
def test_other_arguments_on_a_later_attempt_park(lab, payroll, adding, answer, added):
    def body(task):
        task.add_to_chord(payroll.pay.s(payroll.payees.pop(0)))
        if payroll.payees[1:]:
            raise task.retry(countdown=0)

    run = adding("ABB", body)
    assert (run.state, payroll.paid) == ("PARKED", "Z")
    assert f"{answer} --attempt 2" in lab.cli("show", "run")
    getattr(run, answer)("adder")
    assert run.get() == [None, *added, "Z"]


def test_an_added_member_can_add_fail_and_be_resumed_and_the_adder_can_replace_itself(lab, payroll, adding):
    @lab.task
    def crawl(task, depth):
        task.add_to_chord(crawl.s(depth - 1) if depth else payroll.pay.s("A"), lazy=True).delay()
        return [depth]

    def body(task):
        task.add_to_chord(crawl.s(2))
        return task.replace(group(payroll.pay.s("R"), payroll.pay.s("S")))

    payroll.closed = {"A"}
    run = adding("", body)
    assert run.state == "FAILURE"
    payroll.closed = set()
    run.resume()
    assert (run.get(), payroll.paid) == ([["R", "S"], [2], [1], [0], "A", "Z"], "ARSZ")
    assert run.parent.results[0].get() == ["R", "S"]


def test_the_adders_callback_gets_its_own_result(lab, payroll, adding):
    payroll.payees = ["A"]
    adder = lab.task(lambda task: adding.add_each(task), name="adder")
    assert group(adder.s().set(link=payroll.pay.s())).delay().get() == ["adder", "A"]
    assert payroll.paid == "Aadder"


def test_outside_a_group_or_with_a_bad_member_the_body_hears_of_it(lab, payroll, adding):
    payroll.payees = ["A"]
    with pytest.raises(ValueError, match="not member of any chord"):
        chain(lab.task(lambda task: adding.add_each(task), name="alone").s()).delay().get()
    with pytest.raises(InvalidChain, match="Did you mean"):
        adding("", lambda task: task.add_to_chord(payroll.pay.s("A").set(ckpt_nam="x"))).get()


def test_on_workers_with_a_kill_before_the_commit(site):
    site.worker(concurrency=2)
    site.out.set("kill child after_body add_members")
    run = chord([site.tasks.add_members.s(["x", "y"])], site.tasks.node.s(name="body")).delay()
    assert result(run) == {"body": [["adder", "x", "y"]]}
    assert sorted(site.out.names()) == ["body", "killed", "x", "y"]

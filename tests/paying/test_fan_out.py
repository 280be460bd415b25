"""A link replaces itself again after a rewind, over a list that has been edited."""

import itertools
import random
import re
import shlex
from contextlib import suppress
from fractions import Fraction

import pytest
from celery import chain as stock_chain
from celery import chord, group

from celery_ckpt import InvalidAction, RunParked, chain
from celery_ckpt.adapter.options import LinkOptions
from tests.support.kinds import on_each_store
from tests.support.lab import Crash
from tests.support.money_tasks import post
from tests.support.selection import THOROUGH

SHAPES = {
    "group": lambda t, payees: group(t.pay.s(payee) for payee in payees),
    "chord": lambda t, payees: chord([t.pay.s(payee) for payee in payees], t.fetch.s()),
    "chains": lambda t, payees: group(stock_chain(t.fetch.s(payee), t.pay.s()) for payee in payees),
    "chains that start alike": lambda t, payees: group(chain(t.fetch.s("login"), t.pay.si(one)) for one in payees),
    "after one link": lambda t, payees: chain(t.fetch.s("login"), group(t.pay.si(payee) for payee in payees)),
    "nested": lambda t, payees: (
        group(t.fan.s(payee) for payee in payees) if isinstance(payees, list) else t.pay.s(payees)
    ),
    "chunks of one": lambda t, payees: chord(t.pay.chunks([(payee,) for payee in payees], 1).group(), t.flatten.s()),
}
EDITS = {"front": "ABCD", "middle": "BCAD", "end": "BCDA", "reversed": "DCB", "shorter": "CD", "same": "BCD"}


@pytest.mark.parametrize("shape", SHAPES)
def test_only_what_is_new_is_paid_and_results_follow_the_new_order(lab, payroll, shape):
    payroll.flatten = lab.task(lambda self, parts: [item for part in parts for item in part], name="flatten")
    payroll.shape = lambda payees: SHAPES[shape](payroll, payees)
    for name, edit in EDITS.items():
        payroll.calls.clear()
        payroll.payees = list("BCD")
        lab.start(payroll.read.s(), payroll.fan.s(), run_id=name)
        run = payroll.edit(edit)
        if name == "shorter" and shape in ("chord", "chunks of one"):
            # A member that has paid is gone, and the body matches nothing, since it follows other members.
            [body] = payroll.parked()
            run.rerun(body)
        assert (run.get(), payroll.paid) == (list(edit), "".join(sorted({*edit, *"BCD"}))), name


@on_each_store
def test_a_member_keeps_its_name_through_every_later_list(lab, payroll):
    def names():
        return dict(zip(payroll.payees, (link.name for link in lab.run.status().links[2:]), strict=True))

    payroll.start("BC")
    first = names()
    assert first == {"B": "fan/pay", "C": "fan/pay#2"}
    payroll.edit("ABC")
    assert names() == first | {"A": "fan/pay#3"}
    assert payroll.edit("").get() == []
    assert payroll.edit("CAB").get() == list("CAB")
    assert (names(), payroll.paid) == (first | {"A": "fan/pay#3"}, "ABC")
    assert [link.attempts for link in lab.run.status().links[2:]] == [3, 2, 3]
    assert lab.cli("check", "--json")["problems"] == []


@on_each_store
def test_a_corrected_item_parks_until_a_person_says_whether_it_is_new(lab, payroll):
    payroll.start("BCD", payroll.fetch.s())
    run = payroll.edit("BXYD")
    assert (payroll.parked(), payroll.paid) == (["fan/pay#4", "fan/pay#5"], "BCD")
    with pytest.raises(RunParked, match=re.escape("Gone: pay('C'). New: pay('X'), pay('Y').")):
        run.get()
    [lists] = lab.cli("show", "run", "--json")["unmatched"]
    assert lists["gone"] == [{"name": "fan/pay#2", "call": "pay('C')"}]
    assert [one["call"] for one in lists["new"]] == ["pay('X')", "pay('Y')"]
    assert "| fan/pay#2: pay('C')" in lab.cli("show", "run")
    assert not run.resume().changed

    run.skip("fan/pay#4", value="C", attempt=0)
    run.rerun("fan/pay#5", attempt=0)
    assert (run.get(), payroll.paid) == (list("BCYD"), "BCDY")
    # What was skipped is asked about again, even once the old item is back.
    for again in (lambda: payroll.edit("BXYD"), lambda: payroll.edit("BCXYD"), lambda: run.rewind("fan/pay#4")):
        again()
        assert payroll.parked() == ["fan/pay#4"]
        run.skip("fan/pay#4", value="skipped")
    assert (run.state, payroll.paid) == ("SUCCESS", "BCDY")


@on_each_store
def test_one_command_answers_for_all_and_only_for_the_list_that_was_shown(lab, payroll):
    payroll.shape = lambda payees: SHAPES["chains"](payroll, payees)
    payroll.start("BC")
    run = payroll.edit("BXY")
    assert run.rerun(all=True, dry_run=True).runs == ("fan/fetch#3", "fan/pay#3", "fan/fetch#4", "fan/pay#4")
    [command] = [step["command"] for step in lab.cli("show", "run", "--json")["next"] if "--all" in step["command"]]
    pasted = [*shlex.split(command)[4:], "--yes"]
    lab.cli(*pasted)
    assert (run.get(), payroll.paid) == (list("BXY"), "BCXY")
    payroll.edit("BXZ")
    assert "moved on" in lab.cli(*pasted, code=1)
    assert payroll.paid == "BCXY"
    lab.cli("rerun", "run", "--all", "--yes")
    assert (run.get(), payroll.paid) == (list("BXZ"), "BCXYZ")
    assert not run.rerun(all=True).changed
    lab.cli("rerun", "run", code=2)


def test_saying_that_one_link_of_a_sequence_is_new_says_nothing_of_the_next(lab, payroll):
    payroll.shape = lambda payees: chain(payroll.pay.si(payee) for payee in payees)
    payroll.start("BC")
    run = payroll.edit("ABC")
    run.rerun(*payroll.parked())
    assert (run.state, payroll.paid) == ("PARKED", "ABC")
    for payee in "BC":
        run.skip(*payroll.parked(), value=payee)
    assert (run.get(), payroll.paid) == ("C", "ABC")


def test_equal_members_match_in_order_and_those_that_paid_stay(lab, payroll):
    payroll.start("BB")
    keys = [key for key, _ in payroll.calls]
    assert (payroll.edit("BABB").get(), payroll.paid) == (list("BABB"), "ABBB")
    assert len({key for key, _ in payroll.calls}) == 4
    assert [key for key, _ in payroll.calls[:2]] == keys

    failures = [True]

    @lab.task
    def flaky(self):
        assert not (failures and failures.pop())
        return self.ckpt.effect("transfer", payroll.transfer, ("F",))

    payroll.shape, payroll.payees = lambda payees: group(flaky.s() for _ in payees), [1, 2]
    lab.start(payroll.read.s(), payroll.fan.s(), run_id="flaky")
    assert (payroll.edit([1]).get(), payroll.paid.count("F")) == (["F"], 1)


def test_an_item_that_had_done_nothing_may_be_corrected(lab, payroll):
    payroll.closed = {"C"}
    payroll.start("BCD")
    assert (payroll.edit("BXD").get(), payroll.paid) == (list("BXD"), "BDX")
    # It has the unused name, whose attempts go on.
    assert lab.link("fan/pay#2").attempts == 2


@pytest.mark.parametrize(
    "how", ["key", "key in a hook", "block", "refused effect", "crash", "member", "earlier member"]
)
def test_what_makes_a_member_spent(lab, payroll, make_books, how):
    books, inner = make_books("sqlite"), ["B"]

    def on_success(self, *_):
        return how == "key in a hook" and self.ckpt.key

    @lab.task(on_success=on_success)
    def work(self, item):
        if how == "key":
            return self.ckpt.key
        if how == "crash" and lab.link("fan/work").attempts == 1:  # it may have read its key
            raise Crash
        if how == "block":
            return self.ckpt.atomic("post", post, (item,), using=books.engine)
        if how == "refused effect":
            return self.ckpt.effect("pay", lambda key: 1 / 0, not_applied=ZeroDivisionError)
        return self.replace(group(payroll.pay.s(payee) for payee in inner)) if "member" in how else None

    payroll.shape = lambda items: group(work.s(item) for item in items)
    run = payroll.start("B")
    if how == "earlier member":
        inner.clear()
        run.rewind("fan/work")
    payroll.edit("X")
    assert payroll.parked() == ["fan/work#2"]


def test_a_key_that_the_receiver_honours_is_never_given_to_another_item(lab, payroll):
    bank = {}
    keyed = lab.task(lambda self, payee: bank.setdefault(self.ckpt.key, payee), name="keyed")
    payroll.shape = lambda payees: group(keyed.s(payee) for payee in payees)
    payroll.start("BC")
    assert (payroll.edit("ABC").get(), sorted(bank.values())) == (list("ABC"), list("ABC"))


def test_a_named_member_is_matched_by_its_name_alone(lab, payroll):
    amounts = {"B": 1, "C": 1}

    @lab.task
    def settle(self, payee, amount):
        return self.ckpt.effect("transfer", lambda key, amount: payroll.transfer(key, payee), (amount,))

    payroll.shape = lambda payees: group(settle.s(one, amounts.get(one)).set(ckpt_name=one) for one in payees)
    payroll.start("BC")
    amounts["C"] = 2
    payroll.edit("ACB")
    assert (lab.link("fan/C").parked_by, payroll.parked(), payroll.paid) == ("changed", ["fan/C"], "ABC")
    payroll.edit("ABX")
    assert (lab.link("fan/X").parked_by, payroll.paid) == ("unmatched", "ABC")


@pytest.mark.parametrize("kind", ["map", "starmap", "chunks"])
def test_a_map_over_other_items_parks(lab, payroll, kind):
    def shape(payees):
        if kind == "map":
            return payroll.pay.map(payees)
        return getattr(payroll.pay, kind)([(payee,) for payee in payees], *([2] if kind == "chunks" else []))

    payroll.shape = shape
    payroll.start("BCD")
    assert (payroll.edit("BCD").state, payroll.paid) == ("SUCCESS", "BCD")
    run = payroll.edit("ABCD")
    assert (run.state, payroll.paid) == ("PARKED", "BCD")
    assert "runs all its items under new keys" in run.status().reason


def test_a_chord_body_that_has_paid_is_asked_about_when_its_group_changes(lab, payroll):
    total = lab.task(lambda self, paid: self.ckpt.effect("fee", payroll.transfer, ("$",)), name="total")
    payroll.shape = lambda payees: chord([payroll.pay.s(payee) for payee in payees], total.s())
    payroll.start("BC")
    assert payroll.edit("CB").state == "SUCCESS"
    payroll.edit("ABC").rerun("fan/pay#3")
    assert (payroll.parked(), payroll.paid) == (["fan/total#2"], "$ABC")


def test_matching_survives_a_crash_a_cancel_and_a_move_with_secrets_kept(lab, payroll, tmp_path):
    lab.app.conf.ckpt_encryption_keys = "k" * 32
    payroll.start(["secret B", "secret C"])
    lab.crash_at("after_raise")
    run = payroll.edit(["secret X", "secret B"])
    run.cancel()
    exported = lab.cli("export")
    lab.engine.store.close()
    lab.app.conf.ckpt_store_url = f"sqlite:///{tmp_path / 'new.db'}"
    lab.cli("import", "-", input=exported)
    assert "pay('secret C')" in run.status().reason
    assert b"secret" not in lab.engine.store.read("run", payroll.parked()).links[0].unmatched
    run.resume()
    run.rerun(*payroll.parked())
    assert (run.get(), payroll.doubled()) == (["secret X", "secret B"], [])


def test_arguments_match_as_values(lab, payroll):
    lab.app.conf.update(accept_content=["json", "pickle"], task_serializer="pickle")
    settle = lab.task(
        lambda self, item: self.ckpt.effect("pay", payroll.transfer, ("$",)), name="settle", serializer="pickle"
    )
    items = [{"a": 1, "b": 2}, Fraction(1, 3)]
    payroll.shape = lambda _: group(settle.s(item) for item in items)
    payroll.start("")
    items[:] = [Fraction(1, 3), {"b": 2, "a": 1}]
    assert (payroll.edit("").state, payroll.paid) == ("SUCCESS", "$$")


@on_each_store
def test_a_replan_may_not_shift_the_keys_of_links_that_have_paid(lab, payroll):
    def plan(*members):
        return chain(gate.s(), group(members))

    is_open = [True]
    gate = lab.task(lambda self: 1 / is_open[0], name="gate")
    pay = payroll.pay.si
    run = lab.start(*plan(pay("B"), pay("C")).tasks)
    is_open[0] = False
    run.rewind("gate")
    for shifted in (plan(pay("A"), pay("B"), pay("C")), plan(pay("C"), pay("B"))):
        with pytest.raises(InvalidAction, match="ckpt_name='pay'"):
            run.replan(shifted)
    run.replan(chain(gate.s(), pay("B")))
    with pytest.raises(InvalidAction, match="ckpt_name='pay#2'"):
        run.replan(plan(pay("B"), pay("A")))
    run.replan(plan(pay("A").set(ckpt_name="A"), pay("B"), pay("C")))
    is_open[0] = True
    run.resume()
    assert (run.get(), payroll.paid, lab.link("pay#2").attempts) == (list("ABC"), "ABC", 2)


@pytest.mark.parametrize("seed", range(60 if THOROUGH else 6))
def test_random_edits_pay_each_payee_once(lab, payroll, seed):
    """The operator is truthful: every payee that parks is new."""
    dice = random.Random(seed)
    shape = dice.choice([name for name in SHAPES if name not in ("chunks of one", "after one link")])
    payroll.shape = lambda payees: SHAPES[shape](payroll, payees)
    run, listed, attempts = payroll.start("AB"), set("AB"), []
    for _ in range(6):
        payees = dice.sample("ABCDEFGH", dice.randint(2, 5))
        payroll.closed = set(dice.sample(payees, dice.randint(0, 1))) - listed
        if dice.random() < 0.5:
            lab.crash_at("after_commit")
        payroll.edit(payees)
        run.rerun(all=True)
        listed |= set(payees) - payroll.closed
        assert payroll.paid == "".join(sorted(listed))
        assert payroll.closed or run.get() == payees
    attempts = sorted((entry.link, entry.attempt) for entry in run.history() if entry.action == "started")
    assert all(one != following for one, following in itertools.pairwise(attempts))


@pytest.mark.parametrize("told_by", ["header", "queue", "the name of the link before"])
def test_members_with_the_same_arguments_keep_their_own_keys(lab, payroll, told_by):
    def member(payee):
        if told_by == "the name of the link before":
            return chain(whose.si().set(ckpt_name=payee), payroll.pay.s())
        return chain(
            whose.si().set(**{"headers": {"tenant": payee}} if told_by == "header" else {"queue": payee}),
            payroll.pay.s(),
        )

    @lab.task
    def whose(self):
        link = next(link for link in lab.engine.store.read("run").links if link.task_id == self.request.id)
        options = LinkOptions.of(link, lab.engine.codec)
        return options.headers.get("tenant") or options.given.get("queue") or link.name[-1]

    payroll.shape = lambda payees: group(map(member, payees))
    payroll.start("BC")
    assert (payroll.edit("ABC").get(), payroll.paid) == (list("ABC"), "ABC")


def test_a_member_that_was_done_by_hand_and_skipped_is_spent(lab, payroll):
    payroll.closed = {"C"}
    payroll.start("BC").skip("fan/pay#2", value="paid by hand")
    assert (payroll.edit("BX").state, payroll.paid) == ("PARKED", "B")


@on_each_store
def test_an_item_that_never_began_parks_if_it_comes_back_in_place_of_its_paid_correction(lab, payroll):
    payroll.closed = {"b"}
    payroll.start("bC")
    assert payroll.edit("CB").get() == ["C", "B"]
    payroll.closed = set()
    payroll.edit("bC")
    assert (payroll.parked(), payroll.paid) == (["fan/pay"], "BC")
    assert "Gone: pay('B'). New: pay('b')" in lab.link("fan/pay").error
    lab.run.rerun("fan/pay")
    assert (lab.run.get(), payroll.paid) == (["b", "C"], "BCb")


def test_an_item_that_never_began_does_not_park_over_one_that_was_in_a_list_with_it(lab, payroll):
    payroll.closed = {"B"}
    payroll.start("AB")
    payroll.edit("A")
    payroll.closed = set()
    assert (payroll.edit("B").get(), payroll.paid) == (["B"], "AB")


@pytest.mark.parametrize("shape", ["group", "nested"])
def test_an_item_that_was_spent_and_unpaid_parks_if_it_comes_back_in_place_of_its_paid_correction(lab, payroll, shape):
    def pay(task, payee):
        task.ckpt.key  # noqa: B018
        assert payee not in payroll.closed
        return task.ckpt.effect("transfer", payroll.transfer, (payee,))

    payroll.pay, payroll.closed = lab.task(pay), {"b"}
    payroll.shape = lambda payees: SHAPES[shape](payroll, payees)
    payroll.start("bC")
    payroll.edit("BC").rerun(all=True)
    payroll.closed = set()
    payroll.edit("bC")
    assert (len(payroll.parked()), payroll.paid) == (1, "BC")
    assert payroll.edit("BC").get() == ["B", "C"]


@pytest.fixture
def declining(lab, payroll):
    """Members whose closed payees are declined. With `gives_up`, such a member ends with nothing paid."""

    def transfer(key, payee):
        if payee in payroll.closed:
            raise PermissionError
        return payroll.transfer(key, payee)

    def pay(task, payee):
        with suppress(PermissionError if payroll.gives_up else ()):
            return task.ckpt.effect("transfer", transfer, (payee,), not_applied=PermissionError)

    payroll.pay = lab.task(pay)
    return payroll


@pytest.mark.parametrize("shape", ["group", "nested"])
def test_an_item_that_ended_unpaid_parks_at_its_effect_if_it_comes_back_in_place_of_its_correction(
    lab, declining, shape
):
    declining.gives_up, declining.closed = True, {"b"}
    declining.shape = lambda payees: SHAPES[shape](declining, payees)
    declining.start("bC")
    declining.edit("BC").rerun(all=True)
    declining.closed = set()
    for _ in range(2):
        declining.edit("bC")
        assert (len(declining.parked()), declining.paid) == (1, "BC")
    lab.run.rerun(*declining.parked())
    assert (lab.run.get(), declining.paid) == (["b", "C"], "BCb")


def test_a_correction_that_goes_back_and_forth_parks_each_time(lab, declining):
    declining.gives_up, declining.closed = False, {"b", "B"}
    declining.start("b")
    declining.edit("B").rerun(all=True)
    declining.closed = set()
    declining.edit("b").rerun(all=True)
    declining.edit("B")
    assert (len(declining.parked()), declining.paid) == (1, "b")
    assert declining.edit("b").get() == ["b"]

import pytest

from celery_ckpt import Failed, InvalidAction, InvalidChain, chain, chord, group
from tests.night.conftest import Declined
from tests.support.books import Books
from tests.support.kinds import on_each_store


def night(shop, members, tolerate=True, **options):
    header = group(members).set(ckpt_tolerate=tolerate, **options)
    return shop.lab.start(chord(header, shop.report.s()), link_error=shop.errback.s("run"))


def paying(shop, names):
    return [chain(shop.fetch.s(name), shop.pay.s(), shop.post.s()) for name in names]


@on_each_store
def test_a_failed_member_stops_at_its_link_and_gives_failed(lab, shop):
    shop.closed = {"B"}
    run = night(shop, [member.on_error(shop.errback.s("own")) for member in paying(shop, "ABC")])
    assert (run.state, run.get()) == ("SUCCESS", ["A", Failed("pay#2", "Declined: B is closed"), "C"])
    assert (lab.link("pay#2").state, lab.link("pay#2").tolerated, lab.link("post#2").bypassed) == (
        "FAILURE",
        True,
        True,
    )
    assert (shop.names("post"), shop.errors) == ("AC", [("own", "Declined")])
    assert [(one["id"], one["tolerated"]) for one in lab.cli("ls", "--tolerated", "--json")] == [("run", 1)]
    assert not run.resume().changed
    shop.closed = set()
    assert run.resume(tolerated=True).runs == ("pay#2", "post#2", "report")
    assert (run.get(), shop.names("pay"), shop.names("fetch")) == (["A", "B", "C"], "ACB", "ABC")
    assert lab.cli("ls", "--tolerated", "--json") == []


@pytest.mark.parametrize(("tolerate", "allowed"), [(2, 2), ("25%", 2), ("29.9%", 2), ("9%", 0), (0, 0), (False, 0)])
def test_past_the_count_the_others_finish_and_the_run_fails(lab, shop, tolerate, allowed):
    shop.closed = set("BCD")
    run = night(shop, paying(shop, "ABCDEFGHIJ"), tolerate)
    assert (type(run.result), run.status().tolerated, shop.names("pay")) == (Declined, allowed, "AEFGHIJ")
    assert shop.errors == [("run", "Declined")]
    shop.closed = {"B"}
    run.resume(tolerated=True)
    assert (run.state, run.status().tolerated) == (("SUCCESS", 1) if allowed else ("FAILURE", 0))


def test_one_rejected_approval_ends_only_its_own_member(lab, shop):
    run = night(shop, [shop.awaited(name) for name in "ABC"], 1)
    lab.cli("reject", "run", "--link", "approve#2", "--yes")
    assert run.state == "WAITING"
    for name in "AC":
        shop.answer(name)
    assert (run.get(), shop.errors) == (["A", Failed("approve#2", "Ignore"), "C"], [])
    lab.cli("resume", "run", "--tolerated")
    shop.answer("B")
    assert (run.get(), shop.names("pay")) == (["A", "B", "C"], "ACB")


def test_a_member_that_ends_its_chain_early_ends_only_itself(lab, shop):
    @lab.task
    def check(task, name):
        if name in shop.closed:
            task.request.chain = None
        return name

    shop.closed = {"A"}
    run = night(shop, [chain(check.s(name), shop.post.s()) for name in "AB"], 1)
    assert (run.get(), shop.names("post"), run.status().tolerated) == (["A", "B"], "B", 0)
    shop.closed = set()
    run.rewind("check")
    assert (run.get(), shop.names("post")) == (["A", "B"], "BA")


def test_a_tolerant_link_passes_failed_on_and_fires_only_its_own_errbacks(lab, shop):
    shop.closed = {"A"}
    link = shop.pay.s().set(ckpt_tolerate=True).on_error(shop.errback.s("own"))
    run = lab.start(shop.fetch.s("A"), link, shop.report.s(), link_error=shop.errback.s("run"))
    assert (run.get().link, shop.errors) == ("pay", [("own", "Declined")])
    with pytest.raises(InvalidAction, match="gone on without it"):
        run.skip("pay", value=1)


def test_only_what_is_left_after_the_retries_is_tolerated(lab, shop):
    tries = []
    flaky = lab.task(lambda task: tries.append(1) or 1 / 0, name="flaky", autoretry_for=(Exception,), max_retries=2)
    assert (lab.start(flaky.s().set(ckpt_tolerate=True)).get().link, len(tries)) == ("flaky", 3)


def did_work(lab, shop, tmp_path, how):
    def body(task):
        if how == "effect":
            task.ckpt.effect("first", lambda key: 1)
        elif how == "block":
            task.ckpt.atomic("post", lambda connection: 1 / 0, using=Books(f"sqlite:///{tmp_path}/books.db").engine)
        elif how == "doubt":
            task.ckpt.effect("first", lambda key: 1 / 0)
        elif how == "send":
            shop.payout("A").delay()
        elif how == "lost result":
            return object()
        raise ValueError(how)

    return lab.task(body)


@pytest.mark.parametrize("how", ["effect", "block", "doubt", "send", "lost result"])
def test_what_may_have_done_its_work_is_never_tolerated(lab, shop, tmp_path, how):
    run = night(shop, [did_work(lab, shop, tmp_path, how).s(), shop.fetch.s("B")])
    assert (run.state, run.status().tolerated, shop.calls("report")) == ("FAILURE", 0, [])


@on_each_store
def test_a_member_with_branches_counts_once_and_is_waited_for(lab, shop):
    shop.closed = {"A", "B"}
    branches = chord([shop.pay.s("A"), shop.pay.s("B"), shop.approve.s("C")], shop.report.s())
    run = night(shop, [branches, shop.fetch.s("D"), shop.fetch.s("E")], 1)
    assert (run.state, shop.calls("report")) == ("WAITING", [])
    shop.answer("C")
    assert run.get() == [Failed("pay", "Declined: A is closed"), "D", "E"]
    shop.closed = set()
    run.rewind("pay#2")
    assert (run.get(), shop.doubled()) == ([["A", "B", "C"], "D", "E"], [])


def test_a_replacement_is_part_of_its_member(lab, shop):
    shop.closed, shop.replacement = {"A"}, lambda: group(paying(shop, "AB"))
    run = night(shop, [chain(shop.fan.s(), shop.report.s()), shop.fetch.s("C")])
    assert run.get() == [Failed("fan/pay", "Declined: A is closed"), "C"]
    shop.closed = set()
    run.resume(tolerated=True)
    assert (run.get(), shop.names("pay")) == ([["A", "B"], "C"], "BA")


def test_a_group_of_one_and_a_group_in_a_group_keep_their_tolerance(lab, shop):
    shop.closed = {"A", "B"}
    inner = group(shop.pay.s("B"), shop.pay.s("C")).set(ckpt_tolerate=1)
    run = lab.start(group(chain(shop.fetch.s("A"), group([shop.pay.s()]).set(ckpt_tolerate=1)), inner))
    assert [type(one) for one in run.get()] == [Failed, Failed, str]


def test_a_cancel_between_a_failure_and_what_follows_loses_nothing(lab, shop):
    @lab.task
    def fails(task):
        lab.run.cancel()
        raise ValueError("no")

    run = night(shop, [shop.fetch.s("A"), fails.s()])
    assert (run.state, shop.calls("report")) == ("REVOKED", [])
    run.resume()
    assert run.get() == ["A", Failed("fails", "ValueError: no")]


def test_failed_is_encrypted_and_readable_whatever_the_app_accepts(lab, shop):
    lab.app.conf.update(ckpt_encryption_keys="k" * 32, accept_content=["pickle"], task_serializer="pickle")
    fails = lab.task(lambda task: {}["a secret"], name="fails", serializer="pickle")
    assert lab.start(fails.s().set(ckpt_tolerate=True)).get() == Failed("fails", "KeyError: 'a secret'")
    assert b"a secret" not in b"".join(lab.engine.store.stored_values("run"))


@pytest.mark.parametrize("value", [-1, 1.5, "1", "101%x", "all", [1]])
def test_a_bad_tolerance_is_refused(lab, shop, value):
    with pytest.raises(InvalidChain, match="ckpt_tolerate"):
        night(shop, paying(shop, "AB"), value)
    with pytest.raises(InvalidChain, match="ckpt_tolerate"):
        lab.start(shop.fetch.s("A").set(ckpt_tolerate=value))


def test_a_member_that_paid_before_a_rewind_is_not_tolerated(lab, shop):
    run = lab.start(group(shop.payout("A"), shop.pay.si("B")).set(ckpt_tolerate=True), shop.report.s())
    lab.task(lambda task, name: 1 / 0, name="fetch")
    run.rewind("fetch")
    assert (run.state, run.status().tolerated) == ("FAILURE", 0)

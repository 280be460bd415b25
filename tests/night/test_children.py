import io
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from celery.exceptions import TaskRevokedError

from celery_ckpt import Failed, InvalidAction, InvalidChain, RunConflict, RunStopped, UnknownRun, chain, chord, group
from celery_ckpt.canvas.submit import Prepared
from celery_ckpt.engine import outbox
from celery_ckpt.ops import transfer
from celery_ckpt.testing.sandbox import Sandbox
from tests.night.conftest import Declined, Shop
from tests.support.kinds import on_each_store
from tests.support.lab import Lab


@on_each_store
def test_a_chain_with_an_id_is_one_link_that_takes_its_runs_result(lab, shop):
    child = chain(shop.post.s(), shop.pay.s(), run_id="child")
    run = lab.start(shop.fetch.s("A"), child, shop.report.s())
    assert (run.get(), shop.run("child").get()) == ("A", "A")
    assert [(link.name, link.child_run) for link in run.status().links][1] == ("child", "child")
    assert (shop.run("child").status().parent_run, list(shop.states("child"))) == ("run", ["post", "pay"])


def test_a_task_a_group_and_a_replacement_can_be_children_too(lab, shop):
    shop.replacement = lambda: shop.payout("C", run_id="c")
    one = shop.fetch.s("A").set(run_id="a")
    run = lab.start(group(one, group([shop.fetch.s("B")], run_id="b"), shop.fan.s()))
    assert run.get() == ["A", ["B"], "C"]
    assert [shop.run(name).status().parent_run for name in "abc"] == ["run"] * 3


def test_the_link_waits_with_its_child_and_says_why(lab, shop):
    shop.silent = {"A"}
    run = lab.start(shop.awaited("A", run_id="child"), shop.report.s())
    assert (run.state, "waits for the signal" in run.status().reason) == ("WAITING", True)
    shop.answer("A", run_id="child")
    assert run.state == "FAILURE"
    run.resume()
    assert (run.state, shop.run("child").state) == ("WAITING", "PARKED")
    assert "child run 'child', which is PARKED" in run.status().reason
    shop.run("child").resolve("pay", "pay", happened=True, value="A")
    assert (run.get(), shop.names("pay")) == ("A", "A")


@pytest.mark.parametrize(
    ("stop", "error"),
    [
        (lambda shop: shop.answer("A", run_id="child"), Declined),
        (lambda shop: shop.answer("A", False, "child"), RunStopped),
        (lambda shop: shop.run("child").cancel(), TaskRevokedError),
    ],
)
def test_the_link_fails_with_its_child_and_the_parents_errback_fires_once(lab, shop, stop, error):
    shop.closed = {"A"}
    run = lab.start(shop.awaited("A", run_id="child"), shop.report.s(), link_error=shop.errback.s("parent"))
    stop(shop)
    assert (type(run.result), shop.errors, run.state) == (error, [("parent", error.__name__)], "FAILURE")


@on_each_store
def test_a_cancel_and_a_resume_reach_children_and_theirs(lab, shop):
    middle = chain(shop.awaited("A", run_id="inner"), shop.report.s(), run_id="middle")
    run = lab.start(group(middle, shop.awaited("B", run_id="other")))
    family = [shop.run(name) for name in ("run", "middle", "inner", "other")]
    run.cancel()
    shop.answer("A", run_id="inner")
    assert ([one.state for one in family], shop.calls("pay")) == (["REVOKED"] * 4, [])
    run.resume()
    shop.answer("B", run_id="other")
    assert (run.get(), shop.names("pay")) == (["A", "B"], "AB")


def test_resuming_the_parent_resumes_a_failed_child_where_it_stopped(lab, shop):
    shop.closed = {"B"}
    run = lab.start(group(shop.payout(name, run_id=name) for name in "AB"))
    shop.closed = set()
    run.resume()
    assert (run.get(), shop.names("post"), shop.names("pay")) == (["A", "B"], "AB", "AB")


def test_a_rewind_finds_the_child_again_and_is_refused_while_that_goes_on(lab, shop):
    run = lab.start(shop.fetch.s("A"), chain(shop.approve.s(), shop.pay.s(), run_id="child"))
    with pytest.raises(InvalidAction, match="Its child run goes on"):
        run.rewind("fetch")
    shop.answer("A", run_id="child")
    run.rewind("fetch")
    assert (run.get(), shop.names("pay")) == ("A", "A")
    lab.task(lambda task, name: "B", name="fetch")
    run.rewind("fetch")
    assert (type(run.result), shop.names("pay")) == (RunConflict, "A")


def test_a_child_that_leaves_a_list_makes_its_correction_park(lab, shop):
    names = ["A", "B"]
    shop.replacement = lambda: group(shop.payout(name, run_id=name) for name in names)
    run = lab.start(shop.fan.s())
    names[1] = "B2"
    run.rewind("fan")
    assert (run.state, lab.link("fan/B2").parked_by, shop.names("pay")) == ("PARKED", "unmatched", "AB")


def test_sending_the_parent_again_compares_the_childs_tasks_and_not_its_deadline(lab, shop):
    for hours in (1, 2):
        run = lab.start(shop.payout("A", run_id="child", deadline=timedelta(hours=hours)), shop.report.s())
    assert (run.get(), shop.names("pay")) == ("A", "A")
    with pytest.raises(RunConflict):
        lab.start(shop.payout("B", run_id="child"), shop.report.s())


def test_a_run_that_exists_becomes_the_child_unless_it_is_under_way_for_another(lab, shop):
    shop.awaited("A").apply_async(run_id="child")
    first = lab.start(shop.awaited("A", run_id="child"), shop.report.s())
    second = lab.start(shop.awaited("A", run_id="child"), shop.report.s(), run_id="second")
    shop.answer("A", run_id="child")
    assert (first.get(), type(second.result)) == ("A", RunConflict)
    second.resume()
    assert (second.get(), shop.names("pay")) == ("A", "A")


def nested(shop, depth):
    canvas = shop.payout("A", run_id="1")
    for level in range(2, depth + 1):
        canvas = chain(canvas, run_id=str(level))
    return canvas


def test_children_nest_twenty_deep(lab, shop):
    assert lab.start(nested(shop, 20)).get() == "A"
    with pytest.raises(InvalidChain, match="at most 20 deep"):
        lab.start(nested(shop, 21), run_id="deeper")


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda s: group(s.payout("A", run_id="x"), s.payout("B", run_id="x")), InvalidChain, "Two child runs"),
        (lambda s: chain(s.fetch.s(), run_id="x"), TypeError, "missing 1 required"),
        (lambda s: s.payout("A", run_id="x", if_busy="no"), InvalidChain, "if_busy"),
        (lambda s: s.payout("A", run_id="x", ckpt_undo=s.reverse.s()), InvalidChain, "ckpt_undo is for one task"),
        (lambda s: s.payout("A", exclusive="x"), InvalidChain, "beside a run_id"),
    ],
)
def test_a_bad_child_is_refused_when_its_parent_is_sent(lab, shop, build, error, message):
    with pytest.raises(error, match=message):
        lab.start(build(shop))
    assert lab.cli("ls", "--json") == []


def test_a_child_in_doubt_is_not_tolerated(lab, shop):
    shop.closed, shop.silent = {"A"}, {"B"}
    run = lab.start(chord(group(shop.payout(n, run_id=n) for n in "ABC").set(ckpt_tolerate=True), shop.report.s()))
    assert (run.state, [link.tolerated for link in run.status().links][:2]) == ("FAILURE", [True, False])
    shop.run("B").resolve("pay", "pay", happened=True, value="B")
    run.resume()
    assert run.get() == [Failed("A", "Declined: A is closed"), "B", "C"]


def test_an_export_takes_the_children_along_and_a_missing_one_is_not_sent_again(lab, shop, new_store, request):
    lab.start(shop.awaited("A", run_id="child"), shop.report.s())
    lines = list(transfer.export_runs(lab.app, ["run"], complain=pytest.fail))
    request.addfinalizer((other := Lab({"ckpt_store_url": None})).close)
    moved = Shop(other)
    assert [name for name, _ in transfer.import_runs(other.app, io.BytesIO("".join(lines).encode()))] == [
        "child",
        "run",
    ]
    other.engine.publisher.run_eagerly("run")
    moved.answer("A", run_id="child")
    assert other.run.get() == "A"
    lab.run.cancel()
    lab.engine.store.erase("child")
    lab.run.resume()
    assert (type(lab.run.result), "could pay twice" in str(lab.run.result)) == (UnknownRun, True)


def test_a_child_is_not_pruned_while_its_parent_may_need_it(lab, shop):
    run = lab.start(shop.payout("A", run_id="child", retention=0), shop.approve.s())
    lab.cli("prune", "--yes")
    assert shop.run("child").get() == "A"
    shop.answer("A")
    lab.cli("prune", "--yes")
    assert (run.get(), [one["id"] for one in lab.cli("ls", "--json")]) == ("A", ["run"])


def test_a_child_has_its_parents_context_and_headers_of_its_own(lab, shop):
    whose = lab.task(lambda task, *_: task.request.headers["tenant"], name="whose")
    run = lab.start(group(chain(whose.s(), run_id=name, headers={"tenant": name}) for name in ("north", "south")))
    assert run.get() == ["north", "south"]


def test_apply_runs_children_in_memory(shop):
    shop.lab.app.conf.task_always_eager = False
    assert chain(shop.payout("A", run_id="child"), shop.report.s()).apply().get() == "A"
    assert shop.lab.cli("ls", "--json") == []


@pytest.mark.parametrize("by", ["a person", "its deadline"])
def test_only_a_resume_by_hand_lifts_the_cancel_of_a_childs_child(lab, shop, request, by):
    request.addfinalizer((sandbox := Sandbox(lab.app)).close)
    inner = shop.awaited("A", run_id="inner", deadline=60, on_deadline="cancel")
    parts = shop.fetch.si("-"), chain(inner, run_id="child")
    run = lab.start(*parts)
    shop.run("inner").cancel() if by == "a person" else sandbox.advance(3600)
    shop.answer("A", run_id="inner")
    lab.start(*parts)
    lab.cli("resume", "--state", "FAILURE", "--yes")
    assert (type(run.result), shop.run("inner").state, shop.calls("pay")) == (TaskRevokedError, "REVOKED", [])
    run.resume()
    assert (run.get(), shop.names("pay")) == ("A", "A")


def test_a_parent_takes_the_result_of_a_child_that_was_replanned_but_not_for_other_arguments(lab, shop):
    names, shop.closed = iter("AB"), {"A"}
    read = lab.task(lambda task: next(names), name="read")
    run = lab.start(read.s(), chain(shop.post.s(), shop.pay.s(), run_id="child"))
    shop.run("child").replan(chain(shop.post.s("A"), shop.pay.s(), shop.report.s()))
    shop.closed = set()
    assert (run.resume().changed, run.get(), shop.calls("report")) == (True, "A", ["report"])
    run.rewind("read")
    assert type(run.result) is RunConflict


def test_a_childs_child_is_kept_for_an_unfinished_ancestor_and_an_undo_without_it_is_refused(lab, shop):
    run = lab.start(chain(shop.payout("A", run_id="inner", retention=0), run_id="child"), shop.approve.s())
    lab.cli("prune", "--yes")
    assert shop.run("inner").get() == "A"
    shop.answer("A")
    lab.cli("prune", "--yes")
    with pytest.raises(InvalidAction, match="'inner' is pruned"):
        run.undo()
    assert run.state == "SUCCESS"


@pytest.mark.parametrize("by", ["its sender", "a sweeper"])
def test_a_child_that_a_stalled_worker_stores_after_its_parents_undo_never_starts(lab, shop, monkeypatch, by):
    def undo():
        lab.run.cancel()
        lab.crash()
        lab.run.undo()

    def stall_and_start(prepared, start=Prepared.start):
        if prepared.run.id == "child":
            with ThreadPoolExecutor() as pool:
                pool.submit(undo).result()
            if by == "a sweeper":
                monkeypatch.setattr(outbox, "pass_on", lambda *_: None)
        return start(prepared)

    monkeypatch.setattr(Prepared, "start", stall_and_start)
    run = lab.start(shop.post.si("P"), shop.payout("A", run_id="child"))
    monkeypatch.undo()
    lab.engine.publisher.run_eagerly("child")
    assert (run.state, shop.run("child").state, shop.log) == ("UNDONE", "REVOKED", ["post P", "reverse P"])
    assert (run.redo().changed, run.get()) == (True, "A")

"""Bulk actions that are kept in the store, taken a step at a time."""

from contextlib import suppress

import pytest

from celery_ckpt import InvalidAction, StoreUnavailable, UnknownRun, chain, group
from celery_ckpt.ops import bulk
from tests.support.kinds import on_each_store
from tests.support.lab import Crash
from tests.support.trouble import damage
from tests.support.waiting import until


@pytest.fixture
def failed(shop):
    shop.closed = set("ABC")
    for name in "ABC":
        shop.payout(name).apply_async(run_id=name)
    return shop


def begin(lab, verb, ids="ABC", rate=1000):
    action = bulk.propose(lab.app, verb, bulk.records_of(lab.app, list(ids)), about="picked", who="ann")
    assert bulk.start(lab.app, action.id, who="bob", reason="the bank is back", rate=rate)
    return action.id


def report(lab, bulk_id):
    action, _ = bulk.read_action(lab.app, bulk_id)
    return action.state, action.changed, [note[:2] for note in bulk.notes_of(lab.app, action, 0, 50)]


def orders(run):
    return [(one.action, one.who) for one in run.history() if one.action in ("resume", "cancel")]


def lapse(lab, bulk_id):
    """Let the run that is taken be taken again at once, as it can be after a lease."""
    stops = bulk.read_action(lab.app, bulk_id)[0].stops
    bulk.stop(lab.app, bulk_id, who="bob")
    bulk.start(lab.app, bulk_id, who="bob", reason=None, rate=1000, stops=stops + 1)


@on_each_store
@pytest.mark.parametrize("verb", ["resume", "cancel"])
def test_a_run_that_is_taken_again_after_a_crash_is_not_acted_on_again(lab, failed, monkeypatch, verb):
    def act_and_crash(*arguments, act=bulk.act_on):
        act(*arguments)
        raise Crash

    bulk_id = begin(lab, verb)
    with monkeypatch.context() as patch, suppress(Crash):
        patch.setattr(bulk, "act_on", act_and_crash)
        bulk.step(lab.app, bulk_id)
    assert bulk.step(lab.app, bulk_id) > lab.engine.settings.lease / 2
    failed.run("A").resume()
    lapse(lab, bulk_id)
    bulk.carry_out(lab.app, bulk_id)
    assert report(lab, bulk_id) == ("done", 3, [])
    assert [orders(failed.run(name)).count((verb, "bob")) for name in "ABC"] == [1, 1, 1]
    assert failed.run("A").state == "FAILURE"


@on_each_store
def test_a_stalled_process_adds_nothing_to_what_another_has_finished(lab, failed, monkeypatch):
    def stall(*arguments, act=bulk.act_on):
        monkeypatch.undo()
        lapse(lab, bulk_id)
        bulk.carry_out(lab.app, bulk_id)
        return act(*arguments)

    bulk_id, failed.closed = begin(lab, "resume"), set()
    monkeypatch.setattr(bulk, "act_on", stall)
    assert bulk.step(lab.app, bulk_id) is None
    assert (report(lab, bulk_id), failed.names("pay")) == (("done", 3, []), "ABC")


def test_the_rate_holds_whoever_steps_and_a_stop_holds_against_an_old_form(lab, failed):
    bulk_id = begin(lab, "cancel", rate=0.01)
    assert all(90 < bulk.step(lab.app, bulk_id) <= 100 for _ in range(3))
    assert not bulk.start(lab.app, bulk_id, who="ann", reason=None, rate=1000)
    bulk.stop(lab.app, bulk_id, who="eve")
    with pytest.raises(InvalidAction, match="stopped by eve"):
        bulk.start(lab.app, bulk_id, who="ann", reason=None, rate=1000)
    for rate in (0, -1, float("nan"), 1e9):
        with pytest.raises(InvalidAction, match="The rate is from"):
            bulk.start(lab.app, bulk_id, who="ann", reason=None, rate=rate, stops=1)
    assert (bulk.step(lab.app, bulk_id), report(lab, bulk_id)) == (None, ("stopped", 1, []))
    assert [failed.run(name).state for name in "ABC"] == ["REVOKED", "FAILURE", "FAILURE"]


@pytest.mark.parametrize("verb", ["resume", "cancel"])
def test_runs_that_were_damaged_pruned_or_undone_are_reported_and_hold_up_no_other(lab, failed, verb):
    failed.closed.add("D")
    failed.payout("D").apply_async(run_id="D")
    bulk_id = begin(lab, verb, "ABCD")
    repair = damage(lab.engine.store, "A")
    lab.engine.store.erase("B")
    failed.run("C").undo()
    bulk.carry_out(lab.app, bulk_id)
    assert report(lab, bulk_id) == ("done", 1, [("A", True), ("B", True), ("C", True)])
    repair()
    assert failed.run("A").state == "FAILURE"


def test_a_parent_and_its_children_in_one_resume_pay_once(lab, shop):
    shop.closed = {"A", "B"}
    run = lab.start(group(shop.payout(name, run_id=name) for name in "AB"))
    bulk_id, shop.closed = begin(lab, "resume", ["A", "B", "run"]), set()
    bulk.carry_out(lab.app, bulk_id)
    assert (run.get(), shop.names("pay"), report(lab, bulk_id)) == (["A", "B"], "AB", ("done", 3, []))


def test_an_outage_is_waited_out_and_refuses_no_run(lab, failed, monkeypatch):
    def away(*_):
        monkeypatch.undo()
        lapse(lab, bulk_id)
        raise StoreUnavailable("away")

    lab.app.conf.ckpt_sweep_interval = 0.01
    bulk_id = begin(lab, "cancel")
    monkeypatch.setattr(lab.engine.store, "update_run", away)
    bulk.carry_out(lab.app, bulk_id)
    assert report(lab, bulk_id) == ("done", 3, [])


@on_each_store
def test_a_sweeper_finishes_what_is_going_and_removes_what_is_old(lab, failed, monkeypatch):
    bulk_id, sweeper = begin(lab, "cancel"), bulk.BulkSweeper(lab.app)
    lab.engine.store.backend.bulk.write("0", None, {"head": "{damaged"})
    records = bulk.records_of(lab.app, ["A"])
    proposal = bulk.propose(lab.app, "resume", records * 250, about="picked", who="ann")
    assert len(bulk.targets_of(lab.app, proposal, 90, 200)) == 160
    until(lambda: sweeper.sweep() or report(lab, bulk_id)[0] == "done")
    monkeypatch.setattr(bulk, "_PROPOSAL_LASTS", -1.0)
    until(lambda: not sweeper.sweep() and report(lab, bulk_id)[0] == "done")
    with pytest.raises(UnknownRun, match="no such bulk action"):
        bulk.read_action(lab.app, proposal.id)
    assert [(one.id, one.changed) for one in bulk.list_actions(lab.app)] == [(bulk_id, 3)]
    assert lab.engine.store.backend.bulk.read(proposal.id, ["runs 0"])[0] == {}


@pytest.mark.parametrize("when", ["before the preview", "after it", "just before the write"])
@pytest.mark.parametrize("settled", ["cancel", "skip"])
def test_a_failed_child_pays_nothing_once_its_parent_is_cancelled_or_has_skipped_it(
    lab, shop, monkeypatch, settled, when
):
    def settle():
        return parent.cancel() if settled == "cancel" else parent.skip("A", value="paid by hand")

    def update_run(update, grace, apply=lab.engine.store.update_run):
        monkeypatch.undo()
        settle()
        return apply(update, grace)

    shop.closed = {"A"}
    parent = lab.start(shop.payout("A", run_id="A"), shop.report.s())
    shop.closed = set()
    assert when != "before the preview" or settle()
    bulk_id = begin(lab, "resume", "A")
    assert when != "after it" or settle()
    if when == "just before the write":
        monkeypatch.setattr(lab.engine.store, "update_run", update_run)
    bulk.carry_out(lab.app, bulk_id)
    assert (shop.names("pay"), shop.run("A").state in ("FAILURE", "REVOKED")) == ("", True)
    assert when == "just before the write" or report(lab, bulk_id) == ("done", 0, [("A", True)])


def test_a_tolerated_child_and_a_cancelled_runs_grandchild_are_refused_and_a_failed_parent_is_noted(lab, shop):
    shop.closed = set("ABC")
    lab.start(group([shop.payout("A", run_id="A")]).set(ckpt_tolerate=True), run_id="tolerant")
    middle = chain(shop.payout("B", run_id="B"), shop.report.s(), run_id="middle")
    lab.start(middle, shop.report.s(), run_id="top").cancel()
    lab.start(shop.payout("C", run_id="C"), shop.report.s())
    bulk_id, shop.closed = begin(lab, "resume"), set()
    bulk.carry_out(lab.app, bulk_id)
    assert (shop.names("pay"), report(lab, bulk_id)) == ("C", ("done", 1, [("A", True), ("B", True), ("C", False)]))


def test_a_child_that_was_resumed_alone_cannot_be_skipped_and_is_reached_by_its_grandparents_cancel(lab, shop):
    shop.closed = {"A"}
    child = chain(shop.pay.si("A"), shop.awaited("B"), run_id="A")
    top = lab.start(chain(child, shop.report.s(), run_id="middle"), shop.report.s())
    bulk_id, shop.closed = begin(lab, "resume", "A"), set()
    bulk.carry_out(lab.app, bulk_id)
    with pytest.raises(InvalidAction, match="has been resumed, and goes on"):
        shop.run("middle").skip("A", value="paid by hand")
    top.cancel()
    assert shop.run("A").state == "REVOKED"
    top.resume()
    shop.answer("B", run_id="A")
    assert (top.state, shop.names("pay")) == ("SUCCESS", "AB")

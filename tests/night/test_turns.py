"""Who goes when: a group's places, exclusive texts and limits, with one thread."""

import io
import time
from collections import Counter

import pytest

from celery_ckpt import InvalidChain, InvalidSetting, Limit, NotSupported, Run, RunBusy, chain, chord, group
from celery_ckpt.engine import slots
from celery_ckpt.engine.limits import Turn
from celery_ckpt.model.semaphores import Entry, Holder, Rule, Semaphore
from celery_ckpt.ops import transfer
from celery_ckpt.testing.sandbox import Sandbox
from tests.night.conftest import Shop
from tests.support.kinds import on_each_store
from tests.support.lab import Lab
from tests.support.waiting import until


def assert_nothing_is_held(lab):
    assert lab.cli("limits", "--json") == []


@on_each_store
def test_a_groups_members_start_in_order_and_keep_their_place_to_their_end(lab, shop):
    run = lab.start(chord(group(shop.payout(name) for name in "ABCDE").set(ckpt_concurrency=2), shop.report.s()))
    under_way = [len({e[-1] for e in shop.log[:n]}) - sum(e.startswith("pay") for e in shop.log[:n]) for n in range(15)]
    assert (run.get(), shop.names("fetch"), max(under_way)) == (list("ABCDE"), "ABCDE", 2)
    assert_nothing_is_held(lab)


@pytest.mark.parametrize("children", [False, True])
def test_a_member_gives_up_its_place_when_it_fails_or_waits_and_takes_it_again(lab, shop, children):
    shop.closed, seen = {"B"}, []

    @lab.task
    def last(task):
        shop.answer("A", run_id="A" if children else "run")
        seen.append((shop.names("pay"), [one["waiting"] for one in lab.cli("limits", "--json")]))

    members = [shop.awaited("A", run_id="A" if children else None), shop.payout("B", run_id="B" if children else None)]
    run = lab.start(group(*members, last.s()).set(ckpt_concurrency=1))
    assert (run.state, seen, shop.names("pay")) == ("FAILURE", [("", [1])], "A")
    assert_nothing_is_held(lab)


def test_a_replacement_and_a_retry_keep_the_members_place_and_an_inner_group_has_its_own(lab, shop):
    @lab.task
    def flaky(task, name):
        shop.log.append(f"fetch {name}")
        if not task.request.retries:
            raise task.retry(countdown=60)

    shop.replacement = lambda: group(shop.payout(name) for name in "bc").set(ckpt_concurrency=1)
    lab.start(group(flaky.s("A"), shop.fan.s(), shop.fetch.s("D")).set(ckpt_concurrency=1)).get()
    assert "".join(entry[-1] for entry in shop.log) == "AAbbbcccD"


def test_a_cancelled_group_goes_on_in_order_after_a_resume(lab, shop):
    stop = lab.task(lambda task: lab.run.cancel().changed, name="stop")
    run = lab.start(group(stop.s(), *(shop.fetch.s(name) for name in "ABC")).set(ckpt_concurrency=1))
    assert (run.state, shop.log) == ("REVOKED", [])
    assert_nothing_is_held(lab)
    run.resume()
    assert (run.state, shop.names("fetch")) == ("SUCCESS", "ABC")


def take_turns(shop, names):
    return [shop.awaited(name).apply_async(run_id=name, exclusive="merchant 7") for name in names]


@on_each_store
def test_runs_with_one_text_go_one_at_a_time_in_the_order_sent(lab, shop):
    _, second, third = take_turns(shop, "ABC")
    other = shop.payout("D").apply_async(exclusive="merchant 8")
    assert (second.state, shop.names("fetch"), other.state) == ("WAITING", "AD", "SUCCESS")
    assert second.status().reason == "link 'fetch' waits for the exclusive text 'merchant 7'"
    assert [(one["holders"][0]["run"], one["waiting"]) for one in lab.cli("limits", "--json")] == [("A", 2)]
    for name in "CBA":
        shop.answer(name, run_id=name)
    assert (third.state, shop.names("pay")) == ("SUCCESS", "DABC")
    assert_nothing_is_held(lab)


def test_a_waiter_that_is_cancelled_or_rewound_blocks_nobody_and_queues_again(lab, shop):
    _, second, third, _ = take_turns(shop, "ABCD")
    second.cancel()
    third.rewind("fetch")
    second.resume()
    for name in "BCDA":
        shop.answer(name, run_id=name)
    assert shop.names("pay") == "ADCB"


def test_a_run_keeps_its_text_while_it_is_in_doubt_or_parked_even_if_it_is_cancelled(lab, shop):
    shop.silent = {"A"}
    first, second = take_turns(shop, "AB")
    for action in (lambda: shop.answer("A", run_id="A"), first.resume, first.cancel):
        action()
        assert shop.states("B")["fetch"] == "WAITING"
    first.resolve("pay", "pay", happened=True, value="A")
    assert shop.states("B")["fetch"] == "SUCCESS"
    first.resume()
    assert (first.state, lab.cli("limits", "--json")[0]["holders"][0]["run"]) == ("WAITING", second.id)


def test_a_failed_run_frees_its_text_but_not_before_its_undo_has_ended(lab, shop):
    shop.closed, shop.stuck = {"A", "B"}, {"B"}
    failed = shop.payout("A").apply_async(exclusive="x")
    undoing = shop.payout("B").apply_async(exclusive="x", undo_on_failure=True)
    waiting = shop.payout("C").apply_async(exclusive="x")
    assert (failed.state, undoing.state, waiting.state) == ("FAILURE", "FAILURE", "WAITING")
    shop.stuck = set()
    undoing.resolve("/undo/post", "reverse", happened=False)
    assert shop.calls("reverse", "pay") == ["reverse B", "pay C"]


@on_each_store
def test_if_busy_raise_names_the_holder_and_stores_nothing(lab, shop):
    def send(name):
        return shop.awaited(name).apply_async(run_id=name, exclusive="x", if_busy="raise")

    first = send("A")
    with pytest.raises(RunBusy, match="Run 'A' has the exclusive text 'x'") as raised:
        send("B")
    assert (raised.value.holder, [run["id"] for run in lab.cli("ls", "--json")]) == ("A", ["A"])
    assert send("A").id == "A"
    first.cancel()
    assert send("B").state == "WAITING"


def test_a_lone_task_can_be_exclusive(lab, shop):
    take_turns(shop, "A")
    assert shop.fetch.apply_async(["B"], exclusive="merchant 7").state == "WAITING"


def test_a_child_may_not_ask_for_an_ancestors_text(lab, shop):
    with pytest.raises(InvalidChain, match="an ancestor's"):
        lab.start(chain(shop.payout("A", run_id="inner", exclusive="x"), run_id="middle"), exclusive="x")
    shop.replacement = lambda: shop.payout("A", run_id="late", exclusive="x")
    run = lab.start(shop.fan.s(), exclusive="x")
    assert (run.state, "is an ancestor's" in str(run.result), shop.log) == ("FAILURE", True, [])


def test_children_that_would_wait_for_each_others_parents_do_not_hang(lab, shop):
    for own, other in ("xy", "yx"):
        child = chain(shop.pay.s(), run_id=f"child of {own}", exclusive=other)
        chain(shop.approve.s(own), child).apply_async(run_id=own, exclusive=own)
    for name in "xy":
        shop.answer(name, run_id=name)
    assert (shop.run("x").state, "would wait for ever" in str(shop.run("y").result)) == ("SUCCESS", True)


def test_a_child_that_waits_for_a_text_keeps_no_place_from_its_holder(lab, shop):
    run = lab.start(group(shop.awaited(n, run_id=n, exclusive="x") for n in "AB").set(ckpt_concurrency=1))
    for name in "AB":
        shop.answer(name, run_id=name)
    assert run.get() == ["A", "B"]


@on_each_store
def test_a_blocked_link_waits_with_no_attempt_and_takes_all_its_limits_or_none(lab, shop):
    seen, sent = [], []
    both = lab.task(lambda task: "both", name="both", ckpt_limits=[Limit(concurrency=1, key=key) for key in "ba"])
    other = lab.task(lambda task: "other", name="other", ckpt_limits=Limit(concurrency=1, key="b"))

    @lab.task(ckpt_limits=[Limit(concurrency=1, key="a")])
    def holder(task):
        sent.append(chain(both.s()).delay())
        [link] = sent[0].status().links
        seen.extend([link.state, link.attempts, sent[0].status().reason, chain(other.s()).delay().state])

    lab.start(holder.s())
    assert seen == ["WAITING", 0, "link 'both' waits for the limit 'a' (concurrency=1)", "SUCCESS"]
    assert (sent[0].get(), sent[0].status().links[0].attempts) == ("both", 1)
    assert_nothing_is_held(lab)


def test_waiters_are_woken_in_order_past_those_that_were_cancelled_or_rewound(lab, shop):
    @lab.task(ckpt_limits=[Limit(concurrency=1, key=lambda name: name.isupper() * "upper" or "lower")])
    def limited(task, name):
        shop.log.append(f"fetch {name}")
        if name == "A":
            runs = {other: chain(limited.s(other)).apply_async(run_id=other) for other in "BCDEz"}
            runs["B"].cancel()
            runs["C"].rewind("limited")

    lab.start(limited.s("A"))
    assert shop.names("fetch") == "AzDEC"
    shop.run("B").resume()
    assert shop.names("fetch") == "AzDECB"


@pytest.mark.parametrize("epochs_behind", [0, 1])
def test_a_stalled_copy_of_a_message_leaves_its_link_to_be_woken(lab, monkeypatch, epochs_behind):
    lab.app.conf.ckpt_sweep_interval = 0.1
    limit, takes, take = Limit(concurrency=1, key="a"), [], Turn._take
    waiter = lab.task(lambda task: "done", name="waiter", ckpt_limits=[limit])

    @lab.task(ckpt_limits=[limit])
    def holder(task):
        monkeypatch.setattr(Turn, "_take", lambda *given: takes.append(given) or take(*given))
        chain(waiter.s()).apply_async(run_id="waiter")
        monkeypatch.setattr(slots, "wake", lambda *_: [])  # whoever frees the slot dies before it wakes the waiter

    lab.start(holder.s())
    monkeypatch.undo()
    [(turn, entry, position)], run = takes, Run("waiter", lab.app)
    assert run.state == "WAITING"
    take(turn, entry._replace(epoch=entry.epoch - epochs_behind), position)
    turn.end(has_ended=False)
    until(lambda: lab.engine.publisher.run_eagerly(run.id) or run.state == "SUCCESS")  # which sweeps
    assert_nothing_is_held(lab)


def test_dropping_a_woken_waiter_leaves_the_slot_that_it_took_at_the_same_moment(lab):
    entry = Entry("owner", "run", "link", 1)
    semaphore = Semaphore(Rule("concurrency", "a", "a", size=2), first_waiters=lambda _: [(entry, 0.0)])
    semaphore.hold(entry, 1.0)
    semaphore.drop(semaphore.fill(1.0, lab.engine.settings))
    assert (semaphore.has("owner"), semaphore.woken) == (True, [])


def test_a_link_that_a_replan_drops_and_brings_back_repeats_no_epoch(lab, monkeypatch):
    first, second = (lab.task(lambda task: 1, name=name).si() for name in "ab")
    monkeypatch.setattr(lab.engine.publisher, "run_eagerly", lambda run_id: None)
    run = lab.start(first)
    run.replan(chain(second)), run.replan(chain(first))
    assert [link.epoch for link in lab.engine.store.read("run").links] == [2]


def test_a_crash_leaks_no_slot(lab):
    limited = lab.task(lambda task: "done", name="limited", ckpt_limits=[Limit(concurrency=1)])
    lab.crash_at("after_claim")
    lab.crash_at("after_commit")
    assert lab.start(limited.s(), limited.si()).get() == "done"
    assert_nothing_is_held(lab)


def test_the_sandbox_moves_its_clock_for_a_rate_and_for_each_throttle(lab, request):
    @lab.task(ckpt_limits=[Limit(rate="1/h")])
    def call(task):
        task.ckpt.throttle()

    request.addfinalizer((sandbox := Sandbox(lab.app)).close)
    status = sandbox.run(chain(call.si(), call.si())).run.status()
    assert round((status.updated_at - status.created_at).total_seconds() / 3600) == 3
    assert call() is None


def test_eager_mode_keeps_to_a_rate(lab):
    starts = []
    call = lab.task(lambda task: starts.append(time.monotonic()), name="call", ckpt_limits=[Limit(rate="10/s")])
    began = time.monotonic()
    lab.start(group(call.s() for _ in range(4))).get()
    assert starts[-1] - began > 0.29


@pytest.mark.parametrize("key", [lambda name: name["id"], lambda name: None, lambda: "x"])
def test_a_key_function_that_goes_wrong_fails_the_link_before_its_body(lab, shop, key):
    def body(task, name):
        shop.log.append(name)

    run = lab.start(lab.task(body, ckpt_limits=[Limit(concurrency=1, key=key)]).s("A"))
    assert (type(run.result), "The key of a limit of body" in str(run.result), shop.log) == (InvalidSetting, True, [])
    lab.task(body, ckpt_limits=[Limit(concurrency=1, key=str)])
    run.resume()
    assert shop.log == ["A"]


def test_two_numbers_for_one_key_are_refused_but_a_deploy_may_change_the_number(lab):
    def outer(task, _):
        return chain(lab.app.tasks["inner"].s("bank")).delay().status().links[0].error

    lab.task(lambda task, _: None, name="inner", ckpt_limits=[Limit(concurrency=3, key=str)])
    by_function = lab.task(outer, ckpt_limits=[Limit(concurrency=2, key=str)])
    assert "One key has two numbers" in lab.start(by_function.s("bank")).get()
    first = lab.task(lambda task: None, name="first", ckpt_limits=[Limit(rate="1000/d", key="ledger")])
    lab.start(first.s(), run_id="before")
    lab.task(lambda task: None, name="second", ckpt_limits=[Limit(rate="2/s", key="ledger")])
    with pytest.raises(InvalidSetting, match=r"second has the limit 'ledger' \(rate=2/s\), and first has"):
        lab.start(first.s(), run_id="refused")
    assert "two numbers" in lab.cli("check", code=1)


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"concurrency": 0},
        {"concurrency": True},
        {"concurrency": "3"},
        {"rate": "0/s"},
        {"rate": "10"},
        {"rate": 10},
        {"rate": "1/week"},
        {"concurrency": 1, "key": ""},
        {"concurrency": 1, "key": 7},
    ],
)
def test_a_bad_limit_is_refused(given):
    with pytest.raises(InvalidSetting, match="A Limit"):
        Limit(**given)


def test_what_would_get_past_a_limit_is_refused(lab, shop):
    limited = lab.task(lambda task, item: item, name="limited", ckpt_limits=[Limit(concurrency=1)])
    with pytest.raises(NotSupported, match="ckpt_limits"):
        lab.start(limited.chunks([(1,), (2,)], 1))
    for canvas in (group(shop.fetch.s("A"), shop.fetch.s("B")), group([shop.fetch.s("A")]), shop.fetch.s("A")):
        with pytest.raises(InvalidChain, match="ckpt_concurrency"):
            lab.start(canvas.set(ckpt_concurrency=0), shop.report.s())
    with pytest.raises(InvalidChain, match="outside a run"):
        limited.apply_async([1], ckpt_tolerate=True)
    with pytest.raises(InvalidSetting, match="ckpt_limits"):
        lab.task(lambda task: None, name="bad", ckpt_limits=[3])


def test_an_import_keeps_a_texts_holder_and_its_line(lab, shop, request):
    shop.closed = {"X"}
    for name in "XABC":
        lab.start(shop.awaited(name) if name == "A" else shop.payout(name), run_id=name, exclusive="merchant")
    exported = "".join(transfer.export_runs(lab.app, complain=pytest.fail)).encode()
    request.addfinalizer((other := Lab({"ckpt_store_url": None})).close)
    moved = Shop(other)
    assert [name for name, _ in transfer.import_runs(other.app, io.BytesIO(exported))] == [*"CBAX"]
    other.engine.publisher.run_eagerly("C")
    assert moved.log == []
    moved.answer("A", run_id="A")
    assert moved.names("pay") == "ABC"


def test_a_wide_group_is_blocked_though_a_sweeper_keeps_taking_some_of_its_links(lab, shop, monkeypatch):
    store, names = lab.engine.store, [f"m{number}" for number in range(300)]
    taken = iter([set(names[start % 300 :][:50]) for start in range(0, 5000, 50)])

    def block(seen, links, *rest, block=store.block):
        return block(seen, links, *rest) if next(taken).isdisjoint(link.name for link in links) else None

    monkeypatch.setattr(store, "block", block)
    monkeypatch.setattr(lab.engine.publisher, "run_eagerly", lambda run_id: None)
    lab.start(group(shop.fetch.si(name).set(ckpt_name=name) for name in names).set(ckpt_concurrency=1))
    assert Counter(shop.states().values()) == {"QUEUED": 1, "WAITING": 299}


def test_sweeps_look_at_a_few_holders_each_and_come_to_all():
    semaphore = Semaphore(holders=[Holder(Entry(str(owner), run), 0.0) for owner in range(12) for run in "ab"])
    looks = [semaphore.next_to_look_at() for _ in range(3)]
    assert ([*map(len, looks)], {one for look in looks for one in look}) == ([10] * 3, set(semaphore.holders))


def test_a_place_from_before_a_rewind_is_not_kept_for_a_member_that_is_now_in_another_group(lab, shop):
    def leave_behind(semaphores, now):
        semaphores[0].rule = rule
        semaphores[0].hold(Entry("C", "run", "C"), now)

    rule = Rule("group", "group 1 of run 'run'", "the first inner group", 1)
    lab.engine.store.backend.change_semaphores([rule.key], leave_behind)
    inner = (group(shop.pay.si(name).set(ckpt_name=name) for name in names) for names in ("AB", "CD"))
    run = lab.start(group(chord(one.set(ckpt_concurrency=1), shop.report.s()) for one in inner).set(ckpt_concurrency=1))
    assert (run.state, shop.names("pay")) == ("SUCCESS", "ABCD")


@pytest.mark.parametrize("by", ["a limit", "a text"])
def test_a_waiter_whose_place_in_line_is_lost_before_it_is_blocked_is_in_line_again(lab, shop, monkeypatch, by):
    store, options = lab.engine.store, {"exclusive": "text"} if by == "a text" else {}
    task = lab.task(lambda task: "done", name="work", ckpt_limits=[Limit(concurrency=1)] * (by == "a limit"))
    lab.crash_at("after_claim")
    lab.abandon(task.s(), run_id="run", **options)

    def go_back_and_block(*arguments, block=store.block):
        with store.backend.database.transaction("write") as connection:
            connection.exec_driver_sql("DELETE FROM ckpt_waiters")
        return block(*arguments)

    monkeypatch.setattr(store, "block", go_back_and_block)
    second = chain(task.s()).apply_async(**options)
    assert (second.state, [one["waiting"] for one in lab.cli("limits", "--json")]) == ("WAITING", [1])


@on_each_store
def test_a_member_that_waits_for_an_outer_place_gives_up_an_inner_one(lab, shop, monkeypatch):
    """It has failed, and is resumed before anyone has freed its inner place, for which the outer one's holder waits."""

    def needs_place(review, holder, needs=slots._Review._needs_place):
        return review._rule.name.startswith("group 1") or needs(review, holder)

    shop.closed = {"A"}
    inner = group(shop.pay.si(name) for name in "AB").set(ckpt_concurrency=1)
    with monkeypatch.context() as patch:
        patch.setattr(slots._Review, "_needs_place", needs_place)
        run = lab.start(group(inner, shop.pay.si("C")).set(ckpt_concurrency=1))
        shop.closed = set()
        run.resume()
        assert [link.blocked_by[:18] for link in run.status().links[:2]] == ["a place in group 2", "a place in group 1"]
    lab.engine.publisher.run_eagerly("run")
    assert (run.state, sorted(shop.names("pay"))) == ("SUCCESS", ["A", "B", "C"])

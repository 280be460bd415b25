"""Lone tasks, our tasks in stock canvases, and our chain inside them."""

from collections import Counter

import celery
import pytest
from celery.beat import Scheduler

from celery_ckpt import chain
from tests.support.site import LEASE, result
from tests.support.waiting import holds, until


def get(outcome):
    return outcome.get(timeout=60)


@pytest.mark.parametrize("point", ["after_claim", "after_commit"])
def test_a_stock_chain_with_early_acks_outlives_a_killed_worker(site, n, point):
    site.two_workers()
    site.out.set(f"kill worker {point} work")
    steps = celery.chain(site.tasks.count.s(0), site.tasks.work.si([], "b"), n("lone c"))
    assert get(steps.delay()) == {"lone c": [["b"]]}
    assert site.out.names() == (["killed", "b"] if point == "after_claim" else ["b", "killed"]) + ["lone c"]


def test_the_same_stock_chain_object_sent_twice_runs_twice_in_full(site, n):
    site.worker()
    steps = n("lone a") | n("lone b")
    steps.freeze()
    for times in (1, 2):
        outcome = steps.delay()
        until(lambda times=times: len(site.out.effects("lone b")) == times)
    assert len({effect["id"] for effect in site.out.effects("lone b")}) == 1
    assert site.out.names() == ["lone a", "lone b"] * 2
    assert result(site.run(outcome.id)) == {"lone b": ["lone a"]}


@pytest.mark.parametrize("by_name", [False, True], ids=["with a delivery id", "with none"])
def test_a_copy_of_a_lone_task_is_skipped(site, by_name):
    def send(name):
        options = {"kwargs": {"name": name}, "task_id": "reused"}
        return site.app.send_task("tests.node", **options) if by_name else site.tasks.node.apply_async(**options)

    outcome = send("first")
    with site.broker.client() as redis:
        redis.lpush("celery", redis.lindex("celery", 0))
    send("second")
    site.worker().assert_log_exists("dropped a message")
    assert get(outcome) == "first"
    until(lambda: site.out.names() == ["first", "second"])


def test_a_lone_task_retries_fails_and_resumes_and_its_canvas_goes_on(site, n):
    site.worker()
    failing = site.tasks.autoretrying.s([], "a", fail_until="fixed").on_error(site.tasks.errback.s())
    outcome = (failing | n("lone b")).delay()
    with pytest.raises(Exception, match="declined"):
        get(outcome)
    until(lambda: site.out.effects("errback"))
    site.out.set("fixed")
    site.run(outcome.parent.id).resume()
    assert until(lambda: site.out.effects("lone b"))[0]["inputs"] == [["a"]]
    assert Counter(site.out.names()) == {"a": 4, "errback": 1, "lone b": 1}


def test_a_lone_tasks_time_limit_fires_its_errback_once(site):
    site.worker()
    outcome = site.tasks.work.apply_async(([], "a", "never"), time_limit=1, link_error=site.tasks.errback.s())
    until(lambda: site.out.effects("errback"))
    holds(lambda: site.out.names() == ["a", "errback"], 1.5 * LEASE)
    assert outcome.state == site.run(outcome.id).state == "FAILURE"


def test_lone_tasks_in_a_stock_chord_and_one_that_replaces_itself(site, n):
    site.worker(concurrency=2)
    site.out.set("kill child after_body work")
    members = [
        site.tasks.work.s([], "w"),
        site.tasks.become.s(canvas=celery.group(n("x"), n("y"))),
        n("z", "stock_node"),
    ]
    assert get(celery.chord(members, n("lone body")).delay()) == {"lone body": [[["w"], ["x", "y"], "z"]]}


def test_a_lone_task_can_end_its_stock_chain(site, n):
    site.worker()
    outcome = (site.tasks.work.s([], "a", do="end the chain") | n("lone b")).delay()
    assert get(outcome.parent) == ["a"]
    holds(lambda: site.out.names() == ["a"], LEASE)


def test_our_chain_in_a_stock_chain_group_and_chord(site, n):
    site.worker(concurrency=2)

    def plain(name):
        return n(name, "stock_node")

    ours = chain(n("a"), n("b"))
    assert get(celery.chain(plain("p"), plain("q"), ours, plain("r")).delay()) == {
        "r": [{"b": [{"a": [{"q": ["p"]}]}]}]
    }
    assert get(celery.group(ours, plain("p")).delay()) == [{"b": ["a"]}, "p"]
    assert get(celery.chord([ours, plain("p")], chain(n("c"))).delay()) == {"c": [[{"b": ["a"]}, "p"]]}
    with pytest.raises(ValueError, match="a failed"):
        get(celery.chain(plain("p"), plain("q"), chain(n("a", fail_until="never")), plain("r")).delay())


def test_a_stock_canvas_around_a_run_goes_on_once_for_each_submission(site, n):
    site.worker()
    ours = chain(n("a")).set(run_id="night")
    for times in (1, 2):
        assert get(celery.chord([ours], n("after", "stock_node")).delay()) == {"after": [["a"]]}
        assert Counter(site.out.names()) == {"a": 1, "after": times}
    site.run("night").rewind("a")
    result(site.run("night"))
    holds(lambda: Counter(site.out.names()) == {"a": 2, "after": 2}, 1.5 * LEASE)


def test_our_chain_as_a_callback_and_from_beat(site, n):
    site.worker()
    n("p", "stock_node").apply_async(link=chain(n("a")))
    assert until(lambda: site.out.effects("a"))[0]["inputs"] == ["p"]

    site.app.add_periodic_task(60, chain(n("b"), n("c")), name="nightly")
    scheduler = Scheduler(site.app)
    runs = [scheduler.apply_async(scheduler.schedule["nightly"], producer=scheduler.producer) for _ in range(2)]
    assert [result(run) for run in runs] == [{"c": ["b"]}] * 2
    assert len(site.out.effects("c")) == 2


def test_a_canvas_that_is_sent_again_after_a_failure_goes_on_in_place_of_the_first(site, n):
    site.worker()

    def send():
        ours = chain(n("a", fail_until="fixed")).set(run_id="night")
        return celery.chain(n("before", "stock_node"), ours, n("after", "stock_node")).delay()

    with pytest.raises(ValueError, match="a failed"):
        get(send())
    site.out.set("fixed")
    get(send())
    until(lambda: not site.store.read("night").run.notices)
    assert get(n("last", "stock_node").delay()) == "last"
    assert len(site.out.effects("after")) == 1


def test_a_stock_canvas_that_cannot_go_on_fails_and_fires_its_errback(site, n):
    site.worker()
    with pytest.raises(TypeError):
        get((n("lone a") | site.tasks.join_late.s()).on_error(site.tasks.errback.s()).delay())
    until(lambda: site.out.effects("errback"))


def test_our_chain_does_not_swallow_the_plain_tasks_that_celery_joins_to_it(site, n):
    site.worker()
    header, tail = celery.group(n("x", "stock_node"), n("y", "stock_node")), n("p", "stock_node")
    assert get(celery.chain(header, chain(n("a")), tail).delay()) == {"p": [{"a": [["x", "y"]]}]}
    assert get(celery.chain(site.tasks.stock_become.s(canvas=chain(n("a"))), tail).delay()) == {"p": ["a"]}


def test_a_lone_task_still_has_its_chord_after_a_retry(site, n):
    site.worker()
    assert sorted(
        get(celery.chord([site.tasks.join_late.s()], n("body", "stock_node")).delay())["body"][0], key=str
    ) == [None, "lone added"]


def test_a_lone_task_that_was_terminated_resumes(site, n):
    site.worker()
    sent = n("lone a", gate="go").delay()
    until(site.out.effects)
    sent.revoke(terminate=True)
    until(lambda: site.run(sent.id).state == "REVOKED")
    site.out.set("go")
    site.run(sent.id).resume()
    assert result(site.run(sent.id)) == "lone a"

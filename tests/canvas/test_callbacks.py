"""Callbacks and errbacks come from the store, so they outlast crashes and resumes."""

from collections import Counter

import pytest
from celery import chord, group

from celery_ckpt import chain
from celery_ckpt.engine.outbox import send_notices
from celery_ckpt.model.records import Notice
from tests.store import driving
from tests.support.site import LEASE, result, stopped
from tests.support.waiting import holds, until


def test_an_errback_fires_for_each_failure_and_not_for_a_retry(site):
    site.worker()
    failing = site.chain("a", task="autoretrying", a={"fail_until": "fixed"}).on_error(site.tasks.errback.s())
    run = failing.delay()
    for failures in (1, 2):
        stopped(run)
        until(lambda failures=failures: len(site.out.effects("errback")) == failures)
        assert len(site.out.effects("a")) == 3 * failures
        if failures == 2:
            site.out.set("fixed")
        run.resume()
    assert result(run) == ["a"]
    assert [effect["error"] for effect in site.out.effects("errback")] == ["declined with 51"] * 2


def test_an_errback_fires_for_a_crash_cap_that_a_sweeper_finds(site, n):
    site.two_workers()
    site.out.set("kill worker after_claim a")
    run = site.chain("a", task="fragile").apply_async(link_error=[site.tasks.errback.s(), n("lone by id")])
    [effect] = until(lambda: site.out.effects("errback"))
    assert "crashed 1 time" in effect["error"]
    assert effect["id"] == run.status().links[0].task_id
    assert until(lambda: site.out.effects("lone by id"))[0]["inputs"] == [effect["id"]]


def test_an_errback_from_a_sweeper_outlasts_a_child_that_dies_as_it_takes_the_message(site):
    site.worker()
    site.out.set("kill child after_claim a")
    site.out.set("kill child before storing celery_ckpt.errbacks")
    site.chain("a", task="fragile").on_error(site.tasks.errback.s()).delay()
    [effect] = until(lambda: site.out.effects("errback"))
    assert "crashed 1 time" in effect["error"]
    assert [kill["point"] for kill in site.out.effects("killed")] == ["after_claim", "before storing"]


def test_errbacks_around_a_group_fire_once_and_a_members_own_for_each(site, n):
    site.worker()

    def errback(name):
        return site.tasks.errback.s(name=name)

    members = [n(name, fail_until="never").on_error(errback("member")) for name in "xy"]
    stopped(chain(chord(members, n("body").on_error(errback("body's")))).on_error(errback("chain's")).delay())
    expected = {"x": 1, "y": 1, "member": 2, "body's": 1, "chain's": 1}
    until(lambda: Counter(site.out.names()) == expected)
    holds(lambda: Counter(site.out.names()) == expected, 1.5 * LEASE)


def test_callbacks_outlast_a_resume_and_a_kill_after_the_commit(site, n):
    site.worker(concurrency=2)
    first = n("a", fail_until="fixed")
    first.link(n("lone of a"))
    run = chain(first, group(n("x"), n("y"))).apply_async(link=n("lone of all"))
    stopped(run)
    site.out.set("fixed")
    site.out.set("kill child after_commit a")
    run.resume()
    assert until(lambda: site.out.effects("lone of a"))[0]["inputs"] == ["a"]
    assert until(lambda: site.out.effects("lone of all"))[0]["inputs"] == [result(run)]
    holds(lambda: len(site.out.effects("lone of a") + site.out.effects("lone of all")) == 2, 1.5 * LEASE)


@pytest.mark.no_resends
def test_a_callback_that_is_sent_twice_runs_once(site, n):
    first = n("a")
    for callback in (n("lone"), group(n("lone x"), n("lone y")), chain(n("ours"))):
        first.link(callback)
    site.worker()
    run = chain(first).delay()
    expected = {"a": 1, "lone": 1, "lone x": 1, "lone y": 1, "ours": 1}
    until(lambda: Counter(site.out.names()) == expected)
    # As after a crash between sending it and noting that.
    assert send_notices(site.engine, run.id, [Notice("callbacks", run.status().revision, "a", 0)])
    until(lambda: site.dropped() == 3)
    assert Counter(site.out.names()) == expected


@pytest.mark.no_resends
def test_a_callback_that_cannot_be_sent_does_not_make_the_others_repeat(site, n):
    site.worker()
    run = chain(n("a")).apply_async(
        link=[n("before", "stock_node"), site.tasks.join_late.s(), n("after", "stock_node")]
    )
    result(run)
    until(lambda: len(site.out.effects()) == 3 and not site.store.read(run.id).run.notices)
    assert sorted(site.out.names()) == ["a", "after", "before"]


def test_a_notice_goes_on_from_the_part_that_failed(site, n, monkeypatch):
    given, outages = [], [OSError()]

    def second():
        if outages:
            raise outages.pop()
        given.append(2)

    monkeypatch.setattr(site.engine.publisher, "notice_steps", lambda *_, **__: [lambda: given.append(1), second])
    driving.create(site.store, graph={"a": ""}, a={"has_callbacks": True})
    driving.run_link(site.store, "a")
    assert [send_notices(site.engine, "run", site.store.read("run").run.notices) for _ in range(3)] == [0, 1, 0]
    assert given == [1, 2]


def test_an_errback_that_kills_its_process_costs_only_pool_children(make_site):
    site = make_site(ckpt_max_crashes=2)
    worker = site.worker()
    site.chain("a", a={"fail_until": "never"}).on_error(site.tasks.errback.s(name="deadly")).delay()
    until(lambda: len(site.store.runs("FAILURE", 9)) == 2)
    assert (len(site.out.effects("deadly")), worker.container.status) == (3, "running")


def test_an_errback_runs_on_its_links_queue_whichever_service_finds_the_crash(site):
    site.worker("-Q", "another service", test_without_errback=True)
    site.worker()
    site.out.set("kill worker after_claim a")
    stopped(site.chain("a", task="fragile").on_error(site.tasks.errback.s()).delay())
    site.worker()
    assert "crashed 1 time" in until(lambda: site.out.effects("errback"))[0]["error"]


def test_errbacks_around_a_group_outlast_a_cancel_and_forget_what_was_rewound(site, n):
    site.worker(concurrency=2)
    first = site.tasks.work.si([], "a", fail_until="a works").set(ckpt_name="a")
    site.out.set("a works")
    run = chain(first, group(n("b", fail_until="never"), n("c", gate="go"))).on_error(site.tasks.errback.s()).delay()
    until(lambda: [link.state for link in run.status().links] == ["SUCCESS", "FAILURE", "STARTED"])
    run.cancel()
    site.out.set("go")
    until(lambda: site.out.effects("errback") and not site.store.read(run.id).run.notices)
    site.out.take("a works")
    run.rewind("a")
    stopped(run)
    until(lambda: not site.store.read(run.id).run.notices)
    assert [effect["error"] for effect in site.out.effects("errback")] == ["b failed", "declined with 51"]

"""`progress`, `result_of`, `effects_of`, `self.ckpt.run` and `aget`."""

import asyncio
import threading
from dataclasses import asdict

import pytest
from celery.exceptions import TaskRevokedError
from celery.exceptions import TimeoutError as CeleryTimeoutError

from celery_ckpt import Failed, InvalidAction, InvalidBoundary, Run, UnknownRun, group
from tests.night.conftest import Declined
from tests.support.kinds import on_each_store
from tests.support.waiting import TIMEOUT, until


@on_each_store
def test_progress_counts_links_and_has_the_reports_of_its_own_running_ones(lab, shop):
    seen = []

    @lab.task
    def work(task):
        run = task.ckpt.run
        seen.append(run.progress().running)
        task.ckpt.progress(3, 10)
        seen.append(until(lambda: (found := run.progress()).running["work"] and found))

    shop.closed |= {"bad", "tolerated"}
    shop.silent.add("doubtful")
    lab.crash_at("after_claim")
    lab.abandon(shop.fetch.s("elsewhere"), run_id="run 2")
    members = [shop.fetch.s("a"), shop.pay.s("bad"), shop.pay.s("tolerated").set(ckpt_tolerate=True)]
    run = lab.start(group(*members, shop.approve.s("a"), shop.pay.s("doubtful"), work.s()), shop.report.s())
    counts = {"done": 1, "failed": 3, "waiting": 1, "parked": 0, "total": 7}
    assert (seen[0], asdict(seen[1])) == ({"work": None}, counts | {"state": "STARTED", "running": {"work": (3, 10)}})
    run.resume()
    assert asdict(run.progress()) == counts | {"state": "PARKED", "done": 2, "failed": 2, "parked": 1, "running": {}}
    with pytest.raises(UnknownRun):
        Run("none", lab.app).progress()


@on_each_store
def test_one_links_result_and_effects(lab, shop):
    shop.closed.add("b")
    shop.replacement = lambda: group(shop.post.si("m"), shop.approve.si("m"))
    tolerated = shop.pay.si("b").set(ckpt_tolerate=True)
    run = lab.start(shop.post.s("a"), tolerated, shop.fan.si(), shop.report.s())
    assert (run.result_of("post"), run.effects_of("post"), run.effects_of("pay")) == ("a", {"post": "a"}, {})
    assert isinstance(run.result_of("pay"), Failed)
    for link, cause in (
        ("report", "is PENDING"),
        ("fan", "replacement has no result"),
        ("pots", "Did you mean 'post'"),
    ):
        with pytest.raises(InvalidAction, match=cause):
            run.result_of(link)
    with pytest.raises(InvalidAction, match="no link named"):
        run.effects_of("pots")
    run.signal("approval", True, subject="m")
    assert run.result_of("fan") == ["m", "m"]
    shop.closed.add("c")
    shop.replacement = lambda: shop.pay.si("c")
    run.rewind("fan")
    assert run.effects_of("fan/post") == {"post": "m"}


def test_a_result_that_is_none_or_dropped(lab, shop):
    nothing = lab.task(lambda task: None, name="nothing")
    large = lab.task(lambda task, _: "large", name="large", ckpt_keep_result=False)
    run = lab.start(nothing.s(), large.s(), shop.fetch.s())
    assert run.result_of("nothing") is None
    with pytest.raises(InvalidAction, match="ckpt_keep_result"):
        run.result_of("large")


def test_a_link_has_its_run_wherever_that_is_kept(lab):
    own = lab.task(lambda task: [task.ckpt.run.id, task.ckpt.run.status().tags], name="own")
    assert lab.start(own.s(), tags={"a": "b"}).get() == ["run", {"a": "b"}]
    lab.app.conf.task_always_eager = False
    assert own.apply(run_id="in memory").get() == ["in memory", {}]
    with pytest.raises(InvalidBoundary, match="called as a function"):
        own()


def test_aget_ends_as_get_does(lab, shop):
    shop.closed.add("b")
    done, failed = lab.start(shop.pay.s("a"), run_id="done"), lab.start(shop.pay.s("b"), run_id="failed")
    waiting = lab.start(shop.approve.s("c"))

    async def story():
        assert await done.aget(timeout=0) == "a"
        assert isinstance(await failed.aget(propagate=False), Declined)
        with pytest.raises(Declined):
            await failed.aget()
        with pytest.raises(UnknownRun):
            await Run("none", lab.app).aget()
        with pytest.raises(CeleryTimeoutError, match="It goes on"):
            await waiting.aget(timeout=0.02)
        leaving, staying = asyncio.create_task(waiting.aget()), asyncio.create_task(waiting.aget(TIMEOUT))
        await done.aget()
        leaving.cancel()
        waiting.cancel()
        with pytest.raises(TaskRevokedError):
            await staying

    asyncio.run(story())

    async def abandon():
        return asyncio.create_task(lab.start(shop.approve.s("d"), run_id="left").aget()), await done.aget()

    assert asyncio.run(abandon())[0].cancelled()


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_many_waiters_share_a_thread_and_a_connection_and_outlast_an_outage(make_site, proxy_for, store):
    site = make_site(store)
    runs = [site.chain("a").apply_async(run_id=f"run {number}") for number in range(20)]
    proxy = proxy_for(site)
    site.app.conf.ckpt_store_url = proxy.url

    async def story():
        threads = threading.active_count()
        waiters = [asyncio.create_task(Run(run.id, site.app).aget(TIMEOUT)) for run in runs * 25]
        while len(proxy.round_trips) < 30:
            await asyncio.sleep(0.01)
        # The proxy has two threads for each connection.
        assert threading.active_count() - threads <= 2 + 2
        proxy.cut_all()
        site.launch()
        return await asyncio.gather(*waiters)

    assert asyncio.run(story()) == [["a"]] * 500

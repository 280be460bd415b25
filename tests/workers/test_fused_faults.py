"""A fused link has no message of its own, and keeps and loses its lease as any other does."""

import pytest

from celery_ckpt import LinkFailed, chain
from tests.support.site import LEASE, link_of, result
from tests.support.waiting import holds, until


@pytest.mark.parametrize(("store", "pool"), [("postgres", "prefork"), ("redis", "threads"), ("mariadb", "prefork")])
def test_a_long_one_keeps_its_lease(make_site, store, pool):
    site = make_site(store, fuse=True)
    site.two_workers(pool=pool)
    run = site.chain("abc", b={"gate": "go"}).delay()
    until(lambda: site.out.effects("b"))
    holds(lambda: link_of(run, "b").crashes == 0, 2.5 * LEASE)
    site.out.set("go")
    assert result(run) == ["a", "b", "c"]
    assert site.out.names() == ["a", "b", "c"]


def test_a_dead_child_is_charged_to_the_link_that_was_running_without_waiting_for_its_lease(make_site):
    site = make_site(fuse=True, ckpt_lease=3600)
    site.worker()
    run = site.chain("abc", b={"task": "fragile", "die_until": "fixed"}).delay()
    with pytest.raises(LinkFailed, match=r"link 'b'.*crashed 1 time"):
        result(run)
    site.out.set("fixed")
    run.resume()
    assert result(run) == ["a", "b", "c"]
    assert site.out.names() == ["a", "b", "b", "c"]


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_a_worker_that_thaws_in_one_neither_commits_it_nor_goes_on(make_site, store):
    site = make_site(store, fuse=True)
    site.two_workers()
    run = site.chain("abc", b={"gate": "go", "do": "sign"}, c={"gate": "go on"}).delay()
    until(lambda: site.out.effects("b"))
    frozen = site.worker_of(run, "b")
    frozen.kill("SIGSTOP")
    site.out.set("go")
    until(lambda: site.out.effects("c"))
    frozen.kill("SIGCONT")
    frozen.assert_log_exists("lost its lease")
    site.out.set("go on")
    assert result(run) == ["a", site.out.effects("b")[1]["pid"], "c"]
    assert site.out.names() == ["a", "b", "b", "c"]


def test_a_worker_that_thaws_between_two_links_does_not_start_the_one_that_it_had_claimed(make_site):
    site = make_site("postgres", fuse=True)
    site.two_workers()
    site.out.set("freeze after_commit a")
    run = site.chain("abc").delay()
    assert result(run) == ["a", "b", "c"]
    frozen = site.worker_of(run, "a")
    frozen.kill("SIGCONT")
    frozen.assert_log_exists("lost its lease")
    assert site.out.names() == ["a", "frozen", "b", "c"]


@pytest.mark.no_resends
@pytest.mark.parametrize("store", ["postgres", "mariadb", "redis"])
def test_the_reply_to_a_commit_and_claim_is_lost(make_site, proxy_for, store):
    site = make_site(store, fuse=True)
    proxy = proxy_for(site)
    site.worker(ckpt_store_url=proxy.url)
    proxy.lose_reply_after(*proxy.commit_cue(store))
    assert result(site.chain("abc").delay()) == ["a", "b", "c"]
    assert proxy.struck.is_set()
    assert site.received() == 1
    assert site.out.names() == ["a", "b", "c"]


def test_a_plan_that_is_mostly_fused_needs_no_more_stack_than_a_short_one(site):
    site.worker()
    assert result(chain(site.tasks.count.s(0), *(site.tasks.count.s() for _ in range(1499)), fuse=True).delay()) == 1500

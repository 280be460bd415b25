"""The store goes away, loses a reply, or has a client freeze on it."""

import time
from collections import Counter

import pytest

from celery_ckpt import StoreUnavailable, chain
from tests.support.kinds import SERVER_STORES
from tests.support.servers.redis import Redis, Replicated
from tests.support.site import LEASE, link_of, result
from tests.support.waiting import holds, until


@pytest.mark.parametrize(
    ("store", "fault"), [*((store, "crash") for store in SERVER_STORES), ("mariadb", "freeze"), ("redis", "freeze")]
)
def test_an_outage_longer_than_a_lease_repeats_no_body_and_takes_no_lease(make_site, shared_server, store, fault):
    site, server = make_site(store), shared_server(store)
    site.two_workers(concurrency=2)
    ending = site.chain("ab", a={"gate": "during"}).delay()
    running = site.chain("cd", c={"gate": "after"}).delay()
    until(lambda: len(site.out.effects()) == 2)
    # Long enough for both workers to be allowed to take leases.
    holds(lambda: len(site.out.effects()) == 2, LEASE)

    server.stop() if fault == "crash" else server.process.kill("SIGSTOP")
    try:
        site.out.set("during")
        holds(lambda: len(site.out.effects()) == 2, 1.5 * LEASE)
    finally:
        server.start() if fault == "crash" else server.process.kill("SIGCONT")

    assert result(ending) == ["a", "b"]
    holds(lambda: link_of(running, "c").crashes == 0, 1.5 * LEASE)
    site.out.set("after")
    assert result(running) == ["c", "d"]
    assert Counter(site.out.names()) == dict.fromkeys("abcd", 1)


@pytest.mark.parametrize("store", ["postgres", "mariadb"])
def test_a_stall_of_only_the_writes_takes_no_lease(make_site, shared_server, store):
    site = make_site(store)
    site.two_workers()
    run = site.chain("a", a={"gate": "go"}).delay()
    until(site.out.effects)
    holds(lambda: len(site.out.effects()) == 1, LEASE)
    with shared_server(store).writes_stalled():
        holds(lambda: len(site.out.effects()) == 1, 2 * LEASE)
    holds(lambda: link_of(run, "a").crashes == 0, LEASE)
    site.out.set("go")
    assert result(run) == ["a"]


def test_a_worker_goes_on_with_new_runs_after_redis_has_lost_its_data(make_site, own):
    server = own(Redis())
    site = make_site(None, **server.new_store())
    worker = site.worker(concurrency=2)
    assert result(site.chain("a").delay()) == ["a"]
    server.wipe()
    with pytest.raises(StoreUnavailable, match="lost its data"):
        site.chain("b").delay()
    assert result(site.chain("b", b={"seconds": 2.5 * LEASE}).delay()) == ["b"]
    assert site.out.names() == ["a", "b"]
    assert "has lost its data" in worker.logs()


@pytest.mark.no_resends
@pytest.mark.parametrize("store", SERVER_STORES)
def test_a_commit_whose_reply_is_lost_runs_nothing_again(make_site, proxy_for, store):
    site = make_site(store)
    proxy = proxy_for(site)
    site.worker(ckpt_store_url=proxy.url)
    proxy.lose_reply_after(*proxy.commit_cue(store))
    run = site.chain("ab", a={"task": "hooked"}).delay()
    assert result(run) == ["a", "b"]
    assert proxy.struck.is_set()
    assert site.received() == 2
    assert Counter(site.out.names()) == {"own request": 1, "before_start": 1, "a": 1, "on_success": 1, "b": 1}


@pytest.mark.parametrize("store", SERVER_STORES)
def test_idle_connections_are_cut_during_a_long_link(make_site, proxy_for, store):
    site = make_site(store)
    proxy = proxy_for(site)
    site.worker(ckpt_store_url=proxy.url)
    run = site.chain("ab", a={"gate": "go"}).delay()
    until(site.out.effects)
    for _ in range(3):
        proxy.cut_all()
        holds(lambda: link_of(run, "a").crashes == 0, LEASE / 2)
    site.out.set("go")
    assert result(run) == ["a", "b"]
    assert site.out.names() == ["a", "b"]


@pytest.mark.parametrize(
    ("store", "moment"),
    [
        *((store, "before the commit") for store in (*SERVER_STORES, "pgbouncer")),
        *((store, "inside a statement") for store in ("postgres", "mariadb")),
    ],
)
def test_a_worker_frozen_in_a_write_blocks_nobody_for_longer_than_a_lease(make_site, proxy_for, store, moment):
    lease = 3
    site = make_site(store, ckpt_lease=lease)
    proxy = proxy_for(site)
    site.worker("-Q", "elsewhere")
    frozen = site.worker(ckpt_store_url=proxy.url)
    cue = proxy.commit_cue(store) if moment == "before the commit" else (b'"zip":"zlib"',)
    proxy.hold_at(*cue, midway=moment == "inside a statement", then=lambda: frozen.kill("SIGSTOP"))
    run = chain(site.tasks.produce.s("long"), site.tasks.show.s()).delay()
    assert proxy.struck.wait(60)

    began = time.monotonic()
    assert run.cancel().changed
    assert time.monotonic() - began < lease
    run.resume()
    site.worker()
    assert result(run).startswith("'xxx")
    revision = run.status().revision
    proxy.release()
    frozen.kill("SIGCONT")
    frozen.assert_log_exists("lost its lease")
    assert run.status().revision == revision
    assert site.out.names() == ["produce", "produce", "show"]


@pytest.mark.parametrize("store", ["postgres", "mariadb", "redis"])
def test_worker_clocks_ten_minutes_fast_and_slow_change_nothing(make_site, store):
    site = make_site(store)
    for worker in [
        site.launch("-Q", f"celery,{name}", test_clock_skew=skew) for name, skew in (("a", 600), ("c", -600))
    ]:
        site.ready(worker)
    runs = []
    for name in "ac":
        behaviours = {name: {"gate": "go", "options": {"queue": name}}, "z": {"options": {"countdown": 1}}}
        runs.append(site.chain([name, "z"], **behaviours).delay())
    until(lambda: len(site.out.effects()) == 2)
    skews = sorted(round((effect["at"] - time.time()) / 600) for effect in site.out.effects())
    assert skews == [-1, 1]

    holds(lambda: all(run.status().links[0].crashes == 0 for run in runs), 2 * LEASE)
    site.out.set("go")
    assert [result(run) for run in runs] == [["a", "z"], ["c", "z"]]
    assert Counter(site.out.names()) == {"a": 1, "c": 1, "z": 2}
    for first, second in (run.status().links for run in runs):
        assert 1 <= (second.started_at - first.finished_at).total_seconds() < 60


def test_a_sentinel_failover_in_mid_link(make_site, own):
    servers = own(Replicated())
    site = make_site(None, **servers.new_store())
    site.worker()
    run = site.chain("ab", a={"gate": "go"}).delay()
    until(site.out.effects)
    # Replication is asynchronous, and the guarantees hold only for what the replica has.
    offset = servers.master.ask("INFO")["master_repl_offset"]
    until(lambda: servers.replica.ask("INFO")["master_repl_offset"] >= offset)
    servers.master.stop()
    site.out.set("go")
    until(lambda: site.out.effects("b"))
    assert result(run) == ["a", "b"]
    assert site.out.names() == ["a", "b"]

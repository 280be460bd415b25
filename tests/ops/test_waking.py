"""`get()` is woken by the store's announcement where there can be one, and polls where there cannot."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from celery.exceptions import TaskRevokedError
from celery.exceptions import TimeoutError as CeleryTimeoutError

from celery_ckpt import Run, chain
from celery_ckpt.model.commands import Search
from tests.support.servers.redis import Redis
from tests.support.servers.sql import Postgres
from tests.support.site import result
from tests.support.waiting import until

ANNOUNCING = ["postgres", "redis", "redis-sentinel", "redis-cluster"]
NEVER = 3600  # as an interval: only an announcement can end the wait


@pytest.fixture
def waiting():
    """Calls `get()` in a thread, and returns its future."""
    pool = ThreadPoolExecutor(50)

    def start(run, **options):
        return pool.submit(run.get, **{"timeout": 120, "propagate": False, "interval": NEVER} | options)

    yield start
    pool.shutdown(wait=False)


@pytest.fixture
def with_settings(make_site):
    """Makes another app on a site's store and broker, as another process would have."""
    return lambda site, **conf: make_site(None, **site.conf | conf)


def send(site, number=0):
    return chain(site.tasks.count.s(number), site.tasks.count.s()).delay()


def until_subscribed(site, count=1):
    waiters = site.store.listener._waiters
    until(lambda: sum(one.is_subscribed and not one.woken.is_set() for one in list(waiters)) == count)


def until_idle(site):
    listener = site.store.listener
    until(lambda: not listener._is_listening)
    assert (listener._waiters, listener._channels) == (set(), set())


def is_cancelled(future):
    return isinstance(future.result(30), TaskRevokedError)


@pytest.mark.parametrize("store", ANNOUNCING)
def test_a_worker_wakes_each_thread_with_its_own_result_over_one_connection(make_site, waiting, store):
    site = make_site(store)
    runs = [send(site, number) for number in range(20)]
    with mock.patch.object(site.store.backend, "subscriber", wraps=site.store.backend.subscriber) as opened:
        futures = [waiting(run) for run in [*runs, runs[0]]]
        until_subscribed(site, 21)
        site.worker()
        assert [future.result(45) for future in futures] == [*range(2, 22), 2]
    assert opened.call_count == 1
    until_idle(site)


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_waiters_that_come_and_go_one_by_one_are_each_woken(make_site, waiting, store):
    site = make_site(store)
    runs, futures = [send(site) for _ in range(4)], []
    for count, run in enumerate(runs, 1):
        futures.append(waiting(run))
        until_subscribed(site, count)
    for run, future in zip(runs, futures, strict=True):
        run.cancel()
        assert is_cancelled(future)


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_a_run_that_ends_just_before_the_subscription_is_not_missed(make_site, waiting, store):
    site = make_site(store)
    run, subscriber, reads = send(site), site.store.backend.subscriber, []

    def end_and_subscribe():
        until(lambda: len(reads) == 2)
        run.cancel()
        return subscriber()

    def after_each_read():
        reads.append(1)
        if len(reads) == 2:
            until(lambda: any(one.is_subscribed for one in list(site.store.listener._waiters)))

    with mock.patch.object(site.store.backend, "subscriber", end_and_subscribe):
        assert is_cancelled(waiting(run, on_interval=after_each_read))


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_a_connection_that_is_replaced_for_its_age_misses_nothing(make_site, waiting, store):
    site = make_site(store)
    run, listener = send(site), site.store.listener
    future = waiting(run, interval=math.inf, timeout=None)
    until_subscribed(site)
    first, listener._connect_at = listener._subscriber, 0.0
    until(lambda: listener._subscriber not in (first, None))
    run.cancel()
    assert is_cancelled(future)


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_a_subscription_that_hangs_holds_up_no_waiter(make_site, with_settings, proxy_for, waiting, store):
    site = make_site(store)
    run, proxy = send(site), proxy_for(site)
    proxy.hold_at(b"LISTEN" if store == "postgres" else b"SUBSCRIBE", then=lambda: None)
    far = Run(run.id, with_settings(site, ckpt_store_url=proxy.url).app)
    future = waiting(far)
    assert proxy.struck.wait(30)
    assert isinstance(waiting(far, timeout=0.1).exception(30), CeleryTimeoutError)
    run.cancel()
    assert is_cancelled(future)


def test_a_clusters_channels_are_on_the_stores_own_node(make_site, waiting):
    site = make_site("redis-cluster")
    run = send(site)
    future = waiting(run)
    until_subscribed(site)
    with site.store.backend.server.client() as client:
        ours = client.get_node_from_key(site.store.backend.keys.meta)
        [channel] = client.pubsub_channels(f"*{site.conf['ckpt_namespace']}*", target_nodes=ours)
        assert client.keyslot(channel) == client.keyslot(site.store.backend.keys.meta)
    run.cancel()
    assert is_cancelled(future)


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_a_lost_announcement_costs_one_interval(make_site, waiting, store):
    site = make_site(store)
    run = send(site)
    future = waiting(run, interval=0.05)
    until_subscribed(site)
    with mock.patch.object(site.store.backend, "announce"):
        run.cancel()
    assert is_cancelled(future)


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_a_waiter_whose_connection_is_cut_polls(make_site, with_settings, proxy_for, waiting, store):
    site = make_site(store)
    run, proxy = send(site), proxy_for(site)
    far = with_settings(site, ckpt_store_url=proxy.url)
    future = waiting(Run(run.id, far.app))
    until_subscribed(far)
    proxy.cut_all()
    run.cancel()
    assert is_cancelled(future)


@pytest.mark.parametrize("store", ["pgbouncer", "pgbouncer-psycopg2", "mariadb", "sqlite"])
def test_where_nothing_can_be_heard_it_polls(make_site, waiting, store):
    site = make_site(store)
    run, polls = send(site), []
    future = waiting(run, on_interval=lambda: polls.append(1))
    until(lambda: len(polls) > 3)
    run.cancel()
    assert is_cancelled(future)
    assert site.store.backend.subscriber() is None


def test_an_acl_without_channels_stops_neither_the_writer_nor_the_waiter(make_site, own, waiting):
    server = own(Redis())
    server.ask("ACL", "SETUSER", "default", "resetchannels")
    run, polls = send(make_site(None, **server.new_store())), []
    future = waiting(run, on_interval=lambda: polls.append(1))
    until(lambda: len(polls) > 3)
    assert run.cancel().changed
    assert is_cancelled(future)


@pytest.mark.parametrize(
    ("store", "options"), [("postgres", {"pool_size": 1, "max_overflow": 0}), ("redis", {"max_connections": 1})]
)
def test_listening_takes_no_place_in_a_pool_of_one(make_site, with_settings, waiting, store, options):
    site = make_site(store)
    run, narrow = send(site), with_settings(site, ckpt_store_options=options)
    future = waiting(Run(run.id, narrow.app))
    until_subscribed(narrow)
    run.cancel()
    assert is_cancelled(future)


def test_a_notify_of_the_apps_that_is_stuck_holds_up_no_run(make_site, own):
    server = own(Postgres())
    with server.connect() as theirs, server.connect() as admin, ThreadPoolExecutor(2) as pool:
        theirs.execute("CREATE TABLE theirs (n int)")
        admin.execute("ALTER ROLE postgres SET synchronous_commit = local")
        run = send(make_site(None, **server.new_store()))
        with server.writes_stalled():

            def is_stuck():
                stuck = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
                if not commits or commits[-1].done():  # the setting takes a moment to reach every process
                    commits.append(pool.submit(theirs.execute, "INSERT INTO theirs VALUES (1); NOTIFY theirs"))
                return admin.execute(stuck).fetchone()[0]

            commits = []
            until(is_stuck)
            assert pool.submit(run.cancel).result(30).changed


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_a_timeout_ends_the_wait_and_its_subscription(make_site, store):
    site = make_site(store)
    with pytest.raises(CeleryTimeoutError):
        send(site).get(timeout=0.2, interval=NEVER)
    until_idle(site)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_a_forked_child_leaves_its_parents_subscription_alone(make_site, waiting, store):
    site = make_site(store)
    run = send(site)
    future = waiting(run)
    until_subscribed(site)
    if (child := os.fork()) == 0:
        try:
            site.store.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    run.cancel()
    assert is_cancelled(future)
    assert site.store.listener._subscriber is not None


def test_only_a_runs_end_is_announced_and_no_lone_tasks(make_site, proxy_for):
    site = make_site("redis")
    proxy = proxy_for(site)
    site.worker(ckpt_store_url=proxy.url)
    assert site.tasks.count.delay(1).get(timeout=60) == 2
    assert result(send(site)) == 2
    until(lambda: not site.store.backend.runs(None, 1, Search())[0].notices)
    assert sum(b"PUBLISH" in request for request in proxy.round_trips) == 1

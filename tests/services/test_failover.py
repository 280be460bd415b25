"""A primary turns read-only and keeps its connections, while the store's address comes to name another server."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace
from unittest import mock

import pytest
import redis
import sqlalchemy as sa

from celery_ckpt import InvalidSetting, StoreUnavailable
from celery_ckpt.settings import Settings, validate
from celery_ckpt.store.factory import open_store
from celery_ckpt.store.redis import clients
from celery_ckpt.store.sql.dialects import mysql, postgres
from celery_ckpt.store.sql.dialects.urls import database_of
from tests.store.driving import complete, create, start, states
from tests.support.proxy import Proxy
from tests.support.servers.base import free_port
from tests.support.servers.redis import DurableRedis, TlsRedis, TlsSentinel
from tests.support.servers.sql import PASSWORD, MariaDb, MySql, Postgres, Standby
from tests.support.site import link_of, result
from tests.support.waiting import until


def redis_pair(own):
    old = own(DurableRedis("--repl-diskless-sync-delay", "0"))
    new = own(DurableRedis("--replicaof", "127.0.0.1", old.port))

    def switch():
        until(lambda: new.ask("INFO")["master_link_status"] == "up")
        old.ask("FAILOVER")
        until(lambda: new.ask("INFO")["role"] == "master" and old.ask("INFO")["master_failover_state"] == "no-failover")
        old.ask("REPLICAOF", "127.0.0.1", free_port())

    return old.new_store(), new, switch


def postgres_pair(own):
    old = own(Postgres())
    conf, new = old.new_store(), own(Standby(old))

    def switch():
        with old.connect() as first, new.connect() as second:
            first.execute("ALTER SYSTEM SET default_transaction_read_only = on")
            first.execute("SELECT pg_reload_conf()")
            until(lambda: first.execute("SHOW transaction_read_only").fetchone() == ("on",))
            until(lambda: not first.execute("SELECT 1 FROM pg_stat_activity WHERE backend_xid IS NOT NULL").fetchone())
            written = first.execute("SELECT pg_current_wal_flush_lsn()").fetchone()
            until(lambda: second.execute("SELECT pg_last_wal_replay_lsn() >= %s", written).fetchone()[0])
            second.execute("SELECT pg_promote()")

    return conf, new, switch


def mysql_pair(own, kind):
    old, new = own(kind()), own(kind())
    conf = old.new_store()
    name = conf["ckpt_store_url"].rpartition("/")[2]
    new.new_store(name)

    def switch():
        with old.connect() as first, first.cursor() as source, new.connect() as second, second.cursor() as target:
            source.execute("SET GLOBAL read_only = 1")
            for cursor in (source, target):
                cursor.execute(f"USE {name}")
            source.execute("SHOW TABLES")
            for (table,) in source.fetchall():
                source.execute(f"SHOW CREATE TABLE {table}")
                target.execute(source.fetchone()[1])
                source.execute(f"SELECT * FROM {table}")
                target.executemany(
                    f"INSERT INTO {table} VALUES ({','.join(['%s'] * len(source.description))})", source.fetchall()
                )

    return conf, new, switch


@pytest.fixture(params=["redis", "postgres", "mariadb", "mysql"])
def pair(request, own):
    """After `fail_over`, the old primary answers reads from what it had, and the new one has every commit."""
    if request.param in ("mariadb", "mysql"):
        conf, new, switch = mysql_pair(own, MySql if request.param == "mysql" else MariaDb)
    else:
        conf, new, switch = (redis_pair if request.param == "redis" else postgres_pair)(own)
    address = Proxy(conf["ckpt_store_url"])

    def fail_over():
        switch()
        address.move_to(new.port)

    yield SimpleNamespace(conf=conf | {"ckpt_store_url": address.url}, fail_over=fail_over)
    address.close()


@pytest.fixture
def connect(request):
    def opened(conf):
        store = open_store(validate(Settings, conf, "the test"))
        request.addfinalizer(store.close)
        return store

    return opened


def test_a_worker_a_sender_and_a_reader_all_find_the_new_primary(pair, make_site, connect, monkeypatch):
    site = make_site(None, **pair.conf, ckpt_lease=30)
    site.worker()
    run = site.chain("ab", a={"gate": "go"}).delay()
    until(site.out.effects)
    create(claimer := connect(pair.conf | {"ckpt_namespace": "apart"}), "before")
    for module in (mysql, postgres):
        monkeypatch.setattr(module, "CONNECTION_LIFETIME", 3)
    reader = connect(pair.conf)
    reader.read(run.id)

    pair.fail_over()
    site.out.set("go")
    later = site.chain("c").delay()
    assert (result(run), result(later), sorted(site.out.names())) == (["a", "b"], ["c"], ["a", "b", "c"])
    assert link_of(run, "a").attempts == 1

    # The old primary has never heard of this run, and must not be believed.
    create(sender := connect(pair.conf | {"ckpt_namespace": "apart"}), "after")
    complete(claimer, start(sender, "a", "after"))
    assert states(sender, "after")["a"] == "SUCCESS"

    monkeypatch.setattr(clients, "CONNECTION_LIFETIME", 3)
    until(lambda: reader.run_record(run.id).state == "SUCCESS")


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_of_postgresqls_several_hosts_the_primary_is_used(own, connect, driver):
    conf, new, switch = postgres_pair(own)
    old, database = conf["ckpt_store_url"].partition("@")[2].split("/")
    hosts = f"127.0.0.1:{free_port()},{old},127.0.0.1:{new.port}"
    store = connect({"ckpt_store_url": f"postgresql+{driver}://postgres:{PASSWORD}@{hosts}/{database}"})
    create(store, "before")
    switch()
    create(store, "after")
    with new.connect(database) as connection:
        assert connection.execute("SELECT id FROM ckpt_runs ORDER BY pk").fetchall() == [("before",), ("after",)]

    stale = connect(conf)
    with pytest.raises(StoreUnavailable, match="not the primary"):
        create(stale, "refused")


@pytest.mark.parametrize(
    ("rest", "host", "port", "wanted"),
    [
        ("one,two/db", "one,two", None, "read-write"),
        ("one,two/db?port=6432", "one,two", "6432", "read-write"),
        ("one:1,two/db?sslmode=require", "one,two", "1,", "read-write"),
        ("[::1]:1,[::2]:2/db?target_session_attrs=primary", "::1,::2", "1,2", "primary"),
        ("/db?host=one:1&host=two:2", "one,two", "1,2", "read-write"),
        ("one:1/db?options=a,b", "one", 1, None),
    ],
)
def test_the_driver_gets_each_host_and_port(rest, host, port, wanted):
    engine = database_of(Settings(store_url=f"postgresql://me:a,b@{rest}")).engine

    @sa.event.listens_for(engine, "do_connect")
    def connect(_dialect, _record, _args, given):
        raise LookupError(given)

    with pytest.raises(LookupError) as raised:
        engine.connect()
    given = raised.value.args[0]
    assert [given.get(name) for name in ("password", "host", "port", "target_session_attrs")] == [
        "a,b",
        host,
        port,
        wanted,
    ]


def test_a_bad_port_among_several_is_refused_without_the_password():
    with pytest.raises(InvalidSetting) as raised:
        database_of(Settings(store_url="postgresql://me:hunter2@one:1,two:x/db"))
    assert "hunter2" not in str(raised.value)


def test_sentinels_are_verified_by_the_urls_own_ca(own, connect):
    sentinel = own(TlsSentinel(primary := own(TlsRedis())))
    url = f"rediss+sentinel://:{PASSWORD}@127.0.0.1:{sentinel.port}/0?ssl_ca_certs={primary.certificate}"
    assert create(connect({"ckpt_store_url": url, "ckpt_store_options": {"master_name": "runs"}}))


@pytest.mark.parametrize("kind", ["redis", "redis-sentinel", "redis-cluster"])
def test_any_number_of_threads_can_wait_for_redis(new_store, connect, kind):
    store = connect(new_store(kind))
    create(store)
    with store.backend.server.client() as client, ThreadPoolExecutor(150) as threads:
        waits = [threads.submit(client.blpop, f"{store.backend.keys.prefix}nothing", 2) for _ in range(150)]
        assert [wait.result() for wait in waits] == [None] * 150


def test_a_thread_finds_the_primary_though_another_has_just_reordered_the_sentinels(new_store, connect):
    store, ask, overtaken = connect(new_store("redis-sentinel")), redis.Redis.sentinel_masters, Event()

    def ask_slowly(sentinel):
        if not overtaken.is_set():  # at the first sentinel, which is down
            overtaken.set()
            threads.submit(store.identity).result()
        return ask(sentinel)

    with ThreadPoolExecutor(1) as threads, mock.patch.object(redis.Redis, "sentinel_masters", ask_slowly):
        assert create(store)

"""What is particular to the Redis store."""

import logging

import pytest

from celery_ckpt import InvalidSetting, StoreUnavailable, UnknownRun
from celery_ckpt.model import actions
from tests.store.driving import LONG, act, beat, complete, create, due_runs, mark_sent, outcome, run_link, start, ticket
from tests.support.servers.redis import Redis

pytestmark = pytest.mark.parametrize("store_conf", ["redis"], indirect=True)

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")
NO_CONFIG = ("--rename-command", "CONFIG", "")
EVICTING = ("--maxmemory-policy", "allkeys-lru")


@pytest.fixture
def on_server(own, make_store):
    def start_with(*options):
        server = own(Redis(*options))
        return server, make_store(ckpt_store_url=server.url())

    return start_with


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (DURABLE, []),
        ((*DURABLE, "--maxmemory-policy", "volatile-lru"), []),
        ((*DURABLE, *EVICTING), ["noeviction"]),
        (("--appendonly", "yes"), ["appendfsync always"]),
        ((), ["appendonly yes"]),
        ((*NO_CONFIG, *EVICTING), ["noeviction", "appendonly yes"]),
        (("--user", "default", "on", "nopass", "~*", "+@all", "-config", "-info"), []),
    ],
)
def test_it_warns_of_settings_that_lose_writes(on_server, caplog, options, advice):
    _, store = on_server(*options)
    assert create(store)
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert len(warnings) == len(advice)
    assert all(words in warning for words, warning in zip(advice, warnings, strict=True))


def test_nothing_scans_nothing_expires_and_a_finished_run_leaves_no_timer(on_server):
    server, store = on_server("--user", "default", "on", "nopass", "~*", "+@all", "-scan", "-keys", "-hgetall")
    create(store, reply_to="someone", grace=0)
    assert due_runs(store) == ["run"]
    mark_sent(store, "a")
    assert store.overdue_lanes()
    beat(store, arrivals={"lane": [4e9]})
    assert store.resend_overtaken("lane", 4e9, 10) == 1
    run_link(store, "a", "FAILURE")
    act(store, actions.resume)
    for name in "abc":
        done = run_link(store, name, grace=0)
    assert store.take_notices("run", 10, LONG)
    store.confirm_notices("run", done.run.notices, done.run.state_revision)
    assert ([run.id for run in store.runs("SUCCESS", 10)], store.lapsed(10)) == (["run"], [])

    server.ask("ACL", "SETUSER", "default", "+keys")
    keys = server.ask("KEYS", "*")
    assert {server.ask("TTL", key) for key in keys} == {-1}
    kept = {b"meta", b"lanes", b"run:run", b"index:run", b"runs:all", b"runs:SUCCESS", b"runs:task:task", b"shelf:run"}
    assert {key.partition(b"}:")[2] for key in keys} == kept


def test_an_evicted_run_is_an_error_and_does_not_clog_the_sweeps(on_server):
    server, store = on_server()
    for run_id in ("queued", "running"):
        create(store, run_id, grace=0)
    start(store, "a", "running", lease=0)
    server.ask("DEL", *(store.backend.keys.run(run_id) for run_id in ("queued", "running")))
    create(store, "healthy", grace=0)

    assert create(store, "queued") is None
    with pytest.raises(UnknownRun, match="evicted or deleted"):
        store.read("queued")
    assert ([message.run_id for message in store.take_due(1, LONG)], store.lapsed(1)) == (["healthy"], [])
    assert (store.take_due(1, LONG), store.lapsed(1)) == ([], [])
    assert [run.id for run in store.runs(None, 10)] == ["healthy"]


@pytest.mark.parametrize("operation", [create, beat])
def test_a_process_notices_that_the_store_was_emptied(on_server, operation):
    server, store = on_server()
    create(store)
    server.wipe()
    with pytest.raises(StoreUnavailable, match="has lost its data"):
        operation(store)
    assert create(store, "new")


def test_a_newer_format_is_refused_with_both_versions(shared_server, store, make_store):
    store.identity()
    shared_server("redis").ask("HSET", store.backend.keys.meta, "format", 9)
    with pytest.raises(InvalidSetting, match=r"format 9.*up to 2"):
        make_store().identity()


def test_a_full_server_refuses_a_write_whole(on_server):
    server, store = on_server()
    create(store)
    before = store.read("run")
    server.ask("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(StoreUnavailable, match="has room"):
        start(store, "a")
    assert store.read("run").links == before.links
    server.ask("CONFIG", "SET", "maxmemory", 0)
    assert due_runs(store) == []
    assert run_link(store, "a")


def test_a_large_result_is_sent_once_whatever_the_heartbeat_does(on_server):
    server, store = on_server()
    create(store)
    held, claimed = ticket(store, "a"), start(store, "a")
    beat(store, {"holder": held})
    large = b"x" * 5_000_000
    assert complete(store, claimed, outcome(result=large))
    assert store.result("run", "a") == large
    assert server.ask("INFO")["total_net_input_bytes"] < 1.5 * len(large)

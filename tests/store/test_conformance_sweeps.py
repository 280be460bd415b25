"""A sweep gives every run its turn, however wide, stopped, locked or damaged another is."""

import json
from collections import Counter
from contextlib import suppress
from itertools import chain

import pytest

import celery_ckpt
from celery_ckpt import RunDamaged
from celery_ckpt.maintenance.sweeper import Sweeper
from celery_ckpt.model import actions
from celery_ckpt.model.commands import Search
from celery_ckpt.store.backend import Locked
from celery_ckpt.store.turns import Turns
from tests.store.driving import LONG, act, beat, complete, create, link, mark_sent, run_link, start, states, ticket
from tests.support.trouble import damage, locked, refused
from tests.support.waiting import until
from tests.unit.conftest import local  # noqa: F401

BATCH = 5
WIDE = {f"m{number}": "" for number in range(4 * BATCH)}
with_row_locks = pytest.mark.parametrize("store_conf", ["postgres", "pgbouncer", "mariadb", "mysql"], indirect=True)


def sweep(store, turns):
    """The runs of each batch's messages, until the sweep would pause."""
    batches = []
    while not batches or turns.has_more:
        batches.append([message.run_id for message in store.take_due(BATCH, LONG, turns)])
        assert len(batches) < 50
    return batches


def sent(store, turns):
    return Counter(run_id for batch in sweep(store, turns) for run_id in batch)


def patient():
    return Turns("send the links of", first_wait=LONG, longest_wait=LONG)


def sleep(store, run_id):
    create(store, run_id)
    run_link(store, "a", "WAITING", run_id, not_before=store.backend.now())
    assert link(store, "a", run_id).state == "WAITING"


def test_a_wide_run_gets_one_batch_before_the_next_run_and_then_the_rest(store):
    create(store, "wide", WIDE, grace=0)
    create(store, "small", grace=0)
    batches = sweep(store, patient())
    assert batches[:2] == [["wide"] * BATCH, ["small"]]
    assert Counter(chain(*batches)) == {"wide": len(WIDE), "small": 1}


@pytest.mark.parametrize("stopped", ["cancelled", "half pruned"])
def test_the_links_of_a_stopped_run_leave_the_outbox_and_hold_up_no_timer(store, stopped):
    create(store, "stopped", WIDE, grace=0)
    act(store, actions.cancel, run_id="stopped")
    if stopped == "half pruned":
        assert store.begin_pruning("stopped", lambda *_: True)
    sleep(store, "sleeping")
    batches = sweep(store, patient())
    assert (batches[:2], [*chain(*batches)]) == ([[], ["sleeping"]], ["sleeping"])
    assert store.backend.expired("send_at", BATCH, []) == []


@pytest.mark.parametrize("part", [None, "a"])
def test_damaged_runs_hold_up_no_timer_and_are_each_logged_once(store, caplog, part):
    sick = [f"sick {number}" for number in range(BATCH + 1)]
    for run_id in sick:
        sleep(store, run_id)
    repairs = [damage(store, run_id, part) for run_id in sick]
    sleep(store, "sound")
    turns = Turns("send the links of", first_wait=0.01, longest_wait=LONG)
    assert sum((sent(store, turns) for _ in range(5)), Counter()) == {"sound": 1}
    assert [sum(f"{run_id!r}, and will try again" in line for line in caplog.messages) for run_id in sick] == [1] * 6
    assert all("damaged" in line for line in caplog.messages)
    for repair in repairs:
        repair()
    mended = Counter()
    until(lambda: mended.update(sent(store, turns)) or len(mended) == len(sick))
    assert mended == dict.fromkeys(sick, 1)


@pytest.mark.parametrize("part", [None, "a"])
def test_a_damaged_run_costs_no_other_its_renewal_its_recovery_or_its_resend(store, part):
    held = {}
    for run_id in ("sick", "renewed", "lapsed"):
        create(store, run_id, {"a": "", "b": ""})
        held[run_id] = ticket(store, "a", run_id)
        start(store, "a", run_id, lease=0, holder=run_id)
        mark_sent(store, "b", run_id)
    damage(store, "sick", part)
    damage(store, "sick", "b")
    beat(store, {run_id: held[run_id] for run_id in ("sick", "renewed")})
    turns = patient()
    assert [run_id for _ in range(2) for run_id, _ in store.lapsed(1, turns)][-1:] == ["lapsed"]
    beat(store, arrivals={"lane": [store.backend.now()]})
    assert [store.resend_overtaken("lane", store.backend.now(), 1) for _ in range(3)] == [1, 1, 0]


def test_a_damaged_run_is_listed_refuses_work_and_can_be_given_up_and_pruned(store):
    create(store, "sick", grace=0)
    create(store, "sound")
    wanted, claimed = ticket(store, "a", "sick"), start(store, "a", "sick", lease=0)
    damage(store, "sick")
    assert {run.id: bool(run.damage) for run in store.each_run(None, Search())} == {"sick": True, "sound": False}
    for work in (lambda: store.read("sick"), lambda: complete(store, claimed)):
        with pytest.raises(RunDamaged, match="'sick'"):
            work()
    store.give_up("sick", "a test")
    beat(store, {"holder": wanted})
    assert store.backend.expired("lease_until", BATCH, []) == []
    assert [run.id for run in store.each_run("REVOKED", Search())] == ["sick"]
    store.end_pruning(store.begin_pruning("sick", lambda *_: True))
    assert [run.id for run in store.each_run(None, Search())] == ["sound"]
    assert {state: count for state, count in store.backend.counts().items() if count} == {"STARTED": 1}
    assert create(store, "sick") is None


@with_row_locks
@pytest.mark.parametrize("links", [True, False])
def test_a_locked_run_is_passed_over_and_goes_on_when_it_is_free(store, make_store, links):
    store.backend.limit_waiting(0.05)
    for run_id in ("locked", "free"):
        sleep(store, run_id)
    turns = Turns(first_wait=0.01, longest_wait=0.01)
    with locked(make_store(), "locked", links=links):
        assert sent(store, turns) == {"free": 1}
    assert until(lambda: sent(store, turns)) == {"locked": 1}
    assert states(store, "locked")["a"] == "QUEUED"


@with_row_locks
@pytest.mark.parametrize("links", [True, False])
def test_a_heartbeat_waits_for_no_lock(store, make_store, links):
    held = {}
    for run_id in ("locked", "free"):
        create(store, run_id)
        held[run_id] = ticket(store, "a", run_id)
        start(store, "a", run_id, lease=0, holder=run_id)
    with locked(make_store(), "locked", links=links):
        beat(store, held)
    assert [run_id for run_id, _ in store.lapsed(BATCH)] == ["locked"] * links


@pytest.mark.parametrize("store_conf", ["postgres"], indirect=True)
def test_a_run_whose_writes_are_refused_costs_no_other_its_renewal_its_timer_or_its_resend(store, caplog):
    held, turns = {}, patient()
    for run_id in ("sick", "sound"):
        create(store, run_id, dict.fromkeys(("a", "sent", "due"), ""), grace=0)
        held[run_id] = ticket(store, "a", run_id)
        start(store, "a", run_id, lease=0, holder=run_id)
        mark_sent(store, "sent", run_id)
    with refused(store, "sick"):
        beat(store, held, arrivals={"lane": [store.backend.now()]})
        assert [run_id for run_id, _ in store.lapsed(BATCH)] == ["sick"]
        assert store.resend_overtaken("lane", store.backend.now(), BATCH) == 1
        caplog.clear()
        assert sent(store, turns) + sent(store, turns) == {"sound": 2}
    [line] = caplog.messages
    assert ("run 'sick'" in line, "held" in line) == (True, True)


@pytest.mark.parametrize("store_conf", ["redis"], indirect=True)
@pytest.mark.parametrize("edit", ["a time as text", "a key of another type"])
def test_a_stray_command_on_one_runs_key_stops_no_sweep_and_no_listing(store, caplog, edit):
    for run_id in ("sick", "sound"):
        create(store, run_id, grace=0)
    key = store.backend.keys.run("sick")
    with store.backend.server.client() as client:
        if edit == "a time as text":
            client.hset(key, "link:a", json.dumps(json.loads(client.hget(key, "link:a")) | {"send_at": "now"}))
        else:
            client.set(key, "oops")
    assert sent(store, patient()) == {"sound": 1}
    assert ["'sick'" in line for line in caplog.messages] == [True]
    assert "sound" in [run.id for run in store.each_run(None, Search())]


@pytest.mark.parametrize("store_conf", ["redis"], indirect=True)
def test_a_sweep_that_lacks_a_right_drops_no_timer(store):
    create(store, grace=0)
    with store.backend.server.client() as admin:
        admin.execute_command("ACL", "SETUSER", "default", "-hexists")
        try:
            store.backend.expired("send_at", BATCH, [])
        finally:
            admin.execute_command("ACL", "SETUSER", "default", "+hexists")
    assert sent(store, patient()) == {"run": 1}


@pytest.mark.parametrize("sick", ["a", "b"])
def test_a_commit_on_or_beside_a_damaged_link_loses_no_release(store, sick):
    create(store)
    claimed = start(store, "a")
    repair = damage(store, "run", sick)
    with suppress(RunDamaged):
        complete(store, claimed)
    repair()
    assert complete(store, claimed)
    assert states(store) == {"a": "SUCCESS", "b": "QUEUED", "c": "PENDING"}


def test_a_sweep_goes_on_while_another_worker_records_its_tasks(local, monkeypatch):  # noqa: F811
    def register_tasks(_):
        raise Locked("Another session holds a lock on its rows.")

    run = celery_ckpt.chain(local.tasks.count.s(1).set(countdown=0.01)).delay()
    monkeypatch.setattr(local.store, "register_tasks", register_tasks)
    sweeper = Sweeper(local.engine, {})
    until(lambda: sweeper.sweep() or link(local.store, "count", run.id).outbox.sends)

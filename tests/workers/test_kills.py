"""SIGKILL and SIGSTOP, with effects counted where they land."""

from collections import Counter
from typing import get_args

import pytest

from celery_ckpt import LinkFailed, RunParked
from celery_ckpt.engine.faults import Point
from tests.support.kinds import SERVER_STORES, STORES
from tests.support.site import LEASE, link_of, result, stopped
from tests.support.waiting import holds, until


def kills():
    """Each store meets each fault point, and each pool and broker meets each of those and each other.

    Fused runs meet each point on each way of running the guarded operations, and meet each pool.
    """
    points = get_args(Point)
    victims = [("child", "prefork"), *(("worker", pool) for pool in ("prefork", "threads", "solo", "gevent"))]
    brokers = ["redis", "classic", "quorum"]
    cases = [
        (store, brokers[(row + column + row // 3) % 3], *victims[(row + column) % 5], point)
        for row, store in enumerate(["sqlite", *SERVER_STORES])
        for column, point in enumerate(points)
    ]
    others = [store for store in STORES if store not in ("sqlite", *SERVER_STORES)]
    cases += [(store, brokers[n % 3], *victims[n], points[n % 4]) for n, store in enumerate(others)]
    fused = [
        (store, "redis", *victims[(row + column) % 5], point)
        for row, store in enumerate(["sqlite", "postgres", "redis", "mariadb"])
        for column, point in enumerate(points)
    ]
    fused.append(("pgbouncer", "quorum", *victims[1], "after_commit"))
    return [(*case, False) for case in cases] + [(*case, True) for case in fused]


@pytest.mark.parametrize(("store", "broker", "victim", "pool", "point", "fuse"), kills())
def test_a_kill_at_each_fault_point(make_site, store, broker, victim, pool, point, fuse):
    lease, sweep = 2, 1
    site = make_site(store, broker, fuse=fuse, ckpt_lease=lease, ckpt_sweep_interval=sweep, ckpt_resend_after=lease)
    site.two_workers(pool=pool)
    site.out.set(f"kill {victim} {point} b")
    site.out.set("note arrivals")
    run = site.chain("abc").delay()

    assert result(run) == ["a", "b", "c"]
    # Only a body that ended and was not committed runs twice.
    bodies = Counter(name for name in site.out.names() if name in "abc")
    assert bodies == {"a": 1, "b": 2 if point == "after_body" else 1, "c": 1}
    # After a publish, the other worker may finish the run first.
    [kill] = until(lambda: site.out.effects("killed"))
    until(lambda: [worker.container.status for worker in site.workers].count("exited") == (victim == "worker"))
    # To the message's arrival, not the body's start: Celery 5.5 can take 5 s to replace a dead child.
    going_on = "b" if point in ("after_claim", "after_body") else "c"
    arrivals = [effect["at"] - kill["at"] for effect in site.out.effects("arrived") if effect["link"] == going_on]
    # Only a message that was published before the kill may have arrived before it.
    recoveries = arrivals if point == "after_publish" and not fuse else [after for after in arrivals if after > 0]
    assert recoveries
    assert min(recoveries) <= lease + 2 * sweep
    if fuse:
        assert {effect["link"] for effect in site.out.effects("arrived")} == {"a", going_on}


def test_a_kill_after_the_last_commit_still_reaches_the_result_backend(site):
    site.worker()
    site.out.set("kill child after_commit a")
    run = site.chain("a").delay()
    assert site.app.AsyncResult(run.id).get(timeout=60) == ["a"]
    assert site.out.names() == ["a", "killed"]


def test_a_dead_child_is_recovered_without_waiting_for_its_lease(make_site):
    site = make_site(ckpt_lease=3600)
    site.worker()
    site.out.set("kill child after_body a")
    run = site.chain("a", task="late").delay()
    assert result(run) == ["a"]
    assert site.out.names() == ["a", "killed", "a"]
    assert [effect["retries"] for effect in site.out.effects("a")] == [0, 0]


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_body_that_exits_counts_as_a_crash(site, pool):
    site.worker(pool=pool)
    site.out.set("exit")
    run = site.chain("a", a={"do": "exit once"}).delay()
    assert result(run) == ["a"]
    assert link_of(run, "a").crashes == 1


def test_a_new_worker_recovers_when_none_is_left(site):
    worker = site.worker()
    run = site.chain("abc", b={"gate": "go"}).delay()
    until(lambda: site.out.effects("b"))
    worker.kill()
    site.out.set("go")
    site.worker()
    assert result(run) == ["a", "b", "c"]
    assert site.out.names() == ["a", "b", "b", "c"]


@pytest.mark.parametrize("store", ["postgres", "mariadb", "redis"])
def test_a_frozen_worker_that_thaws_changes_nothing(make_site, store):
    site = make_site(store)
    site.two_workers()
    run = site.chain("ab", a={"task": "hooked", "gate": "go", "do": "sign"}, b={"gate": "go on"}).delay()
    until(lambda: site.out.effects("a"))
    frozen = site.worker_of(run, "a")
    frozen.kill("SIGSTOP")
    site.out.set("go")
    until(lambda: site.out.effects("b"))
    revision = run.status().revision

    frozen.kill("SIGCONT")
    frozen.assert_log_exists("lost its lease")
    assert run.status().revision == revision
    site.out.set("go on")
    loser, winner = (effect["pid"] for effect in site.out.effects("a"))
    assert loser != winner
    assert result(run) == [winner, "b"]
    assert [effect["trail"] for effect in site.out.effects("b")] == [[winner]]
    assert len(site.out.effects("on_success")) == 1


def test_a_thawed_worker_cannot_commit_while_its_successor_runs(make_site):
    site = make_site("postgres")
    site.two_workers()
    run = site.chain("a", a={"gate": "go", "do": "sign"}).delay()
    until(lambda: site.out.effects("a"))
    frozen = site.worker_of(run, "a")
    frozen.kill("SIGSTOP")
    winner = until(lambda: site.out.effects("a")[1:])[0]["pid"]
    with site.frozen(winner):
        site.out.set("go")
        frozen.kill("SIGCONT")
        until(lambda: "lost its lease" in frozen.logs() or run.ready())
    assert result(run) == [winner]


def test_a_link_that_always_kills_its_process_fails_at_the_cap_and_resumes(site):
    site.worker()
    run = site.chain("abc", b={"die_until": "fixed"}).delay()
    with pytest.raises(LinkFailed, match=r"link 'b'.*crashed 3 time.*resume"):
        result(run)
    holds(lambda: site.out.names() == ["a", "b", "b", "b"], LEASE)

    run.resume()
    stopped(run)
    assert len(site.out.effects("b")) == 6
    site.out.set("fixed")
    run.resume()
    assert result(run) == ["a", "b", "c"]
    assert len(site.out.effects("a")) == 1


def test_a_sweeper_applies_the_tasks_own_cap(site):
    site.two_workers()
    site.out.set("kill worker after_claim a")
    run = site.chain("a", task="fragile").delay()
    assert "crashed 1 time" in str(stopped(run))
    until(lambda: site.app.AsyncResult(run.id).state == "FAILURE")


@pytest.mark.parametrize(("victim", "decision"), [("child", "rerun"), ("worker", "skip")])
def test_a_link_that_parks_on_a_crash_waits_for_a_person(site, victim, decision):
    site.two_workers()
    site.out.set(f"kill {victim} after_body b")
    run = site.chain("abc", b={"task": "careful"}).delay()
    with pytest.raises(RunParked, match=r"skip\('b'.*rerun\('b'\)"):
        result(run)
    assert not run.resume().changed
    holds(lambda: run.state == "PARKED", LEASE)

    if decision == "rerun":
        run.rerun("b")
    else:
        run.skip("b", value=["a", "b"])
    assert result(run) == ["a", "b", "c"]
    assert len(site.out.effects("b")) == (2 if decision == "rerun" else 1)


def test_a_link_that_parks_is_not_repeated_by_sending_again_after_a_time_limit(site):
    site.worker()
    steps = site.chain("a", a={"task": "careful", "gate": "never", "options": {"time_limit": 1}})
    assert isinstance(stopped(steps.apply_async(run_id="night")), RunParked)
    assert steps.apply_async(run_id="night").state == "PARKED"

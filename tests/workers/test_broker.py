"""Messages that are lost, repeated or only slow."""

from collections import Counter

import pytest

from celery_ckpt import chain
from tests.support.selection import THOROUGH
from tests.support.site import LEASE, link_of, result
from tests.support.waiting import holds, until


@pytest.mark.parametrize("store", ["sqlite", "postgres", "mysql", "redis"])
def test_every_run_finishes_when_the_broker_is_wiped_again_and_again(make_site, store):
    site = make_site(store, ckpt_resend_after=1)
    slow = {name: {"seconds": 0.03} for name in "abc"}
    runs = [site.chain("abc", **slow).delay() for _ in range(40)]
    site.broker.wipe()
    site.two_workers()
    lost = []
    for started in (10, 35, 60, 85):
        until(lambda started=started: len(site.out.effects()) >= started)
        lost.append(site.broker.waiting())
        site.broker.wipe()

    assert [result(run) for run in runs] == [["a", "b", "c"]] * 40
    assert any(lost)
    assert set(Counter(effect["key"] for effect in site.out.effects()).values()) == {1}
    assert Counter(site.out.names()) == {"a": 40, "b": 40, "c": 40}


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_a_backlog_does_not_multiply(make_site, store):
    resend_after, size = 0.5, 500 if THOROUGH else 200
    site = make_site(store, ckpt_resend_after=resend_after)
    runs = [chain(site.tasks.count.s(0), site.tasks.show.s()).delay() for _ in range(size)]
    site.two_workers("-Q", "elsewhere")
    until(lambda: site.broker.waiting() > size)
    holds(lambda: site.broker.waiting() < size + 25, 10 * resend_after)

    def resends():
        return sum(worker.logs().count("Resending") for worker in site.workers)

    # Its heartbeats put off the next probe by this much, which a busy machine cannot use up between two.
    site.worker(ckpt_resend_after=10)
    until(lambda: runs[50].status().links[0].state == "SUCCESS")
    before = resends()
    assert [result(run) for run in runs] == ["1"] * size
    assert resends() == before
    assert site.workers[-1].logs().count("] received") == 2 * size + before
    assert len(site.out.effects("show")) == size


def test_messages_that_a_busy_worker_holds_are_not_resent_until_it_dies(make_site):
    site = make_site(ckpt_resend_after=1)
    busy = site.worker()
    first = site.chain("a", a={"gate": "go"}).delay()
    until(lambda: site.out.effects("a"))
    held = [site.chain("b").delay() for _ in range(3)]
    until(lambda: busy.logs().count("] received") == 4)

    idle = site.worker()
    holds(lambda: "] received" not in idle.logs() and busy.logs().count("] received") == 4, 2 * LEASE)
    busy.kill()
    site.out.set("go")
    assert [result(run) for run in (first, *held)] == [["a"], ["b"], ["b"], ["b"]]
    assert len(site.out.effects("b")) == 3


@pytest.mark.no_resends
def test_copies_of_a_message_reach_no_body_hook_or_result(site):
    run = site.chain("ab", a={"task": "hooked"}).delay()
    with site.broker.client() as redis:
        message = redis.lindex("celery", 0)
        redis.lpush("celery", message, message)
        site.worker(concurrency=2)
        assert result(run) == ["a", "b"]
        redis.lpush("celery", message)
    until(lambda: site.dropped() == 3)
    # The main process may hear that a child took a message only after the child has dropped it.
    until(lambda: len(site.out.effects("own request")) == 4)
    assert Counter(site.out.names()) == {"own request": 4, "before_start": 1, "a": 1, "on_success": 1, "b": 1}
    until(lambda: site.app.AsyncResult(link_of(run, "a").task_id).state == "SUCCESS")


@pytest.mark.parametrize("task", ["work", "late"])
def test_a_link_outlasts_its_lease_and_the_visibility_timeout_while_c_holds_the_gil(make_site, task):
    site = make_site(broker_transport_options={"visibility_timeout": 1})
    site.worker()
    run = site.chain("ab", a={"task": task, "do": "hold the GIL", "seconds": int(4 * LEASE)}).delay()
    until(lambda: site.out.effects("a"))
    second = site.worker()
    with site.app.connection_for_read() as connection:
        # What each worker does, but only every 100 s.
        until(lambda: connection.default_channel.qos.restore_visible(interval=1) or run.ready(), interval=0.5)
    assert ("dropped a message" in site.workers[0].logs() + second.logs()) == (task == "late")
    assert result(run) == ["a", "b"]
    assert site.out.names() == ["a", "b"]
    assert link_of(run, "a").attempts == 1


def test_a_run_submitted_while_the_broker_is_down_starts_when_it_is_back(make_site):
    site = make_site(result_backend=None, broker_transport_options={"max_retries": 0})
    site.broker.stop()
    run = site.chain("ab").delay()
    assert run.state == "STARTED"
    site.broker.start()
    site.worker()
    assert result(run) == ["a", "b"]


def test_a_resend_goes_to_the_queue_of_the_first_message(make_site):
    site = make_site(task_routes={"tests.work": {"queue": "payments"}})
    run = site.chain("a").delay()
    site.broker.wipe()
    site.worker("-Q", "payments", task_routes=None)
    assert result(run) == ["a"]


@pytest.mark.no_resends
def test_a_long_chain_has_messages_of_constant_size(make_site):
    site, length = make_site("postgres"), 2000 if THOROUGH else 400
    site.out.set("measure messages")
    site.worker()
    steps = chain(site.tasks.count.s(0))
    for _ in range(length - 1):
        steps |= site.tasks.count.s()
    run = steps.delay()
    assert run.get(timeout=240) == length
    sizes = [effect["size"] for effect in site.out.effects("message")]
    assert len(sizes) == length - 1
    # Only the digits of names, values and times differ.
    assert max(sizes) - min(sizes) < 64
    assert max(sizes) < 2500
    assert run.status().links[-1].name == f"count#{length}"


def test_a_large_result_stays_out_of_the_next_message(site):
    site.out.set("measure messages")
    site.worker()
    run = chain(site.tasks.produce.s("large"), site.tasks.hooked.s("b")).delay()
    assert len(result(run)) == 200_001
    assert site.out.effects("message")[0]["size"] < 2500
    assert site.out.effects("before_start")[0]["size"] > 200_000

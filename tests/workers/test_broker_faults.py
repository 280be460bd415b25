"""The broker restarts, freezes or times out a consumer while a link runs."""

import pytest

from tests.support.servers.rabbitmq import CONSUMER_TIMEOUT
from tests.support.site import LEASE, link_of, result
from tests.support.waiting import holds, until


@pytest.mark.parametrize("fault", ["restart", "freeze"])
@pytest.mark.parametrize("broker", ["redis", "classic"])
def test_no_lease_lapses_while_the_broker_is_away(make_site, broker, fault):
    site = make_site("postgres", broker)
    site.two_workers()
    run = site.chain("ab", a={"gate": "go"}).delay()
    until(site.out.effects)

    site.broker.stop() if fault == "restart" else site.broker.process.kill("SIGSTOP")
    try:
        holds(lambda: link_of(run, "a").crashes == 0, 2.5 * LEASE)
        site.out.set("go")
        until(lambda: link_of(run, "a").state == "SUCCESS")
    finally:
        site.broker.start() if fault == "restart" else site.broker.process.kill("SIGCONT")

    # Celery's own workers do not always outlive their broker.
    site.worker()
    assert result(run) == ["a", "b"]
    assert site.out.names() == ["a", "b"]


@pytest.mark.parametrize(("queue_type", "pool"), [("classic", "prefork"), ("quorum", "threads"), ("classic", "gevent")])
def test_a_link_outlasts_rabbitmqs_consumer_timeout_with_others_waiting_behind_it(make_site, queue_type, pool):
    site = make_site("postgres", queue_type, ckpt_lease=1)
    # A full gevent pool stops its worker from reading, so it is given room.
    worker = site.worker(pool=pool, concurrency=8 if pool == "gevent" else 1)
    long = site.chain("ab", a={"gate": "go"}).delay()
    until(site.out.effects)
    waiting = [site.chain("c").delay() for _ in range(3)]
    holds(lambda: "PRECONDITION_FAILED" not in worker.logs(), CONSUMER_TIMEOUT + 3)
    site.out.set("go")

    assert [result(run) for run in (long, *waiting)] == [["a", "b"], ["c"], ["c"], ["c"]]
    assert sorted(site.out.names()) == ["a", "b", "c", "c", "c"]
    assert "PRECONDITION_FAILED" not in worker.logs()
    assert worker.container.status == "running"


def test_links_that_wait_for_a_rate_limit_do_not_multiply(make_site):
    site = make_site("postgres", "classic", ckpt_lease=1, task_annotations={"tests.work": {"rate_limit": "1/s"}})
    worker = site.worker(pool="threads", concurrency=3)
    runs = [site.chain("a").delay() for _ in range(12)]
    assert [result(run) for run in runs] == [["a"]] * 12
    assert worker.logs().count("] received") == 12
    assert site.out.effects()[-1]["at"] - site.out.effects()[0]["at"] > 9

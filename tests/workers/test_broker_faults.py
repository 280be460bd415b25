"""The broker restarts, freezes or loses patience while a link runs."""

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
def test_a_link_outlasts_rabbitmqs_consumer_timeout_with_another_waiting_behind_it(make_site, queue_type, pool):
    site = make_site("postgres", queue_type, ckpt_lease=1)
    worker = site.worker(pool=pool)
    long = site.chain("ab", a={"gate": "go"}).delay()
    until(site.out.effects)
    waiting = site.chain("c").delay()
    holds(lambda: "PRECONDITION_FAILED" not in worker.logs(), CONSUMER_TIMEOUT + 3)
    site.out.set("go")

    assert (result(long), result(waiting)) == (["a", "b"], ["c"])
    assert sorted(site.out.names()) == ["a", "b", "c"]
    assert "PRECONDITION_FAILED" not in worker.logs()
    assert worker.container.status == "running"

"""Brokers that keep no order, count deliveries, or refuse a message."""

import random

import kombu
import pytest

from celery_ckpt import RunParked, UnstorableValue, chain
from tests.support.servers.rabbitmq import MAX_MESSAGE
from tests.support.site import link_of, result, stopped
from tests.support.waiting import until

# In one command, so that a worker never finds the queue empty.
SHUFFLE = """
local waiting = redis.call('LRANGE', 'celery', 0, -1)
for _, dice in ipairs(#waiting > 0 and ARGV or {}) do
  local message = waiting[dice % #waiting + 1]
  if redis.call('LREM', 'celery', 1, message) == 1 then redis.call('RPUSH', 'celery', message) end
end
"""


def test_a_shuffled_backlog_does_not_multiply_and_what_it_has_lost_is_resent(make_site):
    site, dice, size = make_site("postgres", ckpt_resend_after=0.5), random.Random(0), 120
    runs = [site.chain("a", a={"seconds": 0.05}).delay() for _ in range(size)]
    with site.broker.client() as redis:
        lost = len(redis.lrange("celery", 0, 9))
        redis.ltrim("celery", lost, -1)

        def shuffled():
            redis.eval(SHUFFLE, 0, *(dice.randrange(10_000) for _ in range(20)))
            return len(site.out.effects()) == size

        shuffled()
        site.launch()
        until(shuffled)
        assert [result(run) for run in runs] == [["a"]] * size
        assert redis.info("commandstats")["cmdstat_lpush"]["calls"] <= 1.25 * size + lost
    assert len(site.out.effects()) == size


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_waiting_in_a_busy_worker_spends_no_delivery(make_site, pool):
    site = make_site("postgres", "quorum", ckpt_lease=0.5, worker_enable_remote_control=False)
    queue = site.conf["task_default_queue"]
    # The first delivery that fails would drop a message.
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": 0}
    site.app.conf.task_queues = [kombu.Queue(queue, queue_arguments=arguments)]
    busy = site.worker(pool=pool, test_queue_arguments=arguments)
    site.tasks.stock_node.delay(name="long", gate="never")
    until(site.out.effects)
    lone = site.tasks.work.apply_async(([], "lone"), compression="gzip", headers={"tenant": "north"}, priority=3)
    run = site.chain("ab").delay()
    until(lambda: min(busy.logs().count(f"[{sent}] received") for sent in (lone.id, link_of(run, "a").task_id)) >= 3)

    site.worker(test_queue_arguments=arguments)
    assert result(run) == ["a", "b"]
    until(lambda: site.out.effects("lone"))
    assert (result(site.run(lone.id)), sorted(site.out.names())) == (["lone"], ["a", "b", "lone", "long"])


def test_a_message_that_was_given_back_and_its_copies_run_once(make_site):
    site = make_site("postgres", "classic", ckpt_lease=0.5, ckpt_max_crashes=100)
    busy = site.worker()
    site.tasks.stock_node.delay(name="long", gate="go")
    until(site.out.effects)
    lone, run, cancelled = site.tasks.work.delay([], "lone"), site.chain("a").delay(), site.chain("x").delay()
    until(lambda: busy.logs().count("] received") >= 7)
    cancelled.cancel()
    site.out.set("go")
    until(lambda: busy.logs().count("dropped a message") >= 4)
    assert (result(run), result(site.run(lone.id)), sorted(site.out.names())) == (
        ["a"],
        ["lone"],
        ["a", "lone", "long"],
    )


@pytest.mark.parametrize("broker", ["classic", "quorum", "sqs"])
def test_a_message_that_is_too_large_stops_its_link_and_says_why(make_site, broker):
    site = make_site("postgres", broker, ckpt_resend_after=0.5)
    worker, tasks, large = site.worker(), site.tasks, "x" * (MAX_MESSAGE + 1)
    later = chain(tasks.repeat.s("x", len(large)), tasks.plain_repeat.s(0)).apply_async(allow_plain=True)
    first = chain(tasks.plain_repeat.s(large, 0)).apply_async(allow_plain=True)
    # Only RabbitMQ has a limit for headers that is under ours. This link is checkpointed, and still must stop.
    headers = [] if broker == "sqs" else [chain(tasks.repeat.s("x", 1).set(headers={"note": "x" * 200_000})).delay()]
    for run in (later, first, *headers):
        assert isinstance(error := stopped(run), RunParked)
        assert "cannot be sent: MessageRefused: The broker refuses it" in str(error)

    # Its task has run, so sending the run again must not repeat that.
    by_its_result = chain(tasks.plain_repeat.s("x", len(large)))
    error = stopped(by_its_result.apply_async(run_id="result", allow_plain=True))
    assert (type(error), "The broker refuses it" in str(error)) == (UnstorableValue, True)
    assert by_its_result.apply_async(run_id="result", allow_plain=True).state == "FAILURE"

    called_back = chain(
        tasks.repeat.s("x", len(large)).set(link=[tasks.plain_repeat.s(0), tasks.plain_repeat.si("y", 1)])
    )
    assert result(called_back.delay()) == large
    until(lambda: len(site.out.effects("plain_repeat")) == 2)
    assert "cannot be sent, and is dropped: MessageRefused" in worker.logs()

    later.rewind("repeat")
    assert isinstance(stopped(later), RunParked)
    later.skip("plain_repeat", value="by hand")
    assert result(later) == "by hand"
    assert [effect["times"] for effect in site.out.effects("plain_repeat")] == [len(large), 1]


def test_a_full_queue_is_waited_for(make_site):
    site = make_site("postgres", "classic", ckpt_resend_after=0.5)
    queue, arguments = site.conf["task_default_queue"], {"x-max-length": 1, "x-overflow": "reject-publish"}
    site.app.conf.task_queues = [kombu.Queue(queue, queue_arguments=arguments)]
    site.tasks.plain_repeat.delay("fills it", 1)
    run = chain(site.tasks.plain_repeat.s("x", 2)).apply_async(allow_plain=True)
    site.worker("-Q", "elsewhere", test_queue_arguments=arguments)
    until(lambda: site.store.read(run.id).links[0].outbox.send_failures > 3)
    site.worker(test_queue_arguments=arguments)
    assert (result(run), len(site.out.effects())) == ("xx", 2)

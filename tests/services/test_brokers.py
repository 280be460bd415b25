"""Brokers that keep no order, count deliveries, or refuse a message."""

import random
import uuid

import celery
import kombu
import pytest
from celery import Celery

from celery_ckpt import RunParked, UnstorableValue, chain
from tests.support.servers.rabbitmq import MAX_MESSAGE
from tests.support.servers.redis import Redis
from tests.support.site import link_of, result, stopped
from tests.support.waiting import TIMEOUT, until

TOO_LARGE = MAX_MESSAGE + 1
# In one command, so that a worker never finds the queue empty.
SHUFFLE = """
local waiting = redis.call('LRANGE', 'celery', 0, -1)
for _, dice in ipairs(#waiting > 0 and ARGV or {}) do
  local message = waiting[dice % #waiting + 1]
  if redis.call('LREM', 'celery', 1, message) == 1 then redis.call('RPUSH', 'celery', message) end
end
"""


def arrivals(worker, task_id):
    return worker.logs().count(f"[{task_id}] received")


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
    # The first delivery that fails would drop a message.
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": 0}
    site.app.conf.task_queues = [kombu.Queue(site.queue, queue_arguments=arguments)]
    busy = site.worker(pool=pool, test_queues={site.queue: arguments})
    site.tasks.stock_node.delay(name="long", gate="never")
    until(site.out.effects)
    lone = site.tasks.work.apply_async(([], "lone"), compression="gzip", headers={"tenant": "north"}, priority=3)
    run = site.chain("ab").delay()
    until(lambda: min(arrivals(busy, sent) for sent in (lone.id, link_of(run, "a").task_id)) >= 3)

    site.worker(test_queues={site.queue: arguments})
    assert result(run) == ["a", "b"]
    until(lambda: site.out.effects("lone"))
    assert (result(site.run(lone.id)), sorted(site.out.names())) == (["lone"], ["a", "b", "lone", "long"])


def test_a_message_that_was_given_back_and_its_copies_run_once(make_site):
    site = make_site("postgres", "classic", ckpt_lease=0.5, ckpt_max_crashes=100)
    busy = site.worker()
    site.tasks.stock_node.delay(name="long", gate="go")
    until(site.out.effects)
    lone, run, cancelled = site.tasks.work.delay([], "lone"), site.chain("a").delay(), site.chain("x").delay()
    until(lambda: all(arrivals(busy, sent) >= 2 for sent in (lone.id, link_of(run, "a").task_id)))
    cancelled.cancel()
    site.out.set("go")
    until(lambda: site.out.effects("lone"))
    assert (result(run), result(site.run(lone.id)), result(site.chain("z").delay())) == (["a"], ["lone"], ["z"])
    assert sorted(site.out.names()) == ["a", "lone", "long", "z"]


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_lone_task_that_was_given_back_neither_runs_nor_expires_where_it_waited(make_site, own, pool):
    backend = own(Redis()).url()
    site = make_site("postgres", "classic", ckpt_lease=0.5, ckpt_task_retention=0, result_backend=backend)
    busy = site.worker(pool=pool)
    site.tasks.stock_node.delay(name="long", gate="go")
    until(site.out.effects)
    paid, revoked = (site.tasks.work.delay([], name) for name in ("paid", "revoked"))
    until(lambda: arrivals(busy, paid.id) >= 2 and arrivals(busy, revoked.id) >= 2)
    other = site.worker()
    assert (paid.get(timeout=TIMEOUT), revoked.get(timeout=TIMEOUT)) == (["paid"], ["revoked"])
    until(lambda: not site.store.backend.records([paid.id, revoked.id]))
    other.kill()
    site.app.control.revoke(revoked.id, destination=[busy.name()], reply=True, limit=1, timeout=TIMEOUT)
    site.out.set("go")
    assert result(site.chain("z").delay()) == ["z"]
    assert (sorted(site.out.names()), "Discarding" in busy.logs()) == (["long", "paid", "revoked", "z"], False)


def test_a_link_that_was_planned_as_plain_is_not_lost_by_being_given_back(make_site):
    site = make_site("postgres", "classic", ckpt_lease=0.5)
    busy = site.worker()
    site.tasks.stock_node.delay(name="long", gate="never")
    until(site.out.effects)
    older = Celery(set_as_current=False)
    older.conf.update(site.conf)

    @older.task(name="tests.work", shared=False)
    def work(trail, name):
        pass

    run = chain(work.s([], "a"), app=older).apply_async(allow_plain=True)
    until(lambda: arrivals(busy, link_of(run, "work").task_id) >= 2)
    busy.kill()
    site.worker()
    assert (result(run), site.out.names()) == (["a"], ["long", "a"])


@pytest.mark.parametrize("broker", ["classic", "quorum", "sqs"])
def test_a_link_whose_message_is_too_large_parks_and_says_why(make_site, broker):
    site = make_site("postgres", broker, ckpt_resend_after=0.5)
    site.worker()
    later = chain(site.tasks.repeat.s("x", TOO_LARGE), site.tasks.plain_repeat.s(0)).apply_async(allow_plain=True)
    first = chain(site.tasks.plain_repeat.s("x" * TOO_LARGE, 0)).apply_async(allow_plain=True)
    # Only RabbitMQ has a limit for headers that is under ours. This link is checkpointed, and still must stop.
    long = chain(site.tasks.repeat.s("x", 1).set(headers={"note": "x" * 200_000}))
    for run in (later, first, *([] if broker == "sqs" else [long.delay()])):
        assert isinstance(error := stopped(run), RunParked)
        assert "cannot be sent: MessageRefused: The broker refuses it" in str(error)

    later.rewind("repeat")
    assert isinstance(stopped(later), RunParked)
    later.skip("plain_repeat", value="by hand")
    assert (result(later), site.out.effects("plain_repeat")) == ("by hand", [])


@pytest.mark.no_resends
@pytest.mark.parametrize("broker", ["classic", "sqs"])
def test_a_result_or_a_callback_that_is_too_large_is_not_lost_in_silence(make_site, broker):
    site = make_site("postgres", broker)
    worker, tasks = site.worker(), site.tasks
    # Its task has run, so sending the run again must not repeat that.
    large = chain(tasks.plain_repeat.s("x", TOO_LARGE))
    error = stopped(large.apply_async(run_id="result", allow_plain=True))
    assert (type(error), "The broker refuses it" in str(error)) == (UnstorableValue, True)
    assert large.apply_async(run_id="result", allow_plain=True).state == "FAILURE"

    callbacks = [tasks.plain_repeat.s(0), tasks.plain_repeat.si("y", 1)]
    result(chain(tasks.repeat.s("x", TOO_LARGE).set(link=callbacks)).delay())
    until(lambda: len(site.out.effects("plain_repeat")) == 2)
    assert "cannot be sent, and is dropped: MessageRefused" in worker.logs()
    assert [effect["times"] for effect in site.out.effects("plain_repeat")] == [TOO_LARGE, 1]


@pytest.mark.no_resends
def test_what_celery_sends_as_a_group_is_confirmed_too(make_site, own):
    site = make_site("postgres", "classic", result_backend=own(Redis()).url())
    site.worker()

    def plain(*names):
        return [site.tasks.stock_node.si(name=name) for name in names]

    site.chain("a", a={"fail_until": "never", "options": {"link_error": plain("errback")}}).delay()
    site.chain("b", b={"options": {"link": celery.group(plain("one", "two"))}}).delay()
    celery.chain(site.tasks.work.s([], "c"), celery.chord(plain("three", "four"), *plain("body"))).delay()
    celery.chord([site.tasks.work.s([], "d")], celery.group(plain("five", "six")), app=site.app).delay()
    until(lambda: set(site.out.names()) == {*"abcd", "errback", "one", "two", "three", "four", "body", "five", "six"})


@pytest.mark.parametrize("trouble", ["is full", "has other arguments"])
def test_a_queue_that_refuses_for_now_is_waited_for(make_site, trouble):
    site, name = make_site("postgres", "classic", ckpt_resend_after=2), uuid.uuid4().hex
    arguments = {"x-max-length": 0, "x-overflow": "reject-publish"}
    with site.app.connection_for_write() as connection:
        queue = kombu.Queue(name, kombu.Exchange(name), name, queue_arguments=arguments)(connection.default_channel)
        queue.declare()
        worker = site.worker(
            "-Q", site.queue, test_queues={name: arguments if trouble == "is full" else {}, site.queue: {}}
        )
        node = site.tasks.stock_node
        both = celery.group(node.si(name="at once"), node.si(name="called back").set(queue=name))
        steps = chain(site.tasks.work.s([], "a").set(link=both), node.si(name="b").set(queue=name))
        run = steps.apply_async(allow_plain=True)
        until(lambda: site.store.read(run.id).links[1].outbox.send_failures > 3)
        # Once from the pool and once from the notifier, each of which then remembers it.
        assert (run.state, len(site.out.effects("at once"))) == ("STARTED", 2)
        worker.kill()
        queue.delete()
    site.worker("-Q", f"{name},{site.queue}")
    assert result(run) == "b"
    until(lambda: site.out.effects("called back"))


@pytest.mark.parametrize("confirms", [False, True])
def test_a_memory_alarm_stops_no_worker_and_multiplies_no_message(make_site, confirms):
    site = make_site("postgres", "classic", ckpt_lease=1, broker_transport_options={"confirm_publish": confirms})
    patient = {"x-consumer-timeout": 600_000}
    site.app.conf.task_queues = [kombu.Queue(site.queue, queue_arguments=patient)]
    busy, tasks = site.worker(test_queues={site.queue: patient}), site.tasks
    run = chain(tasks.work.s([], "a", gate="go"), tasks.stock_node.si(name="plain")).apply_async(allow_plain=True)
    until(site.out.effects)
    tasks.work.delay([], "lone")
    site.broker.control("set_vm_memory_high_watermark", "0.00001")
    try:
        until(lambda: "could not go back" in busy.logs())
        site.out.set("go")
        until(lambda: site.out.effects("lone") and site.store.read(run.id).links[1].outbox.send_failures > 1)
        assert "memory or disk alarm" in run.status().reason
    finally:
        site.broker.control("set_vm_memory_high_watermark", "0.6")
    assert (result(run), sorted(site.out.names())) == ("plain", ["a", "lone", "plain"])


def test_a_user_who_may_not_write_to_the_default_exchange_can_send(make_site, shared_server):
    rabbitmq, user = shared_server("rabbitmq"), uuid.uuid4().hex
    rabbitmq.control("add_user", user, "guest")
    rabbitmq.control("set_permissions", user, ".*", "^(?!amq)", ".*")
    topics = {"task_default_exchange": user, "task_default_exchange_type": "topic", "task_default_routing_key": "all"}
    site = make_site("postgres", "classic", broker_url=rabbitmq.url().replace("guest", user, 1), **topics)
    site.worker()
    assert result(chain(site.tasks.plain_repeat.s("x", 2)).apply_async(allow_plain=True)) == "xx"

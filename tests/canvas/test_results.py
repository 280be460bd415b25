"""A `Run` as an `AsyncResult`, and what the result backend and monitors see of it."""

import copy
import json
import pickle
from unittest import mock

import celery
import pytest
from celery.contrib.abortable import AbortableAsyncResult
from celery.exceptions import TaskRevokedError
from celery.result import AsyncResult, GroupResult, ResultSet, result_from_tuple

from celery_ckpt import NotSupported, Run, RunParked, UnknownRun, chain, chord, group
from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.engine import outbox
from tests.canvas.test_events import monitor
from tests.support.servers.base import free_port
from tests.support.site import link_of, result, stopped
from tests.support.waiting import until


@pytest.fixture
def invert(lab):
    return lab.task(lambda task, number: 1 / number, name="invert")


def test_it_reads_as_the_result_of_a_stock_chain_with_no_result_backend(lab, invert):
    total = lab.task(lambda task, numbers: sum(numbers), name="total")
    run = lab.start(invert.s(2), chord([invert.s(), chain(invert.s(), invert.s())], total.s()), invert.s())
    assert isinstance(run, AsyncResult)
    assert (run.task_id, run.info, run.wait(), run.children, run.name) == ("run", 0.4, 0.4, [], "invert")
    assert run == "run" == AsyncResult("run", app=lab.app) == copy.copy(run)
    assert (run.parent.get(), run.parent.id) == (2.5, lab.link("total").task_id)
    header = run.parent.parent
    assert (isinstance(header, GroupResult), header.get(), header.completed_count()) == (True, [2, 0.5], 2)
    assert (header.parent.result, header.parent.parent) == (0.5, None)
    assert result_from_tuple(json.loads(json.dumps(run.as_tuple())), lab.app).as_tuple() == run.as_tuple()
    assert list(run.collect()) == [(run, 0.4)]
    assert not hasattr(run, "results")
    run.forget()
    assert run.get(no_ack=True, follow_parents=True) == 0.4


def test_status_is_text_and_can_still_be_called(lab, invert):
    assert lab.run.status == "PENDING"
    with pytest.raises(UnknownRun):
        lab.run.status()
    run = lab.start(invert.s(0))
    earlier = run.status
    assert earlier == json.loads(json.dumps(earlier)) == pickle.loads(pickle.dumps(earlier)) == "FAILURE"
    run.skip("invert", value=1)
    assert earlier().state == Run.status(run).state == run.status == "SUCCESS"
    with mock.patch.object(run, "status", return_value="patched"):
        assert run.status() == "patched"


def test_the_tuple_of_a_long_chain_can_be_read_back(lab, invert):
    with mock.patch.object(lab.engine.publisher, "run_eagerly"):
        run = chain([invert.si(1)] * 1200).delay()
    assert len(result_from_tuple(json.loads(json.dumps(run.as_tuple())), lab.app).as_list()) == 101


def test_a_groups_run_has_its_members_results_and_errors(lab, invert):
    swap = lab.task(lambda task: task.replace(invert.s(4)), name="swap")
    run = group(invert.s(2), chain(invert.s(0), invert.s()), swap.s()).apply_async(run_id="run")
    assert [member.state for member in run] == ["SUCCESS", "FAILURE", "SUCCESS"]
    assert (len(run), run.completed_count(), run[2].get(), run.children) == (3, 2, 0.25, run.results)
    assert [type(value) for value in run.join(propagate=False)] == [float, ZeroDivisionError, float]
    for waiting in (run.join, run.results[1].get):
        with pytest.raises(ZeroDivisionError):
            waiting()
    member = run.results[1]
    run.skip("invert#2", value=10)
    assert (Run("run", lab.app).join(), member.get()) == ([0.5, 0.1, 0.25], 0.1)
    heard = []
    run.get(callback=lambda task_id, value: heard.append((task_id, value)))
    assert heard == [(member.id, member.result) for member in run]
    with pytest.raises(NotSupported, match=r"Run\(id\)"):
        run.save()


def test_a_body_may_return_a_result_and_what_it_sends_is_its_child(site):
    site.worker(concurrency=2)
    runs = [chain(site.tasks.count.s(0), site.tasks.start_others.si(many)).delay() for many in (False, True)]
    assert [result(result_from_tuple(one, site.app)) for one in ResultSet(runs).join(timeout=60)] == [2, [2, 3]]
    assert [result(child) for child in runs[0].children] == [2]
    assert [result(child) for child in until(lambda: runs[1].children)] == [[2, 3]]


@pytest.mark.parametrize("by_id", [False, True])
def test_progress_and_an_abort_go_through_the_run_id(site, by_id):
    site.worker()
    run = chain(site.tasks.abortable.s(), site.tasks.abortable.s()).delay()
    seen, heard = site.app.AsyncResult(run.id), []
    until(lambda: seen.state == "PROGRESS")
    assert (seen.info, run.info, run.state) == ({"done": 3}, {"done": 3}, "STARTED")

    def abort(news):
        heard.append(news["status"])
        (AbortableAsyncResult(run.id, app=site.app) if by_id else run).abort()

    assert run.get(60, on_message=abort) is True
    assert (heard[0], heard[-1], run.parent.get()) == ("PROGRESS", "SUCCESS", True)


def test_revoke_can_terminate(site):
    site.worker()
    run = site.chain("ab", a={"gate": "never"}).delay()
    until(site.out.effects)
    run.revoke(terminate=True)
    assert isinstance(stopped(run), TaskRevokedError)
    assert run.parent.state == "REVOKED"


def test_an_unknown_option_reaches_the_transport_on_every_send(site):
    site.worker()
    site.out.set("kill child after_claim describe_message")
    told, untold = site.tasks.describe_message.si().set(GroupId="acme"), site.tasks.describe_message.si()
    result(chain(site.tasks.count.s(0), told, untold, fuse=True).delay())
    assert [effect["group"] for effect in site.out.effects("message")] == ["acme", None]


@pytest.mark.parametrize("state", ["FAILURE", "PARKED"])
def test_a_parked_run_shows_in_the_backend_the_log_and_events(make_site, state):
    site = make_site(**({} if state == "FAILURE" else {"ckpt_parked_state": state}))
    worker = site.worker("--task-events")
    with monitor(site.app) as heard:
        run = site.chain("a", task="careful", a={"die_until": "fixed"}).delay()
        lone = site.tasks.careful.delay([], "b", die_until="fixed")
        for seen in (site.app.AsyncResult(run.id), lone):
            until(lambda seen=seen: seen.state == state)
            assert isinstance(seen.info, RunParked) if state == "FAILURE" else "rerun" in seen.info["reason"]
        kind, ids = f"task-{'failed' if state == 'FAILURE' else 'parked'}", {link_of(run, "a").task_id, lone.id}
        until(
            lambda: {one["uuid"] for one in heard() if one["type"] == kind and "RunParked" in one["exception"]} == ids
        )
    assert worker.logs().count("is parked, and needs a person") == 2
    site.out.set("fixed")
    site.run(lone.id).rerun("careful")
    until(lambda: site.app.AsyncResult(lone.id).state == "SUCCESS")


def test_a_parked_member_does_not_fail_a_stock_chord_that_polls(make_site, tmp_path):
    site = make_site(result_backend=f"db+sqlite:///{tmp_path / 'results.db'}")
    site.app.AsyncResult("makes the tables").ready()
    site.worker()
    sent = celery.chord([site.tasks.careful.s([], "a", die_until="fixed")], site.tasks.show.s()).delay()
    member = site.run(sent.parent.results[0].id)
    until(lambda: member.status == "PARKED" and not site.store.read(member.id, ()).run.notices)
    assert sent.parent.results[0].state == "PENDING"
    member.skip("careful", value="by hand")
    assert result(sent) == "['by hand']"


@pytest.mark.parametrize(("broker", "conf"), [("redis", {}), ("classic", {"result_backend": "rpc://"})])
def test_progress_follows_a_wait_however_slow_the_signals_sender_is(make_site, broker, conf):
    site = make_site(broker=broker, **conf)
    site.worker()
    run = chain(site.tasks.approved.s()).delay()
    seen, confirm_sent = site.app.AsyncResult(run.id), outbox.confirm_sent
    until(lambda: seen.state == "WAITING" and not site.store.run_record(run.id).notices)

    def slowly(*args):
        until(lambda: seen.state == "PROGRESS")
        confirm_sent(*args)

    with mock.patch.object(outbox, "confirm_sent", slowly):
        run.signal("yes")
    assert seen.state == "PROGRESS"
    site.out.set("finish")
    assert result(seen) is None


def test_progress_outlasts_a_notice_that_a_sweeper_gives_late(site):
    site.worker()
    run = chain(site.tasks.approved.s()).delay()
    seen = site.app.AsyncResult(run.id)
    until(lambda: seen.state == "WAITING")
    with mock.patch.object(outbox, "send_notices"):
        run.signal("yes")
    until(lambda: seen.state == "PROGRESS" and not site.store.run_record(run.id).notices)
    engine_of(site.app).publisher.store_run_result(run.id)
    assert seen.state == "PROGRESS"
    site.out.set("finish")
    assert result(seen) is None


@pytest.mark.parametrize("options", [{}, {"countdown": 0.1}])
def test_rpc_keeps_the_result_of_a_run_that_ends_before_its_sender_looks(make_site, options):
    site = make_site(broker="classic", result_backend="rpc://")
    site.worker()
    run = site.chain("ab").apply_async(**options)
    until(lambda: (stored := site.store.run_record(run.id)).state == "SUCCESS" and not stored.notices)
    assert result(site.app.AsyncResult(run.id)) == ["a", "b"]


def test_rpc_keeps_the_result_of_a_stock_chain_that_begins_with_a_run(make_site):
    site = make_site(broker="classic", result_backend="rpc://")
    worker = site.worker()
    sent = celery.chain(site.chain("ab"), site.tasks.show.s()).delay()
    until(lambda: f"[{sent.id}] succeeded" in worker.logs())
    assert result(sent) == "['a', 'b']"


def test_rpc_keeps_the_result_of_a_run_that_a_task_sends_under_gevent(make_site):
    site = make_site("postgres", "classic", result_backend="rpc://")
    site.worker(pool="gevent", concurrency=4)
    outer = chain(site.tasks.await_a_run.s()).delay()
    [sent] = until(lambda: site.out.effects("sent"))
    until(lambda: (stored := site.store.run_record(sent["run"])).state == "SUCCESS" and not stored.notices)
    site.out.set("look")
    assert result(outer) == 2


def test_a_run_is_stored_though_its_rpc_queue_cannot_be_declared(make_site, caplog):
    site = make_site(broker="classic", result_backend="rpc://")
    site.worker()
    site.app.conf.broker_write_url = f"amqp://127.0.0.1:{free_port()}//"
    assert result(site.chain("ab").delay()) == ["a", "b"]
    assert "AsyncResult may miss" in caplog.text


def test_rpc_over_redis_gets_no_state_that_a_poll_could_put_behind_the_result(make_site):
    site = make_site(result_backend="rpc://")
    site.worker()
    site.out.set("finish")
    run = chain(site.tasks.approved.s()).delay()
    heard = []
    until(lambda: run.state == "WAITING" and not site.store.run_record(run.id).notices)
    run.signal("yes")
    site.app.AsyncResult(run.id).get(60, on_message=heard.append)
    assert [news["status"] for news in heard if news["task_id"] == run.id] == ["SUCCESS"]

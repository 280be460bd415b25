"""Runs that stop on purpose, or at a limit."""

import pytest
from celery.exceptions import Reject, SoftTimeLimitExceeded, TaskRevokedError, TimeLimitExceeded

from celery_ckpt import InvalidAction, RunStopped
from tests.support.site import LEASE, link_of, result, stopped
from tests.support.waiting import holds, until


@pytest.mark.parametrize(
    ("limit", "error"), [("time_limit", TimeLimitExceeded), ("soft_time_limit", SoftTimeLimitExceeded)]
)
def test_a_time_limit_fails_the_link(site, limit, error):
    site.worker()
    run = site.chain("abc", b={"gate": "go", "options": {limit: 1}}).delay()
    with pytest.raises(error):
        result(run)
    holds(lambda: site.out.names() == ["a", "b"] and run.state == "FAILURE", 1.5 * LEASE)
    site.out.set("go")
    run.resume()
    assert result(run) == ["a", "b", "c"]


def test_a_run_cancelled_while_no_worker_is_up_stays_cancelled(site):
    steps = site.chain("ab")
    run = steps.apply_async(run_id="night")
    assert run.cancel().changed
    site.worker().assert_log_exists("dropped a message")
    steps.apply_async(run_id="night")
    holds(lambda: run.state == "REVOKED" and not site.out.effects(), 2 * LEASE)
    with pytest.raises(TaskRevokedError):
        result(run)
    run.resume()
    assert result(run) == ["a", "b"]


def test_a_running_link_commits_after_a_cancel_and_the_next_does_not_start(site):
    site.worker()
    run = site.chain("ab", a={"gate": "go"}).delay()
    until(site.out.effects)
    run.cancel()
    assert run.state == "STARTED"
    with pytest.raises(InvalidAction, match="is running"):
        run.rewind("a")
    site.out.set("go")
    assert isinstance(stopped(run), TaskRevokedError)
    holds(lambda: site.out.names() == ["a"], 1.5 * LEASE)
    assert run.resume().reuses == ("a",)
    assert result(run) == ["a", "b"]


@pytest.mark.parametrize("running", [False, True])
def test_revoking_a_links_task_cancels_the_run(site, running):
    site.worker()
    run = site.chain("abc", **{"b" if running else "a": {"gate": "go"}}).delay()
    until(lambda: site.out.effects("b" if running else "a"))
    assert site.control().revoke(link_of(run, "b").task_id, terminate=running, reply=True, limit=1, timeout=30)
    if not running:
        site.out.set("go")
    assert isinstance(stopped(run), TaskRevokedError)
    site.out.set("go")
    run.resume()
    assert result(run) == ["a", "b", "c"]
    assert len(site.out.effects("b")) == 1 + running


def test_revoking_the_run_id_cancels_the_run_once(site):
    site.worker()
    run = site.chain("ab", a={"gate": "go"}).delay()
    until(site.out.effects)
    assert site.control().revoke(run.id, reply=True, limit=1, timeout=30)
    site.out.set("go")
    assert isinstance(stopped(run), TaskRevokedError)
    assert site.out.names() == ["a"]
    run.resume()
    assert result(run) == ["a", "b"]


def test_ignore_reject_and_clearing_the_chain(site):
    site.worker()
    ignored = site.chain("ax", a={"fail_until": "never", "error": "ignore"}).delay()
    rejected = site.chain("bx", b={"fail_until": "never", "error": "reject"}).delay()
    ended = site.chain("cx", c={"do": "end the chain"}).delay()
    assert isinstance(stopped(ignored), RunStopped)
    assert isinstance(stopped(rejected), Reject)
    assert result(ended) == ["c"]
    assert [run.state for run in (ignored, rejected, ended)] == ["IGNORED", "FAILURE", "SUCCESS"]
    holds(lambda: sorted(site.out.names()) == ["a", "b", "c"], 1.5 * LEASE)

    requeued = site.chain("d", d={"fail_until": "fixed", "error": "requeue"}).delay()
    until(lambda: len(site.out.effects("d")) > 1)
    site.out.set("fixed")
    assert result(requeued) == ["d"]


@pytest.mark.parametrize(
    ("pool", "broker"), [("prefork", "redis"), ("threads", "classic"), ("solo", "redis"), ("gevent", "quorum")]
)
def test_a_warm_shutdown_keeps_the_lease_until_the_link_ends(make_site, pool, broker):
    site = make_site("postgres", broker)
    site.two_workers(pool=pool)
    run = site.chain("ab", a={"gate": "go"}).delay()
    until(site.out.effects)
    leaving = site.worker_of(run, "a")
    leaving.kill("SIGTERM")
    holds(lambda: link_of(run, "a").crashes == 0, 2.5 * LEASE)
    site.out.set("go")
    assert result(run) == ["a", "b"]
    assert site.out.names() == ["a", "b"]
    assert leaving.container.wait() == 0

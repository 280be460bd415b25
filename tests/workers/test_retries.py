"""`retry()` and `autoretry_for` go through the store."""

from datetime import timedelta

from celery_ckpt import LinkFailed, chain
from tests.support.site import link_of, result, stopped
from tests.support.tasks import Declined
from tests.support.waiting import until


def test_each_way_of_retrying_runs_the_next_link_once(site):
    site.worker(concurrency=2)
    expected = {"raise": "7", "return": "7", "swallow": "7", "new arguments": "9"}
    for style, shown in expected.items():
        run = chain(site.tasks.count.s(6), site.tasks.retrying.s(2, style=style), site.tasks.show.s()).delay()
        assert result(run) == shown
        attempts = site.out.effects("retrying")[-3:]
        assert [effect["retries"] for effect in attempts] == [0, 1, 2]
        assert len({effect["key"] for effect in attempts}) == 1
    assert len(site.out.effects("show")) == len(expected)

    run.rewind("retrying")
    assert result(run) == "9"
    assert [effect["value"] for effect in site.out.effects("retrying")[-3:]] == [7, 8, 9]


def test_autoretry_fails_at_its_limit_and_a_resume_gives_a_fresh_budget(site):
    site.worker()
    run = site.chain("a", task="autoretrying", a={"fail_until": "never"}).delay()
    assert isinstance(stopped(run), Declined)
    run.resume()
    stopped(run)
    assert [effect["retries"] for effect in site.out.effects("a")] == [0, 1, 2, 0, 1, 2]


def test_a_delay_lives_in_the_store_and_outlasts_broker_and_worker(site):
    worker = site.worker()
    run = chain(site.tasks.retrying.s(7, 1, countdown=3)).delay()
    until(lambda: link_of(run, "retrying").retries == 1)
    assert "is due at" in run.status().reason
    waiting = link_of(run, "retrying")
    assert (waiting.error, waiting.due_at - waiting.queued_at) == ("Declined: declined with 0", timedelta(seconds=3))
    worker.kill()
    site.broker.wipe()
    site.worker()
    assert result(run) == 7
    assert link_of(run, "retrying").started_at >= waiting.due_at


def test_a_links_countdown_starts_when_the_link_before_commits(site):
    site.worker()
    run = site.chain("ab", b={"options": {"countdown": 1}}).delay()
    result(run)
    first, second = run.status().links
    assert second.started_at >= second.due_at == first.finished_at + timedelta(seconds=1)


def test_a_retry_may_change_queue_and_headers(site):
    site.worker("-Q", "celery,slow")
    assert result(chain(site.tasks.retrying.s(7, 1, queue="slow", headers={"mine": 1})).delay()) == 7
    assert [effect["via"] for effect in site.out.effects("retrying")] == ["celery", "slow"]


def test_a_bare_retry_exception_fails_the_link(site):
    site.worker()
    error = stopped(site.chain("a", a={"fail_until": "never", "error": "bare retry"}).delay())
    assert isinstance(error, LinkFailed)
    assert "self.retry()" in str(error)

"""With `fuse=True` a worker goes on to the next link with no message, where that changes nothing else."""

from datetime import datetime, timezone

import pytest
from celery.exceptions import TaskRevokedError

from celery_ckpt import chain
from tests.support.site import link_of, result, stopped
from tests.support.waiting import until


@pytest.fixture
def site(make_site):
    made = make_site(fuse=True)
    made.out.set("note arrivals")
    return made


def bodies(site):
    return "".join(name for name in site.out.names() if len(name) == 1)


@pytest.mark.no_resends
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_one_message_runs_them_all_and_each_is_a_task_of_its_own(site, pool):
    site.worker(pool=pool)
    site.out.set("note signals")
    own = {"task": "hooked", "options": {"headers": {"tenant": "north"}}}
    run = site.chain("abc", b=own).delay()
    assert result(run) == ["a", "b", "c"]
    until(lambda: len(site.out.effects("task_postrun")) == 3)

    assert site.arrivals() == "a"
    assert site.out.names()[1:] == [
        *("task_prerun", "a", "task_postrun"),
        *("task_prerun", "before_start", "b", "on_success", "task_postrun"),
        *("task_prerun", "c", "task_postrun"),
    ]
    ids, seen = [link.task_id for link in run.status().links], site.out.effects("task_prerun")
    assert [one["id"] for one in seen] == ids
    assert [one["parent"] for one in seen[1:]] == ids[:2]
    assert [one["args"] for one in seen] == [[[], "a"], [["a"], "b"], [["a", "b"], "c"]]
    assert [one["tenant"] for one in seen] == [None, "north", None]
    assert [entry.action for entry in run.history()] == ["submitted", *["started", "committed"] * 3]
    assert site.app.AsyncResult(run.id).get(timeout=60) == ["a", "b", "c"]


@pytest.mark.no_resends
def test_a_link_that_needs_its_message_gets_one(site):
    site.worker("-Q", "celery,other")
    assert site.control().rate_limit("tests.fragile", "1000/s", reply=True, limit=1, timeout=30)
    # The link, and whether the one after it needs a message too.
    cases = [
        ({"options": {"queue": "other"}}, True),
        ({"options": {"priority": 6}}, True),
        ({"options": {"time_limit": 60}}, True),
        ({"options": {"soft_time_limit": 60}}, True),
        ({"task": "limited"}, True),
        ({"task": "fragile"}, False),
        ({"task": "careful"}, False),
        ({"options": {"countdown": 0.1}}, False),
        ({"options": {"task_id": "known to the app"}}, True),
        ({"options": {"fuse": False}}, True),
    ]
    for behaviour, next_too in cases:
        before = len(site.arrivals())
        assert result(site.chain("abcd", b=behaviour).delay()) == list("abcd")
        assert site.arrivals()[before:] == ("abc" if next_too else "ab"), behaviour


@pytest.mark.no_resends
def test_what_a_router_gives_to_one_link_holds_for_that_link(make_site):
    site = make_site(fuse=True, task_routes=["tests.support.tasks.route_by_name"])
    site.out.set("note arrivals")
    site.out.set("note signals")
    site.worker()
    assert result(site.chain("abc").delay()) == ["a", "b", "c"]
    assert site.arrivals() == "ac"
    assert [one["tenant"] for one in site.out.effects("task_prerun")] == ["north", None, None]


@pytest.mark.parametrize("keys", [None, "k" * 32])
def test_a_task_names_itself_only_after_arguments_that_are_not_secret(make_site, keys):
    site = make_site(fuse=True, ckpt_encryption_keys=keys)
    worker = site.worker()
    assert result(site.chain("abc", b={"task": "shadowed"}).delay()) == ["a", "b", "c"]
    assert ("Task work on ['a']" in worker.logs()) == (keys is None)


def test_a_cancel_or_an_error_during_the_hooks_before_it_costs_a_claimed_link_nothing(site):
    site.worker()
    steps = site.chain("ab", a={"task": "hooked"}, b={"task": "fragile"})
    site.out.set("stay in on_success")
    run = steps.delay()
    until(lambda: site.out.effects("on_success"))
    run.cancel()
    site.out.take("stay in on_success")
    assert isinstance(stopped(run), TaskRevokedError)
    assert bodies(site) == "a"
    run.resume()
    assert result(run) == ["a", "b"]

    site.out.set("reject in on_success")
    assert result(steps.delay()) == ["a", "b"]


def test_terminating_a_stretch_of_quick_links_cancels_the_run_on_a_pool_that_cannot_kill(site):
    site.worker(pool="threads")
    names = [f"l{number}" for number in range(300)]
    run = site.chain(names, l299={"gate": "cancelled"}).delay()
    until(lambda: site.out.effects("l3"))
    assert site.control().revoke(link_of(run, "l0").task_id, terminate=True, reply=True, limit=1, timeout=30)
    until(lambda: run.status().cancelled)


def test_a_link_that_has_expired_does_not_run(site):
    site.worker()
    run = site.chain("ab", b={"options": {"expires": datetime(2020, 1, 1, tzinfo=timezone.utc)}}).delay()
    assert isinstance(stopped(run), TaskRevokedError)
    assert bodies(site) == "a"


@pytest.mark.no_resends
def test_a_time_limit_on_the_worker_stays_a_limit_for_each_link(site):
    site.worker("--time-limit", "60")
    assert result(site.chain("abc").delay()) == ["a", "b", "c"]
    assert site.arrivals() == "abc"


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_from_the_signal_for_a_warm_shutdown_on_the_next_link_gets_a_message(site, pool):
    leaving = site.worker(pool=pool)
    run = site.chain("abc", b={"gate": "go"}).delay()
    until(lambda: site.out.effects("b"))
    site.worker()
    leaving.kill("SIGTERM")
    until(lambda: site.out.is_set("shutting down"))
    site.out.set("go")
    assert result(run) == ["a", "b", "c"]
    assert leaving.container.wait() == 0
    assert {effect["link"] for effect in site.out.effects("arrived")} == {"a", "c"}


@pytest.mark.no_resends
def test_a_failure_a_retry_and_a_cancel_in_a_fused_link(site):
    site.worker()
    run = site.chain("abcd", b={"fail_until": "fixed"}, c={"gate": "go"}).delay()
    assert stopped(run).code == 51
    site.out.set("fixed")
    run.resume()
    until(lambda: site.out.effects("c"))
    run.cancel()
    site.out.set("go")
    assert isinstance(stopped(run), TaskRevokedError)
    assert (bodies(site), site.arrivals()) == ("abbc", "ab")
    run.resume()
    assert result(run) == list("abcd")

    site.out.take("note arrivals")
    tasks = site.tasks
    assert result(chain(tasks.count.s(0), tasks.retrying.s(2), tasks.count.s(), fuse=True).delay()) == 2
    assert [effect["retries"] for effect in site.out.effects("retrying")] == [0, 1, 2]


def test_inspect_shows_the_first_link_and_terminating_that_stops_the_running_one(site):
    worker = site.worker()
    run = site.chain("abc", b={"gate": "go"}).delay()
    until(lambda: site.out.effects("b"))
    [active] = site.control().inspect(limit=1, timeout=30).active()[worker.name()]
    assert active["id"] == link_of(run, "a").task_id
    assert site.control().revoke(active["id"], terminate=True, reply=True, limit=1, timeout=30)
    assert isinstance(stopped(run), TaskRevokedError)
    site.out.set("go")
    run.resume()
    assert result(run) == ["a", "b", "c"]
    assert bodies(site) == "abbc"


def test_a_fused_link_still_checks_the_plan_that_it_was_chosen_from(site):
    site.worker()
    run = site.chain("abc", a={"gate": "go"}).delay()
    until(lambda: site.out.effects("a"))
    run.replan(site.chain("abc", a={"gate": "go"}, b={"fail_until": "never", "error": "ignore"}))
    site.out.set("go")
    stopped(run)
    assert (run.state, bodies(site)) == ("IGNORED", "ab")


@pytest.mark.no_resends
def test_an_uncommitted_session_is_noticed_though_the_link_before_was_the_first_to_import_the_orm(site):
    site.store.identity()  # or the worker would migrate the store, and Alembic imports the ORM
    site.worker(pool="gevent")  # the only kind that starts with nothing imported
    run = chain(site.tasks.import_orm.s(), site.tasks.book_without_commit.si(), fuse=True).delay()

    assert "session with changes" in str(stopped(run))
    assert (site.out.effects("importing")[0]["first"], site.received()) == (True, 1)

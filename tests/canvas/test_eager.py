"""Eager mode needs no store, and gives the outcomes that workers give."""

from types import SimpleNamespace

import celery
import pytest

from celery_ckpt import CheckpointTask, Run, RunStopped, UnstorableValue, chain
from tests.support.destination import Destination
from tests.support.tasks import Declined, make_app


@pytest.fixture
def site(tmp_path):
    out = Destination(tmp_path)
    app, tasks = make_app({"broker_url": "memory://", "task_always_eager": True}, out)
    return SimpleNamespace(app=app, tasks=tasks, out=out)


def test_a_run_fails_and_resumes(site, n):
    steps = chain(n("a"), n("b", fail_until="fixed")).on_error(site.tasks.errback.s())
    run = steps.apply_async(run_id="night", link=n("lone done"))
    assert (run.state, str(run.result)) == ("FAILURE", "b failed")
    site.out.set("fixed")
    assert Run("night", site.app).resume().reuses == ("a",)
    assert run.get() == {"b": ["a"]}
    assert site.out.names() == ["a", "b", "errback", "b", "lone done"]


def test_retries_and_delays_do_not_wait(site):
    run = chain(site.tasks.retrying.s(7, 2, countdown=3600), site.tasks.count.s().set(countdown=3600)).delay()
    assert run.get() == 8
    assert [effect["retries"] for effect in site.out.effects()] == [0, 1, 2]
    assert len({effect["key"] for effect in site.out.effects()}) == 1


def test_values_go_through_the_serializer(site):
    assert "'pair': [1, 2]" in chain(site.tasks.produce.s("typed"), site.tasks.show.s()).delay().get()
    assert isinstance(site.tasks.produce.delay("set").result, UnstorableValue)
    assert isinstance(chain(site.tasks.work.s([], "a", fail_until="x", error="ignore")).delay().result, RunStopped)


def test_a_lone_task_gives_an_eager_result(site):
    for _ in range(2):
        done = site.tasks.work.apply(([], "a"), task_id="mine")
        assert (type(done), done.id, done.get()) == (celery.result.EagerResult, "mine", ["a"])
    assert [effect["id"] for effect in site.out.effects()] == ["mine", "mine"]
    failed = site.tasks.work.delay([], "b", fail_until="never")
    assert (failed.state, failed.result.code, failed.result.__cause__) == ("FAILURE", 51, None)


def test_errors_propagate_if_the_app_says_so(site):
    site.app.conf.task_eager_propagates = True
    failing = site.tasks.work.s([], "a", fail_until="never")
    for send in (failing.delay, chain(failing).delay):
        with pytest.raises(Declined):
            send()


def test_stock_canvases_and_plain_tasks(site, n):
    ours = chain(n("a"), n("p", "stock_node"), allow_plain=True)
    assert celery.chain(n("lone 1"), n("lone 2"), ours).delay().get() == {"p": [{"a": [{"lone 2": ["lone 1"]}]}]}
    assert celery.chord([ours, n("lone")], n("lone body")).delay().get() == {"lone body": [[{"p": ["a"]}, "lone"]]}
    assert site.tasks.misuse.delay("child run").successful()


def test_apply_runs_here_and_leaves_the_real_store_alone(site, n, tmp_path):
    site.app.conf.update(task_always_eager=False, ckpt_store_url=f"sqlite:///{tmp_path / 'ckpt.db'}")
    assert chain(n("a"), n("b")).apply().get() == {"b": ["a"]}
    assert site.tasks.count.apply((1,)).get() == 2
    assert not (tmp_path / "ckpt.db").exists()


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_users_own_base_mixes_in_on_either_side(site, ours_first):
    seen = []

    class Own(celery.Task):
        def __call__(self, *args, **kwargs):
            seen.append(("call", args))
            return super().__call__(*args, **kwargs)

        def on_success(self, retval, task_id, args, kwargs):
            seen.append(("success", retval))

    base = type("Mixed", (CheckpointTask, Own) if ours_first else (Own, CheckpointTask), {})

    @site.app.task(base=base, shared=False)
    def pair(value):
        return value, value

    assert chain(pair.s(1)).apply().get() == [1, 1]
    assert seen == [("call", (1,)), ("success", [1, 1])]

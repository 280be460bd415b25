"""`chain` as a signature, and what it stores."""

import copy
import itertools
import pickle
from datetime import datetime, timezone

import celery
import pytest
from kombu.utils import json

from celery_ckpt import (
    CheckpointTask,
    InvalidChain,
    InvalidRunId,
    InvalidSetting,
    Run,
    UnknownRun,
    UnstorableValue,
    chain,
)
from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.planner.shapes import MAX_LINKS

THREE = [("count", [1], {}), ("show", [], {}), ("count#2", [], {})]


def test_every_way_of_building_it_gives_the_same_run(local):
    first, second, third = local.tasks.count.s(1), local.tasks.show.s(), local.tasks.count.s()
    whole = chain(first, second, third)
    for steps in [
        whole,
        chain([first, second, third]),
        chain(iter([first, second, third])),
        chain(first) | second | third,
        first | chain(second, third),
        chain(first) | (second | third),
        chain(first | second, chain(chain(), third)),
        whole.clone(),
        celery.signature(json.loads(json.dumps(whole)), app=local.app),
        celery.signature(copy.deepcopy(whole), app=local.app),
    ]:
        assert type(steps) is chain
        assert local.stored(steps.delay()) == THREE
    assert type(pickle.loads(pickle.dumps(whole))) is chain
    assert len(whole.tasks) == 3


def test_partial_arguments_go_to_the_first_link(local):
    steps = chain(local.tasks.work.s("a"), local.tasks.work.si([], "b"))
    expected = [("work", [[1], "a"], {"gate": "g"}), ("work#2", [[], "b"], {})]
    assert local.stored(steps([1], gate="g")) == expected
    partial = steps.clone(([1],), {"gate": "g"})
    assert local.stored(celery.signature(json.loads(json.dumps(partial)), app=local.app).delay()) == expected
    assert local.stored(chain(local.tasks.count.si(1)).delay(2)) == [("count", [1], {})]
    assert steps.args == ()


def test_a_clone_is_independent(local):
    steps = chain(local.tasks.count.s(1))
    clone = steps.clone().set(run_id="clone")
    clone.tasks[0].set(ckpt_name="renamed")
    assert (steps.options, steps.tasks[0].options) == ({}, {})


def test_freezing_fixes_the_run_id(local):
    steps = chain(local.tasks.count.s(1))
    run = steps.freeze()
    with pytest.raises(UnknownRun):
        run.status()
    assert steps.freeze() == steps.delay() == steps.delay() == run
    assert (local.tasks.count.si(0) | chain(local.tasks.count.s()).set(run_id="kept")).delay().id == "kept"
    assert pickle.loads(pickle.dumps(run)) == Run(run.id)


def test_link_names(local):
    count = local.tasks.count
    run = chain(count.s(1), count.s().set(ckpt_name="count#2"), count.s(), count.s().set(ckpt_name="x")).delay()
    assert [link.name for link in run.status().links] == ["count", "count#2", "count#3", "x"]
    with pytest.raises(InvalidChain, match=r"link 'count'.*Two links"):
        chain(count.s(1), count.s().set(ckpt_name="count")).delay()


def test_an_eta_is_kept_in_the_store(local):
    when = datetime(2100, 1, 1, tzinfo=timezone.utc)
    assert chain(local.tasks.count.s(1)).apply_async(eta=when).status().links[0].due_at == when


def nested(signature, depth):
    return nested(chain(signature), depth - 1) if depth else signature


REFUSED = [
    (lambda t: chain(t.plain.s(1)), InvalidChain, "tests.plain is not checkpointed"),
    (lambda t: chain(t.disabled.s(1)), InvalidChain, "allow_plain"),
    (lambda t: chain(t.count.s(1), fuse="yes"), InvalidChain, "fuse"),
    (lambda t: chain(t.count.s(1), retention=-1), InvalidSetting, "retention"),
    (lambda t: chain(t.count.s(1), celery.chord([t.count.s()])), InvalidChain, "no body"),
    (lambda t: chain(t.count.chunks([(1,)], 0)), InvalidChain, "size of a chunk"),
    (lambda t: chain(celery.group(t.count.s(n) for n in itertools.count())), InvalidChain, "50000 links"),
    (lambda t: t.count.s(1).set(run_id="x") | t.count.s(), InvalidChain, "inside a stock canvas"),
    (lambda t: chain(t.count.s(1).set(link=print)), InvalidChain, "made of signatures"),
    (lambda t: chain(t.count.s(1), chain(app=t.count.app).set(x=1), t.count), InvalidChain, r"task\.s\(\)"),
    (lambda t: chain(app=t.count.app), InvalidChain, "empty"),
    (lambda t: chain(t.count.s(1), runid="x"), InvalidChain, "Did you mean 'run_id'"),
    (lambda t: chain(t.count.s(1).set(retention=5)), InvalidChain, "outermost"),
    (lambda t: chain(t.count.s(1).set(ckpt_name="")), InvalidChain, "name"),
    (lambda t: chain(t.count.s(1).set(countdown="soon")), InvalidChain, "countdown"),
    (lambda t: chain(t.count.s(1).set(eta="soon")), InvalidChain, "eta"),
    (lambda t: chain(t.count.s(1).set(headers={"a": {1}})), InvalidChain, "JSON"),
    (lambda t: chain(t.count.s(1).set(expires="soon")), InvalidChain, "'expires'"),
    (lambda t: chain(t.count.s(1).set(headers={"eta": "x"})), InvalidChain, "Celery's own"),
    (lambda t: chain(t.count.s(1).set(delivery_mode="durable")), InvalidChain, "delivery_mode"),
    (lambda t: chain(t.count.s(1).set(time_limit=1, soft_time_limit=2)), InvalidChain, "greater than"),
    (lambda t: nested(t.count.s(1), 101), InvalidChain, "100 deep"),
    (lambda t: chain([t.count.si(1)] * (MAX_LINKS + 1)), InvalidChain, "at most 50000"),
    (lambda t: chain(t.count.s(1), t.count.s(2)), TypeError, r"link 'count#2'.*\.si\(\)"),
    (lambda t: chain(t.count.s(1), t.count.si({1})), UnstorableValue, "link 'count#2'.*arguments"),
]


@pytest.mark.parametrize(("build", "error", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_what_cannot_be_honoured_is_refused_by_name_and_nothing_is_stored(local, build, error, message):
    with pytest.raises(error, match=message):
        build(local.tasks).apply_async()
    assert local.store.runs(None, 1) == []


def test_a_run_id_given_to_delay_is_not_lost(local):
    with pytest.raises(InvalidRunId, match="apply_async"):
        chain(local.tasks.count.si(1)).delay(run_id="night")


def test_called_as_a_function_a_task_is_just_that(local):
    assert local.tasks.work([], "a") == local.tasks.work.run([], "a") == ["a"]
    assert len({effect["key"] for effect in local.out.effects()}) == 2
    assert local.store.runs(None, 1) == []


def test_joining_in_place_keeps_a_checkpointed_chain_and_the_reach_of_fuse(local):
    count = local.tasks.count
    steps = chain(count.s(0))
    steps |= count.s()
    steps |= chain(count.s(), fuse=True)
    run = steps.delay()
    links = local.store.read(run.id).links
    assert [LinkOptions.of(link, local.engine.codec).fuse for link in links] == [False, False, True]


def test_a_canvas_that_a_body_applies_runs_each_time(local):
    @local.app.task(base=CheckpointTask, bind=True, shared=False, lazy=False)
    def poll(task):
        chain(local.tasks.work.s([], "ask")).apply()
        if not task.request.retries:
            raise task.retry(countdown=0)

    assert (poll.apply().state, local.out.names()) == ("SUCCESS", ["ask", "ask"])

"""Our `group` and `chord`, and `|` under `ckpt_pipe_makes_run`."""

import copy
import itertools
import pickle

import celery
import pytest
from celery.beat import Scheduler
from celery.exceptions import ImproperlyConfigured
from kombu.utils import json

import celery_ckpt
from celery_ckpt import InvalidChain, InvalidSetting, Run, RunConflict, chain, chord, group
from celery_ckpt.adapter.apps import settings_of
from tests.support.site import result
from tests.support.waiting import until


@pytest.fixture
def t(lab):
    """Makes a signature whose result shows all that it was given."""

    @lab.task
    def node(task, *inputs, name, **more):
        lab.ran.append(name)
        if name in lab.broken:
            raise ValueError(name)
        return {name: [*inputs, *more.values()]} if inputs or more else name

    lab.ran, lab.broken = [], set()
    return lambda name: node.s(name=name).set(ckpt_name=name)


def test_every_way_of_building_them_gives_the_same_run(lab, t):
    a, b, c = map(t, "abc")
    both = group(a, b)
    for made in [both, group([a, b]), group(iter([a, b])), group(both), group(celery.group(a, b)), group(a, group(b))]:
        assert made.apply_async(run_id="group").get() == ["a", "b"]
    whole = chord([a, b], c)
    for made in [whole, chord(both, c), chord(celery.group(a, b), c), chord(iter([a, b]), c), both | c]:
        assert made.apply_async(run_id="chord").get() == {"c": [["a", "b"]]}
    assert chord([a, b])(c, run_id="chord").id == "chord"
    assert both(run_id="group").id == "group"
    for made, run_id in (both, "group"), (whole, "chord"), (chord(both, c), "chord"):
        for again in [
            made.clone(),
            json.loads(json.dumps(made)),
            copy.deepcopy(made),
            pickle.loads(pickle.dumps(made)),
        ]:
            again = celery.signature(again, app=lab.app)
            assert type(again) is type(made)
            again._app = lab.app
            again.apply_async(run_id=run_id)
    assert lab.ran == list("ababc")
    with pytest.raises(RunConflict):
        group(b, a).apply_async(run_id="group")


def test_none_one_and_partial_arguments(lab, t):
    assert group([], app=lab.app).delay().get() == []
    assert group(t("a")).delay().get() == ["a"]
    assert (group(t("a")) | t("b")).delay().get() == {"b": [["a"]]}
    assert chord([], t("b")).delay().get() == {"b": [[]]}
    assert group(t("a"), t("b").set(immutable=True)).delay(1, more=2).get() == [{"a": [1, 2]}, "b"]
    assert chord([t("a")], t("b")).delay(1).get() == {"b": [[{"a": [1]}]]}
    assert (t("a") | group(t("b"), t("c")) | t("d")).delay().get() == {"d": [[{"b": ["a"]}, {"c": ["a"]}]]}
    assert (chord([t("a")], t("b")) | t("c")).delay().get() == {"c": [{"b": [["a"]]}]}
    assert (group(t("a"), t("b")).set(run_id="kept") | t("c") | t("d")).delay().id == "kept"
    assert (len(group(t("a"), t("b"))), group(t("a"), t("b")).skew(2).tasks[1].options["countdown"]) == (2, 3)


def test_what_cannot_be_run_is_refused(lab, t):
    with pytest.raises(InvalidChain, match="at most 50000"):
        group(itertools.repeat(t("a")))
    with pytest.raises(InvalidChain, match="no body"):
        chord([t("a")]).delay()
    with pytest.raises(InvalidChain, match=r"task\.s\(\)"):
        group(t("a"), lab.app.tasks["node"]).delay()
    with pytest.raises(InvalidChain, match="lose its 'run_id'"):
        celery.chord(group(t("a"), t("b"), run_id="x"), t("c"))
    assert lab.ran == []


def test_a_resume_runs_only_the_member_that_failed_and_callbacks_and_stamps_reach_their_tasks(lab, t):
    lab.broken = {"b"}
    made = group(t("a"), t("b")).stamp(night="monday")
    made.link(t("after"))
    run = made.apply_async(run_id="run")
    assert (run.state, run.completed_count(), lab.ran) == ("FAILURE", 1, ["a", "b"])
    lab.broken = set()
    assert made.apply_async(run_id="run").get() == ["a", "b"]
    assert lab.ran == ["a", "b", "b", "after"]
    stamped = chord(group(t("a")), t("b")).stamp(night="monday")
    assert [one.options["night"] for one in (*made.tasks, *stamped.tasks)] == ["monday"] * 3


def test_a_pipe_is_a_run_only_under_the_setting_and_only_of_checkpointed_tasks(lab, t):
    plain = lab.task(lambda task, value: value, name="plain", base=celery.Task).s()
    assert not isinstance(t("a") | t("b"), chain)
    lab.app.conf.ckpt_pipe_makes_run = True
    piped = t("a").clone()
    piped |= t("b")
    for made in [t("a") | t("b") | t("c"), t("a") | (t("b") | t("c")), piped | t("c"), t("a") | chain(t("b"), t("c"))]:
        assert isinstance(made, chain)
        assert made.apply_async(run_id="run").get() == {"c": [{"b": ["a"]}]}
    assert isinstance(t("a") | celery.group(t("b"), t("c")) | t("d"), chain)
    assert lab.ran == list("abc")
    for made in [
        t("a") | plain,
        t("a") | t("b") | plain,
        plain.clone((1,)) | (t("a") | t("b")),
        celery.chain(*piped.tasks),
    ]:
        assert made.subtask_type == "chain"
        assert not isinstance(made.delay(), Run)


@pytest.mark.parametrize("setting", [{"ckpt_pipe_makes_run": "no"}, {"ckpt_parked_state": "SUCCESS"}])
def test_a_bad_setting_is_named(lab, setting):
    with pytest.raises(InvalidSetting, match=next(iter(setting))):
        settings_of(lab.app, **setting)


def test_an_empty_replacement_raises_what_celery_does(lab, t):
    for base in (type(lab.app.tasks["node"]).__base__, celery.Task):
        emptied = lab.task(lambda task: task.replace(chain(app=lab.app)), name="emptied", base=base)
        assert type(emptied.apply().result) is ImproperlyConfigured


def test_inside_stock_canvases_and_from_beat_they_give_what_celerys_own_do(site, n):
    site.worker(concurrency=2)

    def canvases(kit):
        def p(name):
            return n(name, "stock_node")

        def both():
            return kit.group(n("lone a"), n("lone b"))

        empty = kit.chain(app=site.app)
        only_on_5_7 = [
            celery.chain(empty, p("p")),
            celery.group(p("p"), empty, p("q")),
            celery.chord([p("p"), empty], p("r")),
        ]
        return [
            celery.chain(p("p"), p("q"), both(), p("r")),
            celery.chain(p("p"), p("q"), kit.chord([n("lone a"), n("lone b")], n("lone c")), p("r")),
            celery.chord(both(), p("r")),
            celery.chord([both(), p("q")], p("r")),
            celery.group(both()),
            celery.group(kit.chord(both(), n("lone c")), p("q")),
            celery.chain(p("p"), empty, p("q"), empty),
            celery.chain(p("p"), kit.chain(empty, app=site.app), p("q")),
            p("p").set(link=empty),
        ] + (only_on_5_7 if celery.VERSION >= (5, 7) else [])

    stock, ours = ([canvas.delay(1) for canvas in canvases(kit)] for kit in (celery, celery_ckpt))
    assert [result(one) for one in ours] == [result(one) for one in stock]

    named = group(n("a"), n("b")).set(run_id="inner")
    assert result(celery.chain(n("p", "stock_node"), n("q", "stock_node"), named, n("r", "stock_node")).delay())
    assert len(site.run("inner").results) == 2

    site.app.add_periodic_task(60, chord([n("x"), n("y")], n("z")), name="nightly")
    scheduler = Scheduler(site.app)
    assert result(scheduler.apply_async(scheduler.schedule["nightly"])) == {"z": [["x", "y"]]}

    result((n("lone first") | n("lone second")).delay())
    until(lambda: site.out.effects("lone second"))
    warnings = json.loads(site.command("ckpt", "check", "--json").output)["warnings"]
    assert ["ckpt_pipe_makes_run" in one["message"] for one in warnings if "tests.node ran" in one["message"]] == [True]

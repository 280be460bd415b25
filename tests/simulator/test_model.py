"""The model and the shrinker, on scenarios and histories that are made for them."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.planner.compile import plan_of
from celery_ckpt.planner.links import Origin
from simulator.generate import generate
from simulator.history import Entry, FinalLink, FinalRun, History
from simulator.model import judge
from simulator.model.evidence import precedes
from simulator.scenario import Chain, Chord, Fault, Group, Job, Pay, Point, Scenario, Work
from simulator.shrink import shrink
from simulator.tasks import app_of, canvas_of


def labelled(labels, nodes, least):
    return st.lists(nodes, min_size=least, max_size=3).map(lambda parts: dict(zip(labels, parts, strict=False)))


def around(nodes):
    groups = labelled("abc", nodes, 2).map(Group)
    return labelled("123", nodes, 1).map(Chain) | groups | groups.map(lambda header: Chord(header, Work({})))


@settings(max_examples=50)
@given(labelled("123", st.recursive(st.just(Work({})), around, max_leaves=6), 1))
def test_the_order_of_two_paths_is_the_order_that_the_planner_gives_their_links(parts):
    app = app_of("planner")
    engine = engine_of(app, eager=True)
    plan = plan_of(app, engine, canvas_of(app, Chain(parts), "r1"), Origin(), followed=False)
    paths = {name: engine.codec.decode(call)[0][0] for name, call in plan.calls.items()}
    before = {}
    for link in plan.links:
        before[link.name] = {name for one in link.plan.after for name in (one, *before[one])}
    for name, path in paths.items():
        assert {one for one in paths if precedes(paths[one], path)} == before[name] & paths.keys()


SCENARIO = Scenario(0, {"r1": Job(Chain({"1": Work({"pay": Pay("bare")}), "2": Work({})}), "acme", attended=True)})
LINKS = tuple(FinalLink(path, (path,), "id", "SUCCESS", False, None, None) for path in ("r1.1", "r1.2"))
START = ("started", "r1.1", {"tenant": "acme", "received": []})
PAID = ("paid", "r1.1:pay", {"key": "k"})
COMMIT = ("committed", "r1.1", {"started": 0})
SECOND = ("started", "r1.2", {"tenant": "acme", "received": ["r1.1"]})


def rewind(path, answer="done", **options):
    return "command", path, {"action": "rewind", "paths": (path,), "options": options, "answer": answer}


FORGET = rewind("r1.1", forget=[("work", "pay")], attempt=1)
HISTORIES = {
    "clean": ([START, PAID, COMMIT, SECOND], None),
    "unpaid": ([START, COMMIT, SECOND], "paid in a run that succeeded"),
    "paid twice": ([START, PAID, START, PAID], "paid at most once"),
    "paid again after a rewind": ([START, PAID, COMMIT, rewind("r1.1"), START, PAID], "paid at most once"),
    "paid again when forgotten": ([START, PAID, COMMIT, FORGET, START, PAID], None),
    "one order obeyed twice": ([START, PAID, FORGET, START, PAID, FORGET, START, PAID], "paid at most once"),
    "another's receipt": ([PAID, ("receipt", "r1.1:pay", {"receipt": "r1.2:pay"})], "no key is shared"),
    "run again": ([START, PAID, COMMIT, START], "a committed link stays so"),
    "run again after a refusal": ([START, PAID, COMMIT, rewind("r1.1", "refused"), START], "a committed link stays so"),
    "run again after a later link's rewind": (
        [START, PAID, COMMIT, rewind("r1.2"), START],
        "a committed link stays so",
    ),
    "a stale commit": ([START, PAID, START, COMMIT], "a stale attempt commits nothing"),
    "wrong input": ([PAID, ("started", "r1.2", {"tenant": "acme", "received": ["r1.2"]})], "inputs are right"),
    "a bug's error": ([PAID, ("failed", "r1.2", {"id": "id", "started": 0, "error": "KeyError: 1"})], "stops are true"),
    "a thread's error": ([("error", "", {"text": "KeyError: 1"})], "no unexpected error"),
}


def broken_by(story, scenario=SCENARIO):
    entries = [
        Entry(at, "", kind, about, {"since": at, "until": at} | facts) for at, (kind, about, facts) in enumerate(story)
    ]
    violations = judge(scenario, History(entries, {"r1": FinalRun("SUCCESS", None, LINKS, ())}))
    return {violation.invariant for violation in violations}


@pytest.mark.parametrize("name", HISTORIES)
def test_a_history_breaks_the_invariant_that_it_should_and_no_other(name):
    story, broken = HISTORIES[name]
    assert broken_by(story) == {broken} - {None}


@pytest.mark.parametrize(("command", "broken"), [(FORGET, set()), (rewind("r1.1"), {"stops are true"})])
def test_a_doubt_that_can_settle_itself_parks_only_behind_a_forgotten_effect(command, broken):
    canvas = Chain({"1": Work({"pay": Pay("lookup"), "tip": Pay("lookup")}), "2": Work({})})
    scenario = Scenario(0, {"r1": Job(canvas, "acme", attended=True)})
    unanswered = [("paying", "r1.1:tip", {}), ("paid", "r1.1:tip", {"key": "t"})]
    parked = ("stopped", "r1.1", {"paths": ("r1.1",), "cause": "doubt", "error": "RunParked"})
    assert broken_by([START, PAID, *unanswered, command, START, parked], scenario) == broken


@settings(max_examples=20)
@given(st.integers(0, 1000), st.sets(st.integers(0, 39), max_size=3))
def test_shrinking_leaves_only_the_faults_and_the_run_that_matter(seed, needed):
    faults = {Point("r1 work", "publish", nth): Fault("crash", True, 1.0) for nth in range(40)}

    def fails(scenario):
        return scenario if "r2" in scenario.jobs and needed <= {point.nth for point in scenario.faults} else None

    smallest = shrink(replace(generate(seed), faults=faults), fails, tries=1000)
    assert ({point.nth for point in smallest.faults}, list(smallest.jobs), smallest.events) == (needed, ["r2"], ())
    assert len(smallest.jobs["r2"].canvas.parts) == 1

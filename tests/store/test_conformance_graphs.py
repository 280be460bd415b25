"""What every store must do with joins and replacements."""

from dataclasses import replace

from celery_ckpt.model import actions
from celery_ckpt.model.commands import Plan
from celery_ckpt.model.graph import connect_links
from celery_ckpt.model.preview import preview
from celery_ckpt.model.records import Event, Link
from celery_ckpt.model.transitions import Moment
from tests.store.driving import LONG, act, create, due_runs, names, outcome, plan_of, run_link, start, states


def commit(store, *links):
    return [run_link(store, name, result=name.encode()) for name in links][-1]


def replace_with(store, parent, graph):
    links = connect_links(
        [
            Link(name=name, plan=plan_of(name, after, parent=parent, immutable=tuple(after) == (parent,)))
            for name, after in graph.items()
        ]
    )
    plan = Plan(links, dict.fromkeys(graph, b"call"), links[-1].name)
    return run_link(store, parent, result=None, replacement=plan)


def test_joins_commit_by_themselves_and_nest_their_results_in_order(store):
    create(store, graph={"a": [], "b": [], "#1": ["a", "b"], "c": [], "#2": ["#1", "c"], "z": ["#2"]})
    assert commit(store, "c", "b").messages == ()
    [message] = commit(store, "a").messages
    assert message.inputs.results == start(store, "z").inputs.results == (((b"a", b"b"), b"c"),)
    assert sum(store.read("run").run.tally.values()) == 4


def test_a_skip_releases_a_join(store):
    create(store, graph={"a": [], "b": [], "#1": ["a", "b"]})
    commit(store, "a")
    run_link(store, "b", "FAILURE")
    assert act(store, actions.skip, "b", b"by hand").run.state == "SUCCESS"
    assert store.result("run", "#1") == (b"a", b"by hand")


def test_a_run_of_only_an_empty_join_succeeds_at_once(store):
    assert create(store, graph={"#1": []}).run.state == "SUCCESS"
    assert store.result("run", "#1") == ()


def test_a_replacement_stands_in_for_its_link_until_a_rewind_drops_it(store):
    create(store)
    commit(store, "a")
    assert names(replace_with(store, "b", {"x": ["b"], "y": ["b"], "#b": ["x", "y"]}).messages) == ["x", "y"]
    replace_with(store, "x", {"w": ["x"]})
    assert list(states(store)) == ["a", "b", "x", "w", "y", "#b", "c"]
    [message] = commit(store, "y", "w").messages
    assert (message.link.name, message.inputs.results) == ("c", ((b"w", b"y"),))

    assert names(act(store, actions.rewind, "w").messages) == ["w"]
    assert names(commit(store, "w").messages) == ["c"]
    act(store, actions.rewind, "b")
    assert states(store) == {"a": "SUCCESS", "b": "QUEUED", "c": "PENDING"}
    # The calls stay, for the next replacement to be matched with.
    assert (store.values("run", "result", "wxy"), sorted(store.values("run", "call", "wxy"))) == ({}, list("wxy"))
    replace_with(store, "b", {"y": ["b"]})
    assert commit(store, "y").messages[0].inputs.results == (b"y",)
    assert commit(store, "c").run.state == "SUCCESS"


def test_an_attempt_at_a_link_that_was_dropped_records_nothing(store):
    create(store)
    replace_with(store, "a", {"x": ["a"]})
    stale = start(store, "x").link.lease.token
    store.complete("run", "x", stale, outcome("QUEUED", "crashed"), 0)
    act(store, actions.rewind, "a")
    assert store.complete("run", "x", stale, outcome(), LONG) is None
    assert due_runs(store) == []


def test_no_sibling_starts_after_a_link_has_ended_the_run(store):
    create(store, graph={"a": [], "b": ["a"], "c": [], "#1": ["b", "c"]}, grace=0)
    assert run_link(store, "a", ends_run=True).run.state == "SUCCESS"
    assert (start(store, "c"), due_runs(store)) == (None, [])
    assert names(act(store, actions.rewind, "a").messages) == ["a", "c"]


def test_an_outline_leads_to_the_same_resume_as_the_whole_run(store):
    line = {f"l{number}": [f"l{number - 1}"] if number else [] for number in range(35)}
    members = [f"m{number}" for number in range(6)]
    create(store, graph=line | dict.fromkeys(members, ("l34",)) | {"#1": members, "z": ["#1"]})
    commit(store, *line, *members[2:])
    run_link(store, "m0", "FAILURE")
    run_link(store, "m1", "PARKED", parked_by="crash")

    def resumed(seen):
        update = actions.resume(seen, Moment(0.0, LONG), Event("resume", "operator"))
        return [replace(link, task_id="") for link in update.links], preview(seen, update)

    outline = store.outline("run")
    assert outline.links[0].plan.task == ""
    assert resumed(outline) == resumed(store.read("run"))
    assert resumed(outline)[1] == ((*line, *members[2:]), ("m0",))

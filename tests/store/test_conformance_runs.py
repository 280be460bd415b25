"""What every store must do with runs."""

from dataclasses import replace
from functools import partial

import pytest

from celery_ckpt import UnknownRun
from celery_ckpt.model import actions
from tests.store.driving import (
    DIAMOND,
    LONG,
    act,
    at_once,
    claim_for,
    create,
    decide,
    due_runs,
    link,
    names,
    outcome,
    run_link,
    start,
    states,
    ticket,
)


def test_a_new_run_is_stored_whole_with_its_first_link_queued(store):
    change = create(store, graph=DIAMOND, d={"options": b"\0\xff", "delay": 1.5, "immutable": True})
    [message] = change.messages
    assert (message.run_id, message.link.name, message.inputs.call) == ("run", "a", b"call a")
    seen = store.read("run")
    assert seen.run == change.run
    assert (seen.run.state, seen.run.revision, seen.run.last_link) == ("STARTED", 1, "d")
    assert seen.links[0] == message.link
    assert [(link.name, link.state, link.plan.successors) for link in seen.links] == [
        ("a", "QUEUED", ("b", "c")),
        ("b", "PENDING", ("d",)),
        ("c", "PENDING", ("d",)),
        ("d", "PENDING", ()),
    ]
    last = seen.links[-1]
    assert (last.plan.after, last.plan.options, last.plan.delay, last.plan.immutable) == (
        ("b", "c"),
        b"\0\xff",
        1.5,
        True,
    )
    assert store.values("run", "call", ["b", "missing"]) == {"b": b"call b"}


def test_one_of_many_creators_wins(make_store):
    changes = at_once(*[partial(create, make_store()) for _ in range(6)])
    assert sum(change is not None for change in changes) == 1
    assert len(make_store().history("run")) == 1


def test_ids_and_names_are_compared_exactly(store):
    ids = ["run", "RUN", "run ", "rün", "ru\u0308n", "r%", "r_n", "{run}", "run:a", "'; --", "🏦" * 200, "1", "1.0"]
    graph = {"a": [], "A": ["a"], "a ": ["A"], "a:call": ["a "]}
    assert all(create(store, run_id, graph) for run_id in ids)
    assert [store.read(run_id).run.id for run_id in ids] == ids
    assert [link.name for link in store.read("run", ["A"]).links] == ["A"]


def test_an_unknown_run_is_an_error(store):
    create(store)
    other = claim_for(replace(ticket(store, "a"), run="nope"))
    for operation in (
        partial(store.read, "nope"),
        partial(store.history, "nope"),
        partial(store.values, "nope", "call", ["a"]),
        partial(store.claim, other),
    ):
        with pytest.raises(UnknownRun, match="nope"):
            operation()


def test_runs_are_listed_newest_first(store):
    for run_id in ("one", "two", "three"):
        create(store, run_id)
    run_link(store, "a", "FAILURE", "two")
    assert [run.id for run in store.runs(None, 2)] == ["three", "two"]
    assert [run.id for run in store.runs("STARTED", 10)] == ["three", "one"]
    assert [run.id for run in store.runs("FAILURE", 10)] == ["two"]


def test_namespaces_share_a_store_and_nothing_else(make_store):
    ours, theirs = make_store(ckpt_namespace="ours"), make_store(ckpt_namespace="Ours")
    create(ours, grace=0)
    create(ours, "running")
    start(ours, "a", "running", lease=0)
    assert (theirs.runs(None, 10), theirs.take_due(10, LONG), theirs.lapsed(10)) == ([], [], [])
    assert create(theirs)
    assert due_runs(ours) == ["run"]


def test_the_identity_is_the_same_for_all_who_open_the_store(make_store):
    assert len(set(at_once(*[make_store().identity for _ in range(4)]))) == 1


def test_one_of_many_updates_of_a_revision_wins(make_store):
    store = make_store()
    create(store)
    run_link(store, "a", "FAILURE")
    updates = [decide(store, actions.resume) for _ in range(5)]
    changes = at_once(*[partial(make_store().update_run, update, LONG) for update in updates])
    [change] = filter(None, changes)
    assert names(change.messages) == ["a"]
    assert [event.action for event in store.history("run")] == ["submitted", "started", "failure", "resume"]


def test_a_cancel_applies_though_links_have_moved_and_only_once(store):
    create(store)
    cancel = decide(store, actions.cancel)
    run_link(store, "a", grace=0)
    assert store.update_run(cancel, LONG).run.state == "REVOKED"
    assert store.update_run(cancel, LONG) is None
    assert start(store, "b") is None
    assert due_runs(store) == []
    assert names(act(store, actions.resume).messages) == ["b"]


def test_a_commit_after_a_cancel_sends_nothing(store):
    create(store)
    token = start(store, "a").link.lease.token
    assert act(store, actions.cancel).run.state == "STARTED"
    change = store.complete("run", "a", token, outcome(), 0)
    assert (change.run.state, change.messages, due_runs(store)) == ("REVOKED", (), [])


def test_a_rewind_drops_results_and_blocks_the_join_again(store):
    create(store, graph=DIAMOND)
    for name in "abcd":
        run_link(store, name)
    assert names(act(store, actions.rewind, "b").messages) == ["b"]
    assert states(store) == {"a": "SUCCESS", "b": "QUEUED", "c": "SUCCESS", "d": "PENDING"}
    assert set(store.values("run", "result", "abcd")) == {"a", "c"}
    assert link(store, "d").blockers == 1
    assert names(run_link(store, "b").messages) == ["d"]


def test_a_plan_and_a_fan_out_larger_than_one_batch(store):
    members = [f"m{number}" for number in range(1200)]
    create(store, graph={"a": [], **{member: ["a"] for member in members}, "z": members})
    at_first = names(run_link(store, "a").messages)
    assert len(at_first) == 100
    assert sorted(at_first + names(store.take_due(2000, LONG))) == sorted(members)
    assert [link.name for link in store.read("run").links] == ["a", *members, "z"]

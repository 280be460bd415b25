"""Claims, boundary writes and commits check their own preconditions, and depend on nothing else."""

from dataclasses import replace
from functools import partial

import pytest
import sqlalchemy as sa

from celery_ckpt.model import actions
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.commands import BoundaryWrite
from tests.store.driving import (
    LONG,
    act,
    at_once,
    beat,
    claim_for,
    complete,
    create,
    decide,
    link,
    mark_sent,
    names,
    outcome,
    run_link,
    start,
    states,
    ticket,
)

GROUP = {"a": "", "b": "", "c": "", "#": "abc", "d": "#"}


def boundary_write(held, state="done", data=b"value", number=1):
    return BoundaryWrite(
        held, LONG, Boundary(link=held.name, name="pay", kind="effect", state=state, data=data), number
    )


def fused_claim(store, fused_at=3):
    return replace(claim_for(replace(ticket(store, "b"), epoch=1, fuse=True)), fused_at=fused_at)


def test_a_cancel_since_the_claim_is_not_written_over(store, make_store):
    create(store)
    claimed = start(store, "a")
    act(make_store(), actions.cancel)
    assert store.save_boundary("run", BoundaryWrite(claimed.link, LONG)).halted
    change = complete(store, claimed, next_claim=fused_claim(store))
    assert (change.messages, change.claimed, store.read("run").run.state) == ((), None, "REVOKED")


@pytest.mark.parametrize("write", ["boundary", "commit"])
def test_an_attempt_that_remembers_its_lease_has_still_lost_it(store, make_store, write):
    other = make_store()
    create(store)
    stale = start(store, "a")
    other.complete("run", "a", stale.link.lease.token, outcome("QUEUED", "crashed"), 0)
    taken = start(other, "a").link
    assert not (complete(store, stale) if write == "commit" else store.save_boundary("run", boundary_write(stale.link)))
    assert link(store, "a") == taken
    assert store.boundaries("run", [("a", "pay")]) == store.values("run", "result", "a") == {}


def test_an_intent_that_arrives_late_does_not_undo_its_result(store):
    create(store)
    intent = boundary_write(start(store, "a").link, "open", None)
    assert store.save_boundary("run", intent)
    assert store.save_boundary("run", boundary_write(link(store, "a"), number=2))
    assert store.save_boundary("run", intent) is None
    assert (store.boundaries("run", [("a", "pay")])["a", "pay"].state, link(store, "a").doubt) == ("done", None)


def test_heartbeats_and_siblings_cost_a_commit_no_second_try(store, make_store, monkeypatch):
    other, tries = make_store(), []
    create(store, graph=GROUP)
    held, claimed = ticket(store, "a"), start(store, "a")
    beat(other, {"holder": held})
    run_link(other, "b")
    run_link(other, "c")
    change_run = store.backend.change_run
    monkeypatch.setattr(store.backend, "change_run", lambda write: tries.append(write) or change_run(write))
    assert (names(complete(store, claimed).messages), len(tries)) == (["d"], 1)


@pytest.mark.parametrize(("action", "arguments"), [("resume", ()), ("skip", ("a", b"by hand")), ("cancel", ())])
def test_an_update_applies_though_siblings_have_moved_since_it_was_worked_out(store, make_store, action, arguments):
    other = make_store()
    create(store, graph=GROUP)
    run_link(store, "a", "FAILURE")
    update = decide(store, getattr(actions, action), *arguments)
    mark_sent(other, "c")
    run_link(other, "b")
    run_link(other, "c")
    sent = names(store.update_run(update, LONG).messages)
    assert sent == {"resume": ["a"], "skip": ["d"], "cancel": []}[action]


def test_a_rewind_waits_for_just_the_members_that_have_not_committed(store, make_store):
    create(store, graph=GROUP)
    run_link(store, "a")
    rewind = decide(store, actions.rewind, "a")
    run_link(make_store(), "b")
    assert store.update_run(rewind, LONG)
    assert names(run_link(store, "a").messages) == []
    assert names(run_link(store, "c").messages) == ["d"]


def test_a_rewind_is_void_once_the_group_has_released_what_follows(store, make_store):
    create(store, graph=GROUP)
    run_link(store, "a")
    rewind = decide(store, actions.rewind, "a")
    for name in "bc":
        run_link(make_store(), name)
    assert store.update_run(rewind, LONG) is None
    assert (states(store)["a"], states(store)["d"]) == ("SUCCESS", "QUEUED")


def test_members_commit_beside_heartbeats_and_an_operator_and_release_the_next_link_once(store, make_store):
    members = [f"m{number}" for number in range(24)]
    create(store, graph={**dict.fromkeys(["failed", *members], ""), "#": ["failed", *members], "next": "#"})
    run_link(store, "failed", "FAILURE")
    held = {name: ticket(store, name) for name in members}

    def work(mine, store):
        claims = [store.claim(claim_for(held[name], holder=name)) for name in mine]
        return [name for claimed in claims for name in names(complete(store, claimed).messages)]

    def heartbeats(store):
        return [] if all(beat(store, held) for _ in range(5)) else ["no time"]

    def operate(store):
        return names(act(store, actions.skip, "failed", b"by hand").messages)

    jobs = [*(partial(work, members[first::3]) for first in range(3)), heartbeats, operate]
    sent = at_once(*(partial(job, make_store()) for job in jobs))
    assert [name for some in sent for name in some] == ["next"]
    assert len(store.history("run")) == store.read("run").run.revision == 4 + 2 * len(members)


def test_a_commit_and_claim_can_be_repeated_and_sends_nothing(store):
    create(store)
    claimed, following = start(store, "a"), fused_claim(store)
    for _ in range(2):
        change = complete(store, claimed, next_claim=following)
        assert change.messages == ()
        assert (change.claimed.link.lease.token, change.claimed.inputs.results) == (following.token, (b"result",))
    assert states(store) == {"a": "SUCCESS", "b": "STARTED", "c": "PENDING"}
    assert link(store, "b").attempts == 1


def test_a_link_that_was_chosen_from_another_plan_gets_a_message_and_no_claim(store):
    create(store)
    change = complete(store, start(store, "a"), next_claim=fused_claim(store, fused_at=2))
    assert (len(change.messages), change.claimed, states(store)["b"]) == (1, None, "QUEUED")


@pytest.mark.parametrize("total", [3, 0.1, 10**17, 2**53 + 2, 1e300])
def test_progress_keeps_its_value_through_later_writes(store, total):
    create(store)
    claimed = start(store, "a")
    store.save_boundary("run", BoundaryWrite(claimed.link, LONG, progress=(1, total)))
    store.save_boundary("run", BoundaryWrite(link(store, "a"), LONG))
    assert link(store, "a").total == total


def test_a_write_is_kept_though_a_listener_of_the_app_has_used_the_connection(store, make_store):
    def on_checkout(connection, *_):
        connection.cursor().execute("SELECT 1")

    create(store)
    claim = claim_for(ticket(store, "a"))
    sa.event.listen(sa.Pool, "checkout", on_checkout)
    try:
        assert complete(store, store.claim(claim))
    finally:
        sa.event.remove(sa.Pool, "checkout", on_checkout)
    assert states(make_store())["a"] == "SUCCESS"

"""What every store must do with claims, commits and leases."""

import os
from dataclasses import replace
from functools import partial

from celery_ckpt.model import actions
from celery_ckpt.model.commands import INLINE_LIMIT, Inputs
from tests.store.driving import (
    DIAMOND,
    LONG,
    act,
    at_once,
    beat,
    claim_for,
    create,
    link,
    names,
    outcome,
    run_link,
    start,
    states,
    ticket,
)


def test_a_commit_queues_the_next_link_with_its_result(store):
    create(store, c={"immutable": True})
    [message] = run_link(store, "a", result=b"from a").messages
    assert (message.inputs, message.parent_id) == (Inputs(b"call b", (b"from a",)), "id-a")
    claimed = start(store, "b")
    assert claimed.inputs == message.inputs
    assert claimed.link == link(store, "b")
    store.complete("run", "b", claimed.link.lease.token, outcome(), LONG)
    last = start(store, "c")
    assert last.inputs == Inputs(b"call c", ())
    assert store.complete("run", "c", last.link.lease.token, outcome(), LONG).run.state == "SUCCESS"


def test_a_large_result_is_kept_whole_and_left_out_of_the_message(store):
    create(store)
    large = os.urandom(20 * 1024 * 1024)
    assert run_link(store, "a", result=large).messages[0].inputs is None
    claimed = start(store, "b")
    assert claimed.inputs.results == (large,)
    assert (
        store.complete("run", "b", claimed.link.lease.token, outcome(result=b"x" * INLINE_LIMIT), LONG)
        .messages[0]
        .inputs
        is None
    )


def test_one_of_many_claims_wins(make_store):
    store = make_store()
    create(store)
    claims = [partial(make_store().claim, claim_for(ticket(store, "a"))) for _ in range(6)]
    assert sum(claimed is not None for claimed in at_once(*claims)) == 1
    assert link(store, "a").attempts == 1


def test_only_the_current_ticket_of_a_queued_link_claims(store):
    create(store)
    old = ticket(store, "a")
    assert start(store, "b") is None
    assert store.claim(claim_for(replace(old, link="missing"))) is None
    assert store.claim(claim_for(replace(old, task_id="another"))) is None
    run_link(store, "a", "QUEUED")
    assert store.claim(claim_for(old)) is None
    current = ticket(store, "a")
    run_link(store, "a")
    assert store.claim(claim_for(current)) is None


def test_a_claim_whose_reply_was_lost_is_answered_again(store):
    create(store)
    claim = claim_for(ticket(store, "a"))
    first, second = store.claim(claim), store.claim(claim)
    assert (second.inputs, second.link.attempts, second.link.lease.token) == (first.inputs, 1, claim.token)
    assert store.read("run").run.revision == 2
    assert store.claim(replace(claim, token="a second child")) is None


def test_a_commit_whose_reply_was_lost_is_recognised(store):
    create(store)
    token = start(store, "a").link.lease.token
    first = store.complete("run", "a", token, outcome(), LONG)
    second = store.complete("run", "a", token, outcome(), LONG)
    assert (second.run, names(second.messages)) == (first.run, ["b"])

    act(store, actions.rewind, "a")
    start(store, "a")
    assert store.complete("run", "a", token, outcome(), LONG).messages == ()
    assert states(store)["a"] == "STARTED"


def test_an_attempt_that_lost_its_lease_records_nothing(store):
    create(store)
    loser = start(store, "a", lease=0).link.lease.token
    [(run_id, lapsed)] = store.lapsed(10)
    assert store.complete(
        run_id, "a", lapsed.lease.token, outcome("QUEUED", "crashed", crashed=True), 0, if_lapsed=True
    )
    assert store.complete("run", "a", loser, outcome(result=b"loser"), LONG) is None
    winner = start(store, "a").link.lease.token
    assert store.complete("run", "a", loser, outcome(result=b"loser"), LONG) is None
    assert store.complete("run", "a", winner, outcome(result=b"winner"), LONG)
    assert store.complete("run", "a", loser, outcome(result=b"loser"), LONG) is None
    assert store.values("run", "result", ["a"]) == {"a": b"winner"}
    assert (link(store, "a").attempts, link(store, "a").crashes) == (2, 1)


def test_a_renewal_saves_a_lease_that_a_sweeper_has_seen_lapse(store):
    create(store)
    mine = ticket(store, "a")
    token = start(store, "a", lease=0, holder="me").link.lease.token
    beat(store, {"someone else": mine})
    assert len(store.lapsed(10)) == 1
    revision = store.read("run").run.revision
    beat(store, {"me": mine})
    assert store.lapsed(10) == []
    assert store.complete("run", "a", token, outcome("QUEUED", "crashed"), 0, if_lapsed=True) is None
    assert store.read("run").run.revision == revision


def test_a_commit_and_a_sweeper_cannot_both_win(make_store):
    store, other = make_store(), make_store()
    for run_id in map(str, range(15)):
        create(store, run_id)
        token = start(store, "a", run_id, lease=0).link.lease.token
        committed, reaped = at_once(
            partial(store.complete, run_id, "a", token, outcome(), LONG),
            partial(other.complete, run_id, "a", token, outcome("QUEUED", "crashed"), 0, if_lapsed=True),
        )
        assert bool(committed) != bool(reaped)
        assert states(store, run_id)["b"] == ("QUEUED" if committed else "PENDING")


def test_a_join_is_queued_once_after_all_its_members(make_store):
    store = make_store()
    members = [f"m{number}" for number in range(6)]
    create(store, graph={**dict.fromkeys(members, ()), "z": members})
    commits = [
        partial(
            make_store().complete, "run", name, start(store, name).link.lease.token, outcome(result=name.encode()), LONG
        )
        for name in members
    ]
    assert [name for change in at_once(*commits) for name in names(change.messages)] == ["z"]
    assert start(store, "z").inputs.results == tuple(name.encode() for name in members)


def test_a_run_fails_only_when_its_other_branches_have_ended(store):
    create(store, graph=DIAMOND)
    run_link(store, "a")
    assert run_link(store, "b", "FAILURE").run.state == "STARTED"
    assert run_link(store, "c").run.state == "FAILURE"


def test_a_retry_replaces_arguments_and_options(store):
    create(store)
    run_link(store, "a")
    for call in (b"first", b"second"):
        [message] = run_link(store, "b", "QUEUED", retried=True, retry_call=call, retry_options=b"new").messages
        assert message.inputs == Inputs(call, ())
    claimed = start(store, "b")
    assert (claimed.inputs, claimed.link.retries, claimed.link.retry_options) == (Inputs(b"second", ()), 2, b"new")
    assert store.values("run", "call", ["b"]) == {"b": b"call b"}


def test_a_link_can_end_the_run(store):
    create(store)
    change = run_link(store, "a", ends_run=True)
    assert (change.run.state, change.run.ended_by, change.messages) == ("SUCCESS", "a", ())
    assert act(store, actions.rewind, "a").run.state == "STARTED"
    assert names(run_link(store, "a").messages) == ["b"]

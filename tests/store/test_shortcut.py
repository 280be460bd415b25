"""A write that is worked out from memory applies only while that memory is true."""

import math
from dataclasses import replace

import pytest
import sqlalchemy as sa

from celery_ckpt.model import actions
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.commands import BoundaryWrite
from celery_ckpt.store import quick, transactions
from celery_ckpt.store.draft import Draft
from celery_ckpt.store.redis import server as redis_server
from celery_ckpt.store.sql.dialects import postgres_shortcut, sqlite_shortcut
from tests.store.driving import LONG, act, beat, claim_for, create, link, outcome, run_link, start, states, ticket

pytestmark = pytest.mark.parametrize("store_conf", ["sqlite", "postgres", "pgbouncer", "redis"], indirect=True)


@pytest.fixture
def store_conf(request, new_store, monkeypatch):
    # So that a slow machine takes the same paths as a quick one.
    monkeypatch.setattr(quick, "MAX_AGE", math.inf)
    return new_store(request.param)


def boundary_write(token, state="done", data=b"value"):
    return BoundaryWrite(
        "a", token, LONG, Boundary(link="a", name="pay", kind="effect", state=state, data=data), False, None
    )


def drafted(store, work):
    """A write that has been worked out, and has yet to reach the server."""
    draft = Draft(store.quick.glance("run", "a", 1))
    work(draft)
    return draft


def arrives(store, draft):
    """As if at once, so that its age is not why it fails."""
    draft.now = store.backend.now
    return store.backend.shortcut().apply(draft) is not None


def test_a_claim_a_boundary_and_a_commit_each_apply_in_one_write(store):
    create(store)
    claim = claim_for(ticket(store, "a"))
    assert arrives(store, drafted(store, lambda run: transactions.claim_link(run, claim)))
    assert arrives(store, drafted(store, lambda run: transactions.save_boundary(run, boundary_write(claim.token))))
    assert arrives(
        store, drafted(store, lambda run: transactions.finish_attempt(run, "a", claim.token, outcome(), LONG, False))
    )
    assert states(store) == {"a": "SUCCESS", "b": "QUEUED", "c": "PENDING"}
    assert store.boundaries("run", [("a", "pay")])["a", "pay"].data == b"value"
    assert [event.action for event in store.history("run")] == ["submitted", "started", "success"]


def test_the_store_needs_no_transaction_for_a_claim_a_boundary_or_a_commit(store, monkeypatch):
    for module in (postgres_shortcut, sqlite_shortcut, redis_server):
        monkeypatch.setattr(module, "MAX_CLOCK_ERROR", LONG)  # a stalled machine would fall back
    create(store)
    claim = claim_for(replace(ticket(store, "a"), fuse=True))
    next_claim = replace(claim_for(replace(ticket(store, "b"), epoch=1, fuse=True)), fused_at=3)
    with monkeypatch.context() as patch:
        patch.setattr(store.backend, "on_run", lambda *_, **__: pytest.fail("It fell back to a transaction."))
        assert store.claim(claim)
        assert store.save_boundary("run", boundary_write(claim.token))
        assert all(store.finish_and_claim("run", "a", claim.token, outcome(), LONG, next_claim))
        assert store.finish("run", "b", next_claim.token, outcome(), LONG)
    assert states(store) == {"a": "SUCCESS", "b": "SUCCESS", "c": "QUEUED"}


def test_what_another_process_has_done_since_is_not_written_over(store, make_store):
    other = make_store()
    create(store)
    token = start(store, "a").link.lease.token
    act(other, actions.cancel)
    assert store.save_boundary("run", boundary_write(token)).halted
    assert store.finish("run", "a", token, outcome(), LONG).messages == ()
    assert store.read("run").run.state == "REVOKED"


def test_an_attempt_that_remembers_its_lease_has_still_lost_it(store, make_store):
    other = make_store()
    for run_id, write in (
        ("one", lambda token: store.save_boundary("one", boundary_write(token))),
        ("two", lambda token: store.finish("two", "a", token, outcome(), LONG)),
    ):
        create(store, run_id)
        token = start(store, "a", run_id).link.lease.token
        other.finish(run_id, "a", token, outcome("QUEUED", "crashed"), 0)
        taken = start(other, "a", run_id).link
        assert write(token) is None
        assert link(store, "a", run_id) == taken
        assert store.boundaries(run_id, [("a", "pay")]) == {}


def test_a_renewal_in_between_voids_the_draft_and_costs_no_commit(store, make_store):
    create(store)
    held = ticket(store, "a")
    token = start(store, "a", lease=0).link.lease.token
    late = drafted(store, lambda run: transactions.finish_attempt(run, "a", token, outcome(), LONG, False))
    beat(make_store(), {"holder": held})
    assert not arrives(store, late)
    assert store.finish("run", "a", token, outcome(), LONG)


def test_an_intent_that_arrives_late_does_not_undo_its_result(store):
    create(store)
    token = start(store, "a").link.lease.token
    late = drafted(store, lambda run: transactions.save_boundary(run, boundary_write(token, "open", None)))
    store.save_boundary("run", boundary_write(token, "open", None))
    store.save_boundary("run", boundary_write(token))
    assert not arrives(store, late)
    assert store.boundaries("run", [("a", "pay")])["a", "pay"].state == "done"


@pytest.mark.parametrize("error", [-5, 5])
def test_a_write_for_another_time_than_the_stores_is_void(store, error):
    create(store)
    claim = claim_for(ticket(store, "a"))
    draft = drafted(store, lambda run: transactions.claim_link(run, claim))
    draft.now = lambda: store.backend.now() + error
    assert store.backend.shortcut().apply(draft) is None
    assert link(store, "a").state == "QUEUED"


def test_a_refusal_is_never_taken_from_memory(store, make_store):
    other = make_store()
    create(store)
    run_link(store, "a")
    act(other, actions.cancel)
    act(other, actions.resume)
    assert start(store, "b")


def test_a_commit_and_claim_can_be_repeated_and_sends_nothing(store):
    create(store)
    token = start(store, "a").link.lease.token
    next_claim = replace(claim_for(replace(ticket(store, "b"), epoch=1, fuse=True)), fused_at=3)
    for _ in range(2):
        change, claimed = store.finish_and_claim("run", "a", token, outcome(), LONG, next_claim)
        assert (change.messages, claimed.link.lease.token, claimed.inputs.results) == (
            (),
            next_claim.token,
            (b"result",),
        )
    assert states(store) == {"a": "SUCCESS", "b": "STARTED", "c": "PENDING"}
    assert link(store, "b").attempts == 1


def test_a_link_that_was_chosen_from_another_plan_gets_a_message_and_no_claim(store):
    create(store)
    token = start(store, "a").link.lease.token
    next_claim = replace(claim_for(replace(ticket(store, "b"), epoch=1, fuse=True)), fused_at=2)
    change, claimed = store.finish_and_claim("run", "a", token, outcome(), LONG, next_claim)
    assert (len(change.messages), claimed, states(store)["b"]) == (1, None, "QUEUED")


def test_a_write_is_kept_though_a_listener_of_the_app_has_begun_a_transaction(store, make_store):
    def on_checkout(connection, *_):
        connection.cursor().execute("SELECT 1")

    create(store)
    claim = claim_for(ticket(store, "a"))
    sa.event.listen(sa.Pool, "checkout", on_checkout)
    try:
        assert store.claim(claim)
        assert store.finish("run", "a", claim.token, outcome(), LONG)
    finally:
        sa.event.remove(sa.Pool, "checkout", on_checkout)
    assert states(make_store())["a"] == "SUCCESS"

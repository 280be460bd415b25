"""Random workers, sweepers and operators against a store, beside a model that shares no code with it."""

import itertools
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

from celery_ckpt import InvalidAction
from celery_ckpt.model import actions
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.commands import BoundaryWrite
from tests.store import driving
from tests.store.driving import CHAIN, DIAMOND, LONG
from tests.support.indexes import assert_indexes_agree
from tests.support.kinds import SERVER_STORES
from tests.support.selection import THOROUGH

JOIN = "#"
GRAPHS = [
    CHAIN,
    DIAMOND,
    {"a": "", "b": "", "c": "ab", "d": "c"},
    {"a": "", "b": "", JOIN: "ab", "c": JOIN, "d": "c"},
]
BOUNDARIES = [("pay", "effect", "open"), ("pay", "effect", "done"), ("read", "step", "done")]
# How far back to reach for a ticket or a token. Mostly the newest, so that runs get somewhere.
AGE = st.sampled_from([0, 0, 0, 1, 2, 5])


class Machine(RuleBasedStateMachine):
    def __init__(self, store, ids, graph):
        super().__init__()
        self.store, self.id, self.graph = store, next(ids), graph
        self.tickets, self.attempts = [], []
        self.live_ticket, self.live_token, self.lapsed = {}, {}, set()
        self.results, self.endings = {}, {}
        self.boundaries, self.doubts = {}, {}
        self.cancelled = False
        self.numbers = itertools.count()
        self.states = dict.fromkeys(graph, "PENDING")
        self.expect_sent(driving.create(self.store, self.id, graph), self.release())

    def release(self):
        ready = [
            name
            for name, after in self.graph.items()
            if self.states[name] == "PENDING" and all(self.states[other] == "SUCCESS" for other in after)
        ]
        self.states.update({name: "SUCCESS" if name == JOIN else "QUEUED" for name in ready})
        return [name for name in ready if name != JOIN] + (self.release() if JOIN in ready else [])

    def inputs_of(self, name):
        return tuple(self.inputs_of(JOIN) if other == JOIN else self.results[other] for other in self.graph[name])

    def expect_started(self, name, claim, claimed):
        assert claimed.inputs.results == self.inputs_of(name)
        self.states[name], self.live_token[name] = "STARTED", claim.token
        self.attempts.append((name, claim.token))
        (self.lapsed.discard if claim.lease else self.lapsed.add)(name)
        if not claim.lease:
            driving.wait_for_lapse(self.store, claimed)

    def expect_ended(self, name, token, state, action, result):
        del self.live_token[name]
        self.lapsed.discard(name)
        self.states[name], self.endings[token] = state, action
        if state == "SUCCESS":
            self.results[name] = result

    def attempt(self, age):
        return self.attempts[max(-1 - age, -len(self.attempts))]

    def expect_sent(self, change, names):
        assert sorted(driving.names(change.messages)) == ([] if self.cancelled else sorted(names))
        for name in names:
            self.live_ticket[name] = driving.ticket(self.store, name, self.id)
            self.tickets.append(self.live_ticket[name])

    def having(self, *states):
        return [name for name, state in self.states.items() if state in states]

    @rule(age=AGE, lease=st.sampled_from([0, LONG]))
    def deliver(self, age, lease):
        ticket = self.tickets[max(-1 - age, -len(self.tickets))]
        name = ticket.link
        claim = driving.claim_for(ticket, lease)
        claimed = self.store.claim(claim)
        allowed = self.states[name] == "QUEUED" and self.live_ticket[name] == ticket and not self.cancelled
        assert (claimed is not None) == allowed
        if claimed:
            self.expect_started(name, claim, claimed)

    @precondition(lambda self: self.having("QUEUED") and not self.cancelled)
    @rule(crashes=st.booleans())
    def run_a_link(self, crashes):
        """Several steps at once, so that short runs reach joins and second attempts."""
        name = self.having("QUEUED")[0]
        for state in ["QUEUED"] * crashes + ["SUCCESS"]:
            self.deliver(self.tickets[::-1].index(self.live_ticket[name]), LONG)
            for age in (1, 0):
                self.save_boundary(age, BOUNDARIES[-1])
            self.finish(0, state, sweeper=False)

    @precondition(lambda self: self.attempts)
    @rule(age=AGE, which=st.sampled_from(BOUNDARIES))
    def save_boundary(self, age, which):
        (link, token), (name, kind, state) = self.attempt(age), which
        data = str(next(self.numbers)).encode()
        boundary = Boundary(link=link, name=name, kind=kind, state=state, data=data)
        known = driving.link(self.store, link, self.id)
        known = replace(known, lease=replace(known.lease, token=token))
        saved = self.store.save_boundary(self.id, BoundaryWrite(known, LONG, boundary, known.writes + 1))
        assert (saved is not None) == (self.live_token.get(link) == token)
        if saved:
            assert saved.halted == self.cancelled
            self.boundaries[link, name] = (state, data)
            self.lapsed.discard(link)
            if kind == "effect":
                self.doubts[link] = name if state == "open" else None

    @precondition(lambda self: self.attempts)
    @rule(age=AGE)
    def commit_and_fuse(self, age):
        name, token = self.attempt(age)
        following = next((other for other, after in self.graph.items() if after == name), None)
        if following is None:
            return
        ticket = driving.ticket(self.store, following, self.id)
        claim = replace(driving.claim_for(replace(ticket, epoch=ticket.epoch + 1)), fused_at=len(self.graph))
        result = str(next(self.numbers)).encode()
        outcome = driving.outcome("SUCCESS", "SUCCESS", result=result)
        change = self.store.complete(self.id, name, token, outcome, LONG, next_claim=claim)
        claimed = change and change.claimed
        if self.live_token.get(name) != token:
            assert (change is not None, claimed) == (self.endings.get(token) == "SUCCESS", None)
            return
        self.expect_ended(name, token, "SUCCESS", "SUCCESS", result)
        released = self.release()
        assert (claimed is not None) == (not self.cancelled)
        if claimed:
            released.remove(following)
            self.expect_started(following, claim, claimed)
        self.expect_sent(change, released)

    @precondition(lambda self: self.attempts)
    @rule(age=AGE, state=st.sampled_from(["SUCCESS"] * 4 + ["FAILURE", "QUEUED", "PARKED"]), sweeper=st.booleans())
    def finish(self, age, state, sweeper):
        name, token = self.attempt(age)
        sweeper = sweeper and state != "SUCCESS"
        action, result = "crashed" if sweeper else state, str(next(self.numbers)).encode()
        fields = {"SUCCESS": {"result": result}, "PARKED": {"parked_by": "crash"}}.get(state, {})
        outcome = driving.outcome(state, action, **fields)
        change = self.store.complete(self.id, name, token, outcome, LONG, if_lapsed=sweeper)
        if self.live_token.get(name) != token or (sweeper and name not in self.lapsed):
            assert (change is not None) == (self.endings.get(token) == action)
            return
        self.expect_ended(name, token, state, action, result)
        self.expect_sent(change, [name] if state == "QUEUED" else self.release())

    @precondition(lambda self: self.lapsed)
    @rule()
    def renew(self):
        for name in self.lapsed:
            driving.beat(self.store, {"holder": self.live_ticket[name]})
        self.lapsed.clear()

    @precondition(lambda self: self.having("QUEUED"))
    @rule()
    def confirm_sends(self):
        for name in self.having("QUEUED"):
            driving.mark_sent(self.store, name, self.id, LONG)

    @rule(
        action=st.sampled_from(["cancel", "resume", "resume", "rewind", "skip", "rerun"]), name=st.sampled_from("abc")
    )
    def operate(self, action, name):
        arguments = {"cancel": (), "resume": (), "skip": (name, b"by hand")}.get(action, (name,))
        try:
            update = driving.decide(self.store, getattr(actions, action), *arguments, run_id=self.id)
        except InvalidAction:
            return
        if update is None:
            return
        change = self.store.update_run(update, LONG)
        assert self.store.update_run(update, LONG) is None
        stalled = self.having("QUEUED") if self.cancelled else []
        self.cancelled = action == "cancel"
        if action == "skip":
            self.states[name], self.results[name] = "SUCCESS", b"by hand"
        undone = {"resume": self.having("FAILURE"), "rerun": [name], "rewind": self.from_on(name)}.get(action, [])
        for other in undone + stalled:
            assert self.states[other] != "STARTED"
            assert action == "rewind" or other not in self.results
            self.states[other] = "PENDING"
            self.results.pop(other, None)
        self.expect_sent(change, self.release())

    def teardown(self):
        while self.having("QUEUED") and not self.cancelled:
            self.run_a_link(crashes=False)
            self.the_store_agrees()
        assert_indexes_agree(self.store, self.id)

    def from_on(self, name):
        later = [found for other, after in self.graph.items() if name in after for found in self.from_on(other)]
        return list({name, *later})

    @invariant()
    def the_store_agrees(self):
        seen = self.store.read(self.id)
        assert {link.name: link.state for link in seen.links} == self.states
        tasks = {name: state for name, state in self.states.items() if name != JOIN}
        assert Counter(seen.run.tally) == Counter(tasks.values())
        assert [link.doubt for link in seen.links] == [self.doubts.get(name) for name in self.graph]
        stored = self.store.boundaries(self.id, [(link, name) for link in tasks for name in ("pay", "read")])
        assert {key: (one.state, one.data) for key, one in stored.items()} == self.boundaries
        assert self.store.values(self.id, "result", self.graph) == self.results
        assert {link.name for run_id, link in self.store.lapsed(1000) if run_id == self.id} == self.lapsed
        assert len(self.store.history(self.id)) == seen.run.revision
        assert (seen.run.state == "SUCCESS") == (len(self.results) == len(tasks))
        moving = self.having("STARTED") or (self.having("QUEUED") and not self.cancelled)
        assert (seen.run.state == "STARTED") == bool(moving)
        for link in seen.links:
            # Something will always move a link on: a lease that lapses, a send or a resend.
            timers = [
                time for time in (link.lease.until, link.outbox.send_at, link.outbox.resend_at) if time is not None
            ]
            if not (link.state == "QUEUED" and self.cancelled):
                assert len(timers) == (link.state in ("STARTED", "QUEUED"))


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("store_conf", ["sqlite", *SERVER_STORES], indirect=True)
def test_the_store_follows_the_model(store, graph):
    ids = map(str, itertools.count())
    effort = settings(max_examples=50 if THOROUGH else 5, stateful_step_count=50)
    run_machine(partial(Machine, store, ids, graph), settings=effort)

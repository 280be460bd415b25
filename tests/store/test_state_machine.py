"""Random workers, sweepers and operators against a store, beside a model that shares no code with it."""

import itertools
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

from celery_ckpt import InvalidAction
from celery_ckpt.model import actions
from tests.store import driving
from tests.store.driving import CHAIN, DIAMOND, LONG
from tests.support.kinds import SERVER_STORES
from tests.support.selection import THOROUGH

GRAPHS = [CHAIN, DIAMOND, {"a": "", "b": "", "c": "ab", "d": "c"}]
# How far back to reach for a ticket or a token. Mostly the newest, so that runs get somewhere.
AGE = st.sampled_from([0, 0, 0, 1, 2, 5])


class Machine(RuleBasedStateMachine):
    def __init__(self, store, run_id):
        super().__init__()
        self.store, self.id = store, run_id
        self.tickets, self.attempts = [], []
        self.live_ticket, self.live_token, self.lapsed = {}, {}, set()
        self.results, self.endings = {}, {}
        self.cancelled = False
        self.numbers = itertools.count()

    @initialize(graph=st.sampled_from(GRAPHS))
    def submit(self, graph):
        self.graph = graph
        self.states = dict.fromkeys(graph, "PENDING")
        self.expect_sent(driving.create(self.store, self.id, graph), self.release())

    def release(self):
        ready = [
            name
            for name, after in self.graph.items()
            if self.states[name] == "PENDING" and all(self.states[other] == "SUCCESS" for other in after)
        ]
        self.states.update(dict.fromkeys(ready, "QUEUED"))
        return ready

    def expect_sent(self, change, names):
        assert sorted(driving.names(change.dispatches)) == ([] if self.cancelled else sorted(names))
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
            assert claimed.inputs.results == tuple(self.results[other] for other in self.graph[name])
            self.states[name], self.live_token[name] = "STARTED", claim.token
            self.attempts.append((name, claim.token))
            (self.lapsed.discard if lease else self.lapsed.add)(name)

    @precondition(lambda self: self.attempts)
    @rule(age=AGE, state=st.sampled_from(["SUCCESS"] * 4 + ["FAILURE", "QUEUED", "PARKED"]), sweeper=st.booleans())
    def finish(self, age, state, sweeper):
        name, token = self.attempts[max(-1 - age, -len(self.attempts))]
        sweeper = sweeper and state != "SUCCESS"
        action, result = "crashed" if sweeper else state, str(next(self.numbers)).encode()
        fields = {"SUCCESS": {"result": result}, "PARKED": {"parked_by": "crash"}}.get(state, {})
        outcome = driving.outcome(state, action, **fields)
        change = self.store.finish(self.id, name, token, outcome, LONG, if_lapsed=sweeper)
        if self.live_token.get(name) != token or (sweeper and name not in self.lapsed):
            assert (change is not None) == (self.endings.get(token) == action)
            return
        del self.live_token[name]
        self.lapsed.discard(name)
        self.states[name], self.endings[token] = state, action
        if state == "SUCCESS":
            self.results[name] = result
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
            amendment = driving.decide(self.store, getattr(actions, action), *arguments, run_id=self.id)
        except InvalidAction:
            return
        if amendment is None:
            return
        change = self.store.amend(amendment, LONG)
        assert self.store.amend(amendment, LONG) is None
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

    def from_on(self, name):
        later = [found for other, after in self.graph.items() if name in after for found in self.from_on(other)]
        return list({name, *later})

    @invariant()
    def the_store_agrees(self):
        seen = self.store.read(self.id)
        assert {link.name: link.state for link in seen.links} == self.states
        assert Counter(seen.run.tally) == Counter(self.states.values())
        assert self.store.values(self.id, "result", self.graph) == self.results
        assert {link.name for run_id, link in self.store.lapsed(1000) if run_id == self.id} == self.lapsed
        assert len(self.store.history(self.id)) == seen.run.revision
        assert (seen.run.state == "SUCCESS") == (len(self.results) == len(self.graph))
        moving = self.having("STARTED") or (self.having("QUEUED") and not self.cancelled)
        assert (seen.run.state == "STARTED") == bool(moving)
        for link in seen.links:
            # Something will always move a link on: a lease that lapses, a send or a resend.
            timers = [time for time in (link.lease_until, link.send_at, link.resend_at) if time is not None]
            if not (link.state == "QUEUED" and self.cancelled):
                assert len(timers) == (link.state in ("STARTED", "QUEUED"))


@pytest.mark.parametrize("store_conf", ["sqlite", *SERVER_STORES], indirect=True)
def test_the_store_follows_the_model(store):
    ids = map(str, itertools.count())
    effort = settings(max_examples=100 if THOROUGH else 10, stateful_step_count=40)
    run_machine(lambda: Machine(store, next(ids)), settings=effort)

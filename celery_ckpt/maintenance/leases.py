"""Runs a worker's heartbeat, which renews its own leases and ends those that others let lapse.

It talks only to the store, so a blocked broker cannot cost a lease.
"""

import time
from collections.abc import Callable
from dataclasses import replace

from celery_ckpt.engine import outbox, outcomes, revoke
from celery_ckpt.engine.core import Engine, log, new_turns
from celery_ckpt.maintenance.inflight import InFlight, RequestEvent
from celery_ckpt.model.commands import Heartbeat, Outcome
from celery_ckpt.model.records import Link
from celery_ckpt.model.ticket import Ticket

BATCH = 50


class LeaseKeeper:
    """The work of the heartbeat thread."""

    def __init__(self, engine: Engine, in_flight: InFlight, wake_sweeper: Callable[[], None]) -> None:
        self._engine = engine
        self._in_flight = in_flight
        self._wake_sweeper = wake_sweeper
        self._turns = new_turns(engine, "end the attempts of")
        self._renewals = new_turns(engine, "renew the leases of")
        self._last_contact: float | None = None
        self._in_touch_since = 0.0

    def beat(self) -> bool:
        """Renew leases, record crashes, and end lapsed leases. Return whether more work is waiting."""
        last_contact, self._last_contact = self._last_contact, None
        lease = self._engine.settings.lease
        now = self._engine.store.heartbeat(self._heartbeat(), self._renewals)
        self._engine.restore_watch.beat(self._engine.store)
        # After a silence, every worker may have been cut off. Each gets one lease to renew.
        if last_contact is None or now - last_contact > lease / 2:
            self._in_touch_since = now
        # The rest must leave time for the next renewal.
        deadline = time.monotonic() + self._engine.settings.heartbeat_interval
        more = self._handle_events(deadline)
        if now - self._in_touch_since >= lease:
            more |= self._reap(now, deadline)
        while time.monotonic() < deadline and (confirms := self._in_flight.take_confirms(10 * BATCH)):
            outbox.confirm_sent(self._engine, confirms)
        self._last_contact = now
        return more

    def _heartbeat(self) -> Heartbeat:
        # Arrivals first: a lane's mark must never be reported ahead of a message that came before it.
        arrivals: dict[str, list[float]] = {}
        for ticket in filter(self._is_ours, self._in_flight.take_received()):
            arrivals.setdefault(ticket.lane, []).append(ticket.stamp)
        held = self._in_flight.to_report() + [event.message for event in self._in_flight.events.copy()]
        waiting = (message.tickets[0] for message in held if message.waiting)
        return Heartbeat(
            # Whatever store a ticket names: only a link that was claimed here has this holder.
            holders={message.holder: message.tickets for message in held},
            waiting=tuple(filter(self._is_ours, waiting)),
            arrivals=arrivals,
            lease=self._engine.settings.lease,
            probe_after=self._engine.settings.resend_after,
            slack=self._engine.settings.order_slack,
        )

    def _is_ours(self, ticket: Ticket) -> bool:
        return (ticket.store, ticket.namespace) == (
            self._engine.store.identity(),
            self._engine.settings.namespace,
        )

    def _handle_events(self, deadline: float) -> bool:
        events, turns = self._in_flight.events, self._turns
        for _ in range(len(events)):
            if time.monotonic() >= deadline:
                return True
            tickets = events[0].message.tickets
            for ticket in (ticket for ticket in tickets if not turns.is_set_aside(ticket.run)):
                with turns.working_on(ticket.run):
                    self._handle(events[0], ticket)
            if any(turns.is_set_aside(ticket.run) for ticket in tickets):
                events.append(events[0])
            events.popleft()
        return False

    def _handle(self, event: RequestEvent, ticket: Ticket) -> None:
        if ticket.fuse and (name := self._engine.store.read(ticket.run, ()).run.fused.get(event.message.holder)):
            for link in self._engine.store.read(ticket.run, [name]).links:
                ticket = replace(ticket, link=name, task_id=link.task_id, epoch=link.epoch)
        if event.revoked:
            revoke.cancel_revoked_task(self._engine, ticket, event.cause, terminated=event.terminated)
            return
        for link in self._engine.store.read(ticket.run, [ticket.link]).links:
            if link.lease.holder != event.message.holder:
                continue
            if event.timeout is not None:
                self._end(ticket.run, link, outcomes.no_result_outcome(ticket.run, link, "timed_out", event.timeout))
            else:
                self._end(ticket.run, link, outcomes.crash_outcome(ticket.run, link, event.cause))

    def _reap(self, now: float, deadline: float) -> bool:
        """End the attempts whose leases have lapsed, as crashes. Their fencing tokens then hold nothing."""
        # Only what had lapsed by `now`. The store may have stalled since, and then nobody could renew.
        store, turns = self._engine.store, self._turns
        lapsed = [(run_id, link) for run_id, link in store.lapsed(BATCH, turns) if (link.lease.until or 0) <= now]
        for run_id, link in lapsed:
            cause = f"worker {link.worker} let its lease lapse"
            if not turns.is_set_aside(run_id):
                with turns.working_on(run_id):
                    self._end(run_id, link, outcomes.crash_outcome(run_id, link, cause), if_lapsed=True)
            if time.monotonic() > deadline:
                return True
        return len(lapsed) == BATCH

    def _end(self, run_id: str, link: Link, outcome: Outcome, *, if_lapsed: bool = False) -> None:
        outcome = outcomes.with_member_result(self._engine, link, outcome)
        # No grace: what this queues is due at once, and the sweeper publishes it.
        if self._engine.store.complete(run_id, link.name, link.lease.token or "", outcome, 0.0, if_lapsed=if_lapsed):
            log.warning("Run %r, link %r is now %s: %r", run_id, link.name, outcome.state, outcome.event.why)
            self._wake_sweeper()

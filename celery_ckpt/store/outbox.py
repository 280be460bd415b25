"""Keeps the outbox: the messages and notices that are still to be sent, and what workers say that they hold."""

import math
import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from celery_ckpt.errors import RunPruned, StoreRefused
from celery_ckpt.model.commands import Heartbeat, OutboxMessage, PublishConfirm
from celery_ckpt.model.lanes import record_arrivals
from celery_ckpt.model.records import Lane, Link, Notice, OutboxEntry
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.model.transitions import renew_lease, schedule_send
from celery_ckpt.model.writes import RunWrite
from celery_ckpt.store import queries
from celery_ckpt.store.backend import Backend, LinkKey, LinkUpdate, check_usable
from celery_ckpt.store.changes import RunChanges
from celery_ckpt.store.turns import Turns
from celery_ckpt.store.view import RunView

# A store that goes back may lose a lane, and takes longer than this to come back.
_LANE_AGE = 0.1
_MAX_PASSED_OVER = 200


class Outbox(RunChanges):
    """The part of `Store` that heartbeats, sweepers and publishers use."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._lanes: dict[str, float] = {}  # when each was last known to exist

    def heartbeat(self, beat: Heartbeat, turns: Turns | None = None) -> float:
        """Renew leases, hold back resends and advance lanes. Return the store's time from before that."""
        began = self.backend.now()
        waiting = {(ticket.run, ticket.link, ticket.epoch) for ticket in beat.waiting}

        def renewed(key: LinkKey, link: Link, now: float) -> Link | None:
            if link.lease.holder in beat.holders:
                return renew_lease(link, now + beat.lease)
            # If this worker falls silent, the messages that it holds are sent again.
            in_outbox = link.state == "QUEUED" and (
                link.outbox.send_at is not None or link.outbox.resend_at is not None
            )
            return schedule_send(link, now + beat.lease) if in_outbox and (*key, link.epoch) in waiting else None

        tickets = [ticket for held in beat.holders.values() for ticket in held]
        keys = {(ticket.run, ticket.link) for ticket in tickets}
        for run in self.backend.records({ticket.run for ticket in tickets if ticket.fuse}):
            keys |= {(run.id, link) for holder, link in run.fused.items() if holder in beat.holders}
        self._update_links(keys, renewed, turns or Turns())
        self._add_lanes(beat.arrivals)
        for name, stamps in beat.arrivals.items():
            heard = partial(record_arrivals, stamps=stamps, slack=beat.slack, probe_after=beat.probe_after)
            self.backend.change_lane(name, heard)
        return began

    def lapsed(self, limit: int, turns: Turns | None = None) -> list[tuple[str, Link]]:
        """Return the running links whose lease has run out, with their run ids."""
        turns, found = turns or Turns(), []
        for run_id, names in _by_run(self.backend.expired("lease_until", limit, turns.skipped())).items():
            with turns.working_on(run_id):
                links = self.backend.read_run(run_id, partial(_read_links, names), first=names)
                found += [(run_id, link) for link in links if link.state == "STARTED"]
        return found

    def take_due(self, limit: int, grace: float, turns: Turns | None = None) -> list[OutboxMessage]:
        """Return the messages whose `send_at` has come, and hide them from other sweepers for `grace` seconds.

        A waiting link is woken first. The links of a halted or half pruned run leave the outbox instead.
        """
        turns, waiting = turns or Turns(), set()

        def take(key: LinkKey, link: Link, now: float) -> Link | None:
            if link.state == "WAITING":
                waiting.add(key)
            due = link.state == "QUEUED" and link.outbox.send_at is not None and link.outbox.send_at <= now
            return schedule_send(link, now + grace) if due else None

        expired = self.backend.expired("send_at", limit, turns.skipped())
        taken = dict(self._update_links(expired, take, turns))
        left = [key for key in expired if key not in taken]
        withdrawn = [self._wake_all(run_id, names, turns) for run_id, names in _by_run(left).items()]
        taken.update(self._update_links([key for key in left if key in waiting], take, turns))
        due: list[OutboxMessage] = []
        for run_id, names in _by_run(taken).items():
            with turns.working_on(run_id):
                due += self._messages(run_id, [taken[run_id, name] for name in names])
        turns.end_batch(_by_run(expired), was_full=len(expired) == limit, has_moved=bool(taken) or any(withdrawn))
        return due

    def _wake_all(self, run_id: str, names: list[str], turns: Turns) -> bool:
        """Wake those of a run's links that wait. Return whether they were withdrawn instead."""
        with turns.working_on(run_id):
            try:
                for link in self.backend.read_run(run_id, partial(_read_links, names), first=names):
                    if link.state == "WAITING":
                        self.wake(run_id, link.name)
            except RunPruned:
                keys = [(run_id, name) for name in names]
                return bool(self.backend.update_links(keys, lambda _, link, __: schedule_send(link, None)))
        return False

    def _messages(self, run_id: str, links: list[Link]) -> list[OutboxMessage]:
        def gather(run: RunView) -> list[OutboxMessage]:
            return [] if run.record.halted else [*queries.outbox_messages(run, links, run.now())]

        try:
            messages = self.backend.read_run(run_id, gather)
        except RunPruned:
            messages = []
        if not messages:
            self._withdraw(run_id, links)
        return messages

    def confirm_sent(self, confirms: Sequence[PublishConfirm]) -> None:
        """Note that messages are in the broker. Links that have moved on are left alone."""
        by_link = {(confirm.ticket.run, confirm.ticket.link): confirm for confirm in confirms}

        def in_broker(key: LinkKey, link: Link, now: float) -> Link | None:
            ticket, sent_at = by_link[key].ticket, now - by_link[key].age
            resend_at = sent_at + by_link[key].resend_after
            if not _is_unsent(link, ticket):
                return None
            link, sends = replace(link, error=None) if link.outbox.send_failures else link, link.outbox.sends + 1
            if link.plan.kind == "plain":  # it would run twice, so it is never sent again
                return replace(link, outbox=OutboxEntry(sends))
            return replace(link, outbox=OutboxEntry(sends, sent_at=sent_at, resend_at=resend_at), lane=ticket.lane)

        lanes = {confirm.ticket.lane for confirm in confirms}
        self._add_lanes(lanes)
        # In a busy app, most have been claimed by now.
        self._update_links(by_link, in_broker, Turns("note the sent messages of"), only_queued=True)
        self._add_lanes(lanes)  # in case this process stalled in between

    def record_send_failure(self, ticket: Ticket, error: bytes) -> None:
        """Note why a publish failed."""

        def noted(_key: LinkKey, link: Link, _now: float) -> Link | None:
            outbox = replace(link.outbox, send_failures=link.outbox.send_failures + 1)
            return replace(link, outbox=outbox, error=error) if _is_unsent(link, ticket) else None

        self.backend.update_links([(ticket.run, ticket.link)], noted)

    def overdue_lanes(self) -> list[Lane]:
        """Return the lanes that hold a link whose `resend_at` has come."""
        return self.backend.overdue_lanes()

    def resend_overtaken(self, lane: str, sent_before: float, limit: int, turns: Turns | None = None) -> int:
        """Make overdue links that were sent before a time due at once, within the lane's credit. Return how many."""
        wanted, granted = len(self.backend.overdue(lane, sent_before, limit, ())), 0

        def spent(found: Lane, _now: float) -> Lane | None:
            nonlocal granted
            granted = min(wanted, found.credit)
            return replace(found, credit=found.credit - granted) if granted > 0 else None

        if not (wanted and self.backend.change_lane(lane, spent)):
            return 0
        return self._resend(lane, sent_before, granted, turns or Turns())

    def resend_probe(self, lane: str, next_probe_after: float, turns: Turns | None = None) -> bool:
        """Make the longest overdue link due at once, if it is time for the lane's next probe."""

        def probed(found: Lane, now: float) -> Lane | None:
            if found.probe_at > now:
                return None
            return replace(found, probes=found.probes + 1, probe_at=now + next_probe_after)

        return self.backend.change_lane(lane, probed) and bool(self._resend(lane, None, 1, turns or Turns()))

    def take_notices(self, run_id: str, limit: int, grace: float) -> list[Notice]:
        """Return a run's notices that are due, and hide them from other sweepers for `grace` seconds."""
        run, now = self.backend.read_record(run_id)
        check_usable(run, write=True, pruned=False)
        due = [notice for notice in run.notices if notice.due_at <= now][:limit]
        return (
            due if due and self._apply(RunWrite(run_id=run_id, grace=grace, taken=tuple(due), frees_room=True)) else []
        )

    def confirm_notices(
        self, run_id: str, given: Sequence[Notice], told_state: int | None = None, begun: Sequence[Notice] = ()
    ) -> None:
        """Drop notices that were given, and note how far those that were `begun` have got.

        If the result backend was told an old `state_revision`, it is told again.
        """
        write = RunWrite(run_id=run_id, given={one: one.done for one in begun} | dict.fromkeys(given), frees_room=True)
        if not self._apply(write if told_state is None else replace(write, expect={"state_revision": told_state})):
            # Under a subject of its own, or the confirm of a write that this one has overwritten would drop it.
            self._apply(replace(write, notices=(("state", uuid.uuid4().hex),)))

    def _update_links(
        self, keys: Collection[LinkKey], change: LinkUpdate, turns: Turns, *, only_queued: bool = False
    ) -> list[tuple[LinkKey, Link]]:
        """Update the links of many runs at once. If the store refuses, find out for which, and set those aside."""
        with suppress(StoreRefused):
            return self.backend.update_links(keys, change, only_queued=only_queued)
        changed = []
        for run_id, names in _by_run(keys).items():
            with turns.working_on(run_id):
                changed += self.backend.update_links(
                    [(run_id, name) for name in names], change, only_queued=only_queued
                )
        return changed

    def _resend(self, lane: str, sent_before: float | None, limit: int, turns: Turns) -> int:
        def due_now(_key: LinkKey, link: Link, now: float) -> Link | None:
            if link.outbox.sent_at is None or link.outbox.resend_at is None or link.outbox.resend_at > now:
                return None
            return schedule_send(link, now) if sent_before is None or link.outbox.sent_at < sent_before else None

        # Links that are locked or damaged would head the lane for good, so their runs are passed over.
        skipped: list[str] = []
        for _ in range(_MAX_PASSED_OVER):
            overdue = self.backend.overdue(lane, sent_before, limit, skipped)
            if (resent := self._update_links(overdue, due_now, turns)) or not overdue:
                break
            skipped += _by_run(overdue)
        return len(resent)

    def _withdraw(self, run_id: str, links: list[Link]) -> None:
        # Whatever lifts a cancel queues these again, under a new epoch.
        epochs = {(run_id, link.name): link.epoch for link in links}

        def withdrawn(key: LinkKey, link: Link, _now: float) -> Link | None:
            return schedule_send(link, None) if (link.state, link.epoch) == ("QUEUED", epochs[key]) else None

        self.backend.update_links(epochs, withdrawn)

    def _add_lanes(self, names: Iterable[str]) -> None:
        """See that these lanes exist, since nothing is resent on one that does not."""
        now = time.monotonic()
        if unsure := {name for name in names if now - self._lanes.get(name, -math.inf) > _LANE_AGE}:
            self.backend.add_lanes(unsure)
            self._lanes.update(dict.fromkeys(unsure, now))


def _by_run(keys: Iterable[LinkKey]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for run_id, name in keys:
        names[run_id].append(name)
    return names


def _read_links(names: list[str], run: RunView) -> list[Link]:
    return run.links(names)


def _is_unsent(link: Link, ticket: Ticket) -> bool:
    return (link.state, link.epoch) == ("QUEUED", ticket.epoch) and link.outbox.send_at is not None

"""Keeps the outbox: the messages and notices that are still to be sent, and what workers say that they hold."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from celery_ckpt.errors import UnknownRun
from celery_ckpt.model.commands import Change, Heartbeat, OutboxMessage, PublishConfirm
from celery_ckpt.model.records import Lane, Link, Notice, OutboxEntry
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.model.transitions import Moment, add_notices, renew_lease, schedule_send
from celery_ckpt.store import queries, transactions
from celery_ckpt.store.backend import Backend, LinkKey
from celery_ckpt.store.quick import Quick
from celery_ckpt.store.view import RunView

# A store that goes back may lose a lane, and takes longer than this to come back.
_LANE_AGE = 0.1


class Outbox:
    """The part of `Store` that heartbeats, sweepers and publishers use."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.quick = Quick(backend)
        self.observer: Callable[[Change], None] | None = None  # hears of each revision that this process makes
        self._lanes: dict[str, float] = {}  # when each was last known to exist

    def heartbeat(self, beat: Heartbeat) -> float:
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

        def heard(mark: float, lane: Lane, now: float) -> Lane:
            return replace(lane, mark=max(lane.mark, mark), probes=0, probe_at=now + beat.probe_after)

        tickets = [ticket for held in beat.holders.values() for ticket in held]
        keys = {(ticket.run, ticket.link) for ticket in tickets}
        for run in self.backend.records({ticket.run for ticket in tickets if ticket.fuse}):
            keys |= {(run.id, link) for holder, link in run.fused.items() if holder in beat.holders}
        self.backend.update_links(keys, renewed)
        self._add_lanes(beat.marks)
        for name, mark in beat.marks.items():
            self.backend.change_lane(name, partial(heard, mark))
        return began

    def take_due(self, limit: int, grace: float) -> list[OutboxMessage]:
        """Return the messages whose `send_at` has come, and hide them from other sweepers for `grace` seconds.

        A waiting link is woken first. The links of a halted run leave the outbox instead.
        """

        def taken(_key: LinkKey, link: Link, now: float) -> Link | None:
            due = link.state == "QUEUED" and link.outbox.send_at is not None and link.outbox.send_at <= now
            return schedule_send(link, now + grace) if due else None

        def messages(links: list[Link], run: RunView) -> list[OutboxMessage]:
            now = run.now()
            return [] if run.record.halted else [queries.outbox_message(run, link, now) for link in links]

        expired = self.backend.expired("send_at", limit)
        for (run_id, name), link in expired:
            if link.state == "WAITING":
                self.wake(run_id, name)
        by_run = defaultdict(list)
        for (run_id, _), link in self.backend.update_links([key for key, _ in expired], taken):
            by_run[run_id].append(link)
        due: list[OutboxMessage] = []
        for run_id, links in by_run.items():
            with suppress(UnknownRun):
                found = self.backend.on_run(run_id, partial(messages, links), write=False)
                due += found
                if not found:
                    self._withdraw(run_id, links)
        return due

    def wake(self, run_id: str, link: str) -> None:
        """Queue a waiting link if its time has come."""
        with suppress(UnknownRun):
            self._notify_observer(
                self.backend.on_run(run_id, partial(transactions.wake_link, name=link), write=True, first=[link])
            )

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
        self.backend.update_links(by_link, in_broker)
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

    def resend_overtaken(self, lane: str, sent_before: float, limit: int) -> int:
        """Make overdue links that were sent before a time due at once. Return how many there were."""
        return self._resend(lane, sent_before, limit)

    def resend_probe(self, lane: str, next_probe_after: float) -> bool:
        """Make the longest overdue link due at once, if it is time for the lane's next probe."""

        def probed(found: Lane, now: float) -> Lane | None:
            if found.probe_at > now:
                return None
            return replace(found, probes=found.probes + 1, probe_at=now + next_probe_after)

        return self.backend.change_lane(lane, probed) and bool(self._resend(lane, None, 1))

    def take_notices(self, limit: int, grace: float) -> list[tuple[str, list[Notice]]]:
        """Return the notices that are due, by run id, and hide them from other sweepers for `grace` seconds."""

        def take(run: RunView) -> list[Notice]:
            now, notices = run.now(), run.record.notices
            due = [notice for notice in notices if notice.due_at <= now][:limit]
            kept = tuple(notice._replace(due_at=now + grace) if notice in due else notice for notice in notices)
            run.save_run(replace(run.record, notices=kept))
            return due

        taken = []
        for run_id in self.backend.with_notices(limit):
            with suppress(UnknownRun):
                taken.append((run_id, self.backend.on_run(run_id, take, write=True)))
        return [(run_id, notices) for run_id, notices in taken if notices]

    def confirm_notices(
        self, run_id: str, given: Sequence[Notice], told_state: int | None = None, begun: Sequence[Notice] = ()
    ) -> None:
        """Drop notices that were given, and note how far those that were `begun` have got.

        If the result backend was told an old `state_revision`, it is told again.
        """
        done = {notice[:3] for notice in given}
        parts = {notice[:3]: notice.done for notice in begun}

        def drop(run: RunView) -> None:
            pending = (notice for notice in run.record.notices if notice[:3] not in done)
            left = replace(
                run.record, notices=tuple(n._replace(done=max(n.done, parts.get(n[:3], 0))) for n in pending)
            )
            stale = told_state not in (None, left.state_revision)
            run.save_run(add_notices(left, [("state", "")], Moment(run.now(), 0.0)) if stale else left)

        self.backend.on_run(run_id, drop, write=True)

    def _notify_observer(self, change: Change | None) -> Change | None:
        if change and change.event and self.observer:
            self.observer(change)
        return change

    def _resend(self, lane: str, sent_before: float | None, limit: int) -> int:
        def due_now(_key: LinkKey, link: Link, now: float) -> Link | None:
            if link.outbox.sent_at is None or link.outbox.resend_at is None or link.outbox.resend_at > now:
                return None
            return schedule_send(link, now) if sent_before is None or link.outbox.sent_at < sent_before else None

        return len(self.backend.update_links(self.backend.overdue(lane, sent_before, limit), due_now))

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


def _is_unsent(link: Link, ticket: Ticket) -> bool:
    return (link.state, link.epoch) == ("QUEUED", ticket.epoch) and link.outbox.send_at is not None

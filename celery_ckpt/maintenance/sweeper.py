"""Sends what is due, and tells a lost message from one that is only waiting its turn."""

import time
from collections.abc import Mapping
from contextlib import suppress

from celery_ckpt.engine import outbox
from celery_ckpt.engine.core import Engine, log, new_turns
from celery_ckpt.model.commands import OutboxMessage, PublishConfirm
from celery_ckpt.model.records import Lane
from celery_ckpt.store.backend import Locked

BATCH = 100


class Sweeper:
    """The work of the sweeper thread: it repeats whatever a crash has left in the outbox."""

    def __init__(self, engine: Engine, tasks: Mapping[str, bool]) -> None:
        """Start a sweeper. `tasks` are this worker's, each with whether it is checkpointed."""
        self._engine = engine
        self._tasks = tasks
        self._turns = new_turns(engine, "send the links of")
        self._note_tasks_at = 0.0
        self._format_1_pulse: list[object] = []  # as last seen
        self._look_for_old_at = 0.0
        # For each lane, a mark that can be trusted, and a later one with the time from which it can be.
        self._marks: dict[str, tuple[float, float, float]] = {}

    def sweep(self) -> bool:
        """Send the messages that are due, and resend lost messages. Return whether more work is waiting."""
        engine = self._engine
        engine.store.check()
        if time.monotonic() >= self._note_tasks_at:
            # Again and again, so that what a worker on older code has said does not stand.
            with suppress(Locked):  # by another worker that does the same
                engine.store.register_tasks(self._tasks)
                self._note_tasks_at = time.monotonic() + engine.settings.lease
        self._look_for_old_workers()
        lanes = engine.store.overdue_lanes()
        self._marks = {lane.name: self._marks[lane.name] for lane in lanes if lane.name in self._marks}
        more = [self._find_lost(lane) for lane in lanes]

        due = engine.store.take_due(BATCH, engine.settings.grace, self._turns)
        if due:
            engine.restore_watch.check(engine.store)
        held_back = self._maybe_running(due)
        confirms = outbox.publish(engine, [message for message in due if message.link.task_id not in held_back])
        outbox.confirm_sent(engine, [*confirms, *held_back.values()])
        # While the broker takes nothing, there is no hurry.
        return any(more) or (self._turns.has_more and (bool(confirms) or len(held_back) == len(due)))

    def _look_for_old_workers(self) -> None:
        if time.monotonic() >= self._look_for_old_at:
            before, self._format_1_pulse = self._format_1_pulse, [self._engine.store.backend.format_1_pulse()]
            self._look_for_old_at = time.monotonic() + 5 * self._engine.settings.sweep_interval
            if before and before != self._format_1_pulse:
                log.error(
                    "A worker with an older celery_ckpt, of format 1, is alive on this store. It can pay twice and "
                    "damage runs. Stop it, and upgrade it."
                )

    def _maybe_running(self, due: list[OutboxMessage]) -> dict[str, PublishConfirm]:
        """Hold back resends of tasks that no worker is known to checkpoint, since a plain task would run twice."""
        engine = self._engine
        doubtful = [
            message for message in due if message.link.outbox.sends and not self._tasks.get(message.link.plan.task)
        ]
        known = engine.store.tasks() if doubtful else {}
        return {
            message.link.task_id: PublishConfirm(
                outbox.ticket_for(engine, message.run_id, message.link, message.stamp),
                outbox.backoff(engine, message.link.outbox.sends),
            )
            for message in doubtful
            if not known.get(message.link.plan.task)
        }

    def _find_lost(self, lane: Lane) -> bool:
        engine, now = self._engine, time.monotonic()
        # A message sent before the mark has left the broker. Its worker gets a few heartbeats to say so.
        fresh = (lane.mark, now + max(1.0, 3 * engine.settings.heartbeat_interval))
        mark, later, trusted_at = self._marks.setdefault(lane.name, (0.0, *fresh))
        if now >= trusted_at:
            mark = later
            self._marks[lane.name] = (mark, *fresh)
        lost = 0
        if mark and lane.credit > 0:
            lost = engine.store.resend_overtaken(lane.name, mark - engine.settings.order_slack, BATCH, self._turns)
        if lost:
            log.warning("Resending %d lost messages to %s.", lost, lane.name)
        elif engine.store.resend_probe(lane.name, outbox.backoff(engine, lane.probes), self._turns):
            log.info("Nothing was taken from %s in order lately. Resending one message as a probe.", lane.name)
        return lost == BATCH

"""Sends what is due, and tells a lost message from one that is only waiting its turn."""

import time
from collections.abc import Mapping

from celery_ckpt.engine import outbox
from celery_ckpt.engine.core import Engine, log
from celery_ckpt.model.records import Lane
from celery_ckpt.model.requests import Dispatch, Receipt

BATCH = 100


class Sweeper:
    def __init__(self, engine: Engine, tasks: Mapping[str, bool]) -> None:
        """`tasks` are this worker's, each with whether it is checkpointed."""
        self._engine = engine
        self._tasks = tasks
        self._note_tasks_at = 0.0
        self._format_1_pulse: list[object] = []  # as last seen
        self._look_for_old_at = 0.0
        self._marks: dict[str, tuple[float, float]] = {}  # lane: its mark, and when that can be trusted

    def sweep(self) -> bool:
        """Returns whether more work is waiting."""
        engine = self._engine
        engine.store.check()
        if time.monotonic() >= self._note_tasks_at:
            # Again and again, so that what a worker on older code has said does not stand.
            engine.store.note_tasks(self._tasks)
            self._note_tasks_at = time.monotonic() + engine.settings.lease
        self._look_for_old_workers()
        lanes = engine.store.overdue_lanes()
        self._marks = {lane.name: self._marks[lane.name] for lane in lanes if lane.name in self._marks}
        more = [self._find_lost(lane) for lane in lanes]

        due = engine.store.take_due(BATCH, engine.settings.grace)
        if due:
            engine.watch.check(engine.store)
        withheld = self._maybe_running(due)
        receipts = outbox.publish(engine, [dispatch for dispatch in due if dispatch.link.task_id not in withheld])
        outbox.confirm(engine, [*receipts, *withheld.values()])

        owed = engine.store.take_notices(BATCH, engine.settings.grace)
        given = sum(outbox.give_notices(engine, run_id, notices) for run_id, notices in owed)
        return any(more) or (len(due) == BATCH and bool(receipts)) or given >= BATCH

    def _look_for_old_workers(self) -> None:
        if time.monotonic() >= self._look_for_old_at:
            before, self._format_1_pulse = self._format_1_pulse, [self._engine.store.backend.format_1_pulse()]
            self._look_for_old_at = time.monotonic() + 5 * self._engine.settings.sweep_interval
            if before and before != self._format_1_pulse:
                log.error(
                    "A worker with an older celery_ckpt, of format 1, is alive on this store. It can pay twice and "
                    "damage runs. Stop it, and upgrade it."
                )

    def _maybe_running(self, due: list[Dispatch]) -> dict[str, Receipt]:
        """Resends of tasks that no worker is known to checkpoint. A plain task would run twice, so these wait."""
        engine = self._engine
        doubtful = [dispatch for dispatch in due if dispatch.link.sends and not self._tasks.get(dispatch.link.task)]
        known = engine.store.tasks() if doubtful else {}
        return {
            dispatch.link.task_id: Receipt(
                outbox.ticket_for(engine, dispatch.run_id, dispatch.link, dispatch.stamp),
                outbox.backoff(engine, dispatch.link.sends),
            )
            for dispatch in doubtful
            if not known.get(dispatch.link.task)
        }

    def _find_lost(self, lane: Lane) -> bool:
        engine, now = self._engine, time.monotonic()
        # A message sent before the mark has left the broker. Its worker gets a few heartbeats to say so.
        fresh = (lane.mark, now + max(1.0, 3 * engine.settings.beat))
        mark, trusted_at = self._marks.setdefault(lane.name, fresh)
        lost = 0
        if now >= trusted_at:
            lost = engine.store.resend_overtaken(lane.name, mark, BATCH)
        if lost:
            log.warning("Resending %d lost messages to %s.", lost, lane.name)
        elif engine.store.resend_probe(lane.name, outbox.backoff(engine, lane.probes)):
            log.info("Nothing was taken from %s lately. Resending one message as a probe.", lane.name)
        if now >= trusted_at and lost < BATCH:
            self._marks[lane.name] = fresh
        return lost == BATCH

"""Sends what is due, and tells a lost message from one that is only waiting its turn."""

import time

from celery_ckpt.engine import outbox
from celery_ckpt.engine.core import Engine, log
from celery_ckpt.model.records import Lane

BATCH = 100


class Sweeper:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._marks: dict[str, tuple[float, float]] = {}  # lane: its mark, and when that can be trusted

    def sweep(self) -> bool:
        """Returns whether more work is waiting."""
        engine = self._engine
        lanes = engine.store.overdue_lanes()
        self._marks = {lane.name: self._marks[lane.name] for lane in lanes if lane.name in self._marks}
        more = [self._find_lost(lane) for lane in lanes]

        due = engine.store.take_due(BATCH, engine.settings.grace)
        receipts = outbox.publish(engine, due)
        outbox.confirm(engine, receipts)

        behind = engine.store.take_unannounced(BATCH, engine.settings.grace)
        announced = sum(outbox.announce(engine, run_id) for run_id in behind)
        return any(more) or (len(due) == BATCH and bool(receipts)) or announced == BATCH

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

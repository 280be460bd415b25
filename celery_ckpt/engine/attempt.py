"""One attempt at a link, from its claim to its one recorded outcome."""

import time
import uuid
from contextlib import suppress
from dataclasses import replace
from typing import Any

from celery_ckpt.engine import faults, outbox, revoking
from celery_ckpt.engine.core import Engine, arguments, log
from celery_ckpt.engine.outcomes import sealed, with_error
from celery_ckpt.engine.patience import until_answered
from celery_ckpt.errors import CheckpointError, RunParked, UnknownRun, UnreadableValue
from celery_ckpt.model.names import idempotency_key, note, run_key
from celery_ckpt.model.requests import Claim, Claimed, Cost, Outcome
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.payload.codec import headers_of
from celery_ckpt.settings import TaskOptions

# A commit cannot record its own duration. It is taken to last as long as the claim, unless it is this much slower.
SLOW_COMMIT = 0.02


class Attempt:
    def __init__(self, engine: Engine, claim: Claim, claimed: Claimed, options: TaskOptions, began: float) -> None:
        self.engine = engine
        self.run_id = claim.ticket.run
        self.token = claim.token
        self.link = claimed.link
        self.inputs = claimed.inputs
        self.trace = claimed.trace
        self.options = options
        self.key = idempotency_key(engine.settings.namespace, self.run_id, self.link.name)
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self.ended = False
        self.outcome: Outcome | None = None  # once it is recorded
        self.work_seconds = 0.0
        self.stored_bytes = 0
        self._began, self._claimed = began, time.monotonic()
        self._store_time = (self.link.lease_until or 0.0) - claim.lease

    @classmethod
    def begin(
        cls,
        engine: Engine,
        ticket: Ticket,
        holder: str,
        worker: str,
        options: TaskOptions,
        *,
        revoked: bool = False,
        has_run: bool = False,
    ) -> "Attempt | None":
        """Claim the ticket's link and load its arguments. None if the body must not run."""
        claim = Claim(
            ticket=ticket,
            # Not the holder: a pool may hand one request to a second child when the first dies.
            token=uuid.uuid4().hex,
            holder=holder,
            worker=note(worker),
            lease=engine.settings.lease,
            crash_limit=options.max_crashes or engine.settings.max_crashes,
            park_on_crash=None if options.on_crash is None else options.on_crash == "park",
            stale_after=engine.settings.grace,
            has_run=has_run,
        )
        began = time.monotonic()
        claimed = _claim(engine, claim, revoked)
        if claimed is None:
            return None
        attempt = cls(engine, claim, claimed, options, began)
        attempt.reach("after_claim")
        if has_run:
            return attempt
        try:
            attempt.args, attempt.kwargs = until_answered(engine, lambda: arguments(engine.codec, claimed.inputs))
        except UnreadableValue as error:
            attempt.park_unreadable(error)
            return None
        return attempt

    def now(self) -> float:
        """The store's time, with no round trip."""
        return self._store_time + time.monotonic() - self._claimed

    def kept(self, stored: bytes) -> bytes:
        """What to write to the store for a value. A large one's blob is there first."""
        self.stored_bytes += len(stored)
        codec, namespace = self.engine.codec, self.engine.settings.namespace
        if codec.blobs is None:
            return stored
        return until_answered(self.engine, lambda: codec.offloaded(stored, run_key(namespace, self.run_id)))

    def reach(self, point: faults.Point) -> None:
        faults.reach(point, self.run_id, self.link.name)

    def park_unreadable(self, error: UnreadableValue) -> None:
        parked = RunParked(
            f"An input cannot be read: {error} Then resume the run.", run_id=self.run_id, link=self.link.name
        )
        log.error("Run %r, link %r is parked: %s", self.run_id, self.link.name, self.engine.codec.shown(error))
        self.finish(with_error("PARKED", "parked", self.link, parked, parked_by="unreadable"))

    def finish(self, outcome: Outcome) -> bool:
        """Record the outcome and send what follows. False if the lease was lost, and nothing was recorded."""
        engine, name = self.engine, self.link.name
        outcome = replace(
            outcome, result=outcome.result and self.kept(outcome.result), event=sealed(engine, outcome.event)
        )
        committing, claiming = time.monotonic(), self._claimed - self._began
        spent = committing - self._began - self.work_seconds + claiming
        outcome = replace(outcome, cost=Cost(self.stored_bytes, self.work_seconds, spent))
        try:
            change = until_answered(
                engine,
                lambda: engine.store.finish(self.run_id, name, self.token, outcome, engine.settings.grace),
            )
        except UnknownRun as error:
            log.error("The store has lost a running link's run: %s", error)
            change = None
        self.ended = True
        if change is None:
            log.warning(
                "Run %r, link %r: this attempt lost its lease, so its outcome is discarded.",
                self.run_id,
                name,
            )
            return False
        self.outcome = outcome
        slower = time.monotonic() - committing - claiming
        self.reach("after_commit")
        receipts = outbox.publish(engine, change.dispatches)
        self.reach("after_publish")
        outbox.settle(engine, change, receipts, in_pool=True)
        with suppress(CheckpointError):  # neither is worth waiting for
            for header in headers_of(change.dropped):
                if engine.codec.blobs and "blob" in header:
                    engine.codec.blobs.delete(header["blob"])
            if slower > SLOW_COMMIT:
                engine.store.add_checkpoint_time(self.run_id, name, slower)
        return True


def _claim(engine: Engine, claim: Claim, revoked: bool) -> Claimed | None:
    ticket = claim.ticket
    if ticket.store != until_answered(engine, engine.store.identity):
        until_answered(engine, engine.store.check)
    mine = (until_answered(engine, engine.store.identity), engine.settings.namespace)
    if (ticket.store, ticket.namespace) != mine:
        log.error(
            "Run %r, link %r belongs to another store (id %s, namespace %r) than this worker's (id %s, namespace %r). "
            "The message is dropped, and that store's workers will send it again. "
            "Give all workers of a queue the same ckpt_store_url and ckpt_namespace.",
            *(ticket.run, ticket.link, ticket.store, ticket.namespace, *mine),
        )
        return None
    try:
        if revoked:
            until_answered(engine, lambda: revoking.run_id_revoked(engine, ticket, claim.worker))
        claimed = until_answered(engine, lambda: engine.store.claim(claim))
    except UnknownRun as error:
        log.error("A message is dropped: %s", error)
        return None
    if claimed is None:
        log.info("Run %r, link %r: dropped a message that is a copy, stale or cancelled.", ticket.run, ticket.link)
    return claimed

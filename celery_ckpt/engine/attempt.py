"""One attempt at a link, from its claim to its one recorded outcome."""

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from celery_ckpt.engine import faults, outbox, revoke
from celery_ckpt.engine.core import Engine, decode_arguments, log, retry_while_unavailable
from celery_ckpt.engine.outcomes import encrypt_event, error_outcome
from celery_ckpt.errors import CheckpointError, RunParked, UnknownRun, UnreadableValue
from celery_ckpt.model.commands import BoundaryWrite, Change, Claim, Claimed, Outcome, PublishConfirm
from celery_ckpt.model.names import clean_text, idempotency_key
from celery_ckpt.model.records import Cost, Event
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.payload.codec import headers_of
from celery_ckpt.settings import TaskOptions

# A commit cannot record its own duration. It is taken to last as long as the claim, unless it is this much slower.
SLOW_COMMIT = 0.02
# A claim that was made with the commit before it is looked at again if it is older than this when its turn comes.
FRESH_CLAIM = 0.02


class Attempt:
    def __init__(self, engine: Engine, claim: Claim, claimed: Claimed, claim_seconds: float) -> None:
        self.engine = engine
        self.run_id = claim.ticket.run
        self.token = claim.token
        self.holder = claim.holder
        self.run = claimed.run
        self.link = claimed.link
        self.inputs = claimed.inputs
        self.next_link = claimed.next_link
        self.options: TaskOptions
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self.ended = False
        self.outcome: Outcome | None = None  # once it is recorded
        self.work_seconds = 0.0
        self.stored_bytes = 0
        # A worker sets this to choose a claim that goes with the commit. `successor` is the attempt that it starts.
        self.next_claim: Callable[[Attempt, Outcome], Claim | None] | None = None
        self.next_attempt: Attempt | None = None
        # A worker sets this to take over noting that messages were sent, which is not worth a write for each.
        self.confirms: list[PublishConfirm] | None = None
        self._has_read_key = False
        self._claimed = time.monotonic()
        self._began, self._claim_seconds = self._claimed - claim_seconds, claim_seconds
        self._store_time = (self.link.lease.until or 0.0) - claim.lease
        self._held_since = self._began
        engine.restore_watch.remember(self.run)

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
        claim, began = claim_for(engine, ticket, holder, worker, options, has_run=has_run), time.monotonic()
        claimed = claimed_by(engine, claim, revoked)
        if claimed is None:
            return None
        attempt = cls(engine, claim, claimed, time.monotonic() - began)
        return attempt if attempt.load(options, has_run=has_run) else None

    def load(self, options: TaskOptions, *, has_run: bool = False) -> bool:
        """False if its body must not run: it has parked over its arguments, or lost its lease."""
        self.options = options
        self.fault_point("after_claim")
        try:
            if not has_run:
                self.args, self.kwargs = retry_while_unavailable(
                    self.engine, lambda: decode_arguments(self.engine.codec, self.inputs)
                )
        except UnreadableValue as error:
            self.park_unreadable(error)
            return False
        return has_run or self._holds_lease()

    def _holds_lease(self) -> bool:
        """A claim whose reply came late may have lapsed, and a person may have dealt with the link since."""
        engine, write = self.engine, BoundaryWrite(self.link.name, self.token, self.engine.settings.lease)
        while time.monotonic() - self._held_since > write.lease / 2:
            self._held_since, read = time.monotonic(), None
            with suppress(UnknownRun):
                read = retry_while_unavailable(engine, lambda: engine.store.save_boundary(self.run_id, write))
            if read is None:
                log.warning("Run %r, link %r: this attempt lost its lease before it began.", self.run_id, write.link)
                return False
        return True

    def take_over(self) -> bool:
        """For a successor, once the hooks of the link before it have returned. False if its body must not run."""
        asked_at, self._began = self._began, time.monotonic()
        if self._began - asked_at < FRESH_CLAIM:
            return True
        store, read = self.engine.store, None
        with suppress(UnknownRun):
            read = retry_while_unavailable(
                self.engine, lambda: store.read_boundaries(self.run_id, self.link.name, self.token, ())
            )
        if read is None:
            log.warning("Run %r, link %r: this attempt lost its lease before it began.", self.run_id, self.link.name)
        elif read.halted:
            self.hand_back("stopped", "the run was cancelled or has ended")
        return read is not None and not read.halted

    def hand_back(self, action: str, why: str) -> None:
        """Queue the link again before its body has begun, at no cost to its budgets."""
        self.finish(Outcome(state="QUEUED", event=Event(action, self.link.worker or "", why)))

    def read_key(self) -> str:
        """Return the link's idempotency key, which makes the link spent."""
        if self.outcome and not (self._has_read_key or self.link.spent):  # in a hook
            with suppress(UnknownRun):
                retry_while_unavailable(self.engine, lambda: self.engine.store.mark_spent(self.run_id, self.link.name))
        self._has_read_key = True
        return idempotency_key(self.engine.settings.namespace, self.run_id, self.link.name)

    def now(self) -> float:
        """The store's time, with no round trip."""
        return self._store_time + time.monotonic() - self._claimed

    def offload(self, stored: bytes) -> bytes:
        """What to write to the store for a value. A large one's blob is there first."""
        self.stored_bytes += len(stored)
        codec = self.engine.codec
        if codec.blobs is None:
            return stored
        return retry_while_unavailable(self.engine, lambda: codec.offload(stored, self.engine.blob_folder(self.run_id)))

    def fault_point(self, point: faults.AnyPoint) -> None:
        faults.fault_point(point, self.run_id, self.link.name)

    def park_unreadable(self, error: UnreadableValue) -> None:
        parked = RunParked(
            f"An input cannot be read: {error} Then resume the run.", run_id=self.run_id, link=self.link.name
        )
        log.error("Run %r, link %r is parked: %s", self.run_id, self.link.name, self.engine.codec.for_log(error))
        self.finish(error_outcome("PARKED", "parked", self.link, parked, parked_by="unreadable"))

    def finish(self, outcome: Outcome, *, in_task: bool = False) -> bool:
        """Record the outcome and send what follows. False if the lease was lost, and nothing was recorded.

        Errbacks are called here only `in_task`, where the app's handlers have entered the run's context.
        """
        engine, name = self.engine, self.link.name
        next_claim = self.next_claim(self, outcome) if self.next_claim else None
        result = outcome.result and self.offload(outcome.result)
        committing = time.monotonic()
        spent = committing - self._began - self.work_seconds + self._claim_seconds
        cost = Cost(self.stored_bytes, self.work_seconds, spent)
        event = encrypt_event(engine, outcome.event)
        outcome = replace(outcome, result=result, event=event, cost=cost, may_have_read_key=self._has_read_key)
        try:
            change = retry_while_unavailable(engine, lambda: self._commit(outcome, next_claim))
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
        engine.restore_watch.remember(change.run)
        slower = time.monotonic() - committing - self._claim_seconds
        self.fault_point("after_commit")
        confirms = outbox.publish(engine, change.messages)
        self.fault_point("after_publish")
        # A plain task's message is never sent again once it is noted, so that cannot wait.
        if self.confirms is not None and all(one.link.plan.kind == "checkpointed" for one in change.messages):
            self.confirms, confirms = confirms, []
        outbox.settle(engine, change, confirms, in_pool=in_task)
        with suppress(CheckpointError):  # neither is worth waiting for
            for header in headers_of(change.dropped):
                if engine.codec.blobs and "blob" in header:
                    engine.codec.blobs.delete(header["blob"])
            if slower > SLOW_COMMIT:
                engine.store.add_checkpoint_time(self.run_id, name, slower)
        return True

    def _commit(self, outcome: Outcome, next_claim: Claim | None) -> Change | None:
        store, ending = (
            self.engine.store,
            (self.run_id, self.link.name, self.token, outcome, self.engine.settings.grace),
        )
        if next_claim is None:
            return store.finish(*ending)
        began = time.monotonic()
        change, claimed = store.finish_and_claim(*ending, next_claim)
        if claimed:
            self.next_attempt = Attempt(self.engine, next_claim, claimed, time.monotonic() - began)
        return change


def claim_for(
    engine: Engine, ticket: Ticket, holder: str, worker: str, options: TaskOptions, *, has_run: bool = False
) -> Claim:
    return Claim(
        ticket=ticket,
        # Not the holder: a pool may hand one request to a second child when the first dies.
        token=uuid.uuid4().hex,
        holder=holder,
        worker=clean_text(worker),
        lease=engine.settings.lease,
        crash_limit=options.max_crashes or engine.settings.max_crashes,
        park_on_crash=None if options.on_crash is None else options.on_crash == "park",
        stale_after=engine.settings.grace,
        has_run=has_run,
    )


def claimed_by(engine: Engine, claim: Claim, revoked: bool) -> Claimed | None:
    ticket = claim.ticket
    if ticket.store != retry_while_unavailable(engine, engine.store.identity):
        retry_while_unavailable(engine, engine.store.check)
    mine = (retry_while_unavailable(engine, engine.store.identity), engine.settings.namespace)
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
            retry_while_unavailable(engine, lambda: revoke.cancel_revoked_run(engine, ticket, claim.worker))
        claimed = retry_while_unavailable(engine, lambda: engine.store.claim(claim))
    except UnknownRun as error:
        log.error("A message is dropped: %s", error)
        return None
    if claimed is None:
        log.info("Run %r, link %r: dropped a message that is a copy, stale or cancelled.", ticket.run, ticket.link)
    return claimed

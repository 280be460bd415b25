"""Claims a link, commits the attempt's one outcome, and publishes what follows."""

import time
import uuid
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


def new_claim(
    engine: Engine, ticket: Ticket, holder: str, worker: str, options: TaskOptions, *, has_run: bool = False
) -> Claim:
    """Build a claim on the ticket's link, with a new fencing token and the task's crash policy.

    `has_run` is for a plain task, which claims only when it has ended, and may do so even in a cancelled run.
    """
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


def claim(engine: Engine, wanted: Claim, *, revoked: bool = False) -> "Attempt | None":
    """Claim a link in the store, which starts an attempt. Return None if the message must be dropped.

    `revoked` says that the run's id has been revoked, which cancels the run first.
    """
    ticket, began = wanted.ticket, time.monotonic()
    if not _is_for_this_store(engine, ticket):
        return None
    try:
        if revoked:
            retry_while_unavailable(engine, lambda: revoke.cancel_revoked_run(engine, ticket, wanted.worker))
        claimed = retry_while_unavailable(engine, lambda: engine.store.claim(wanted))
    except UnknownRun as error:
        log.error("A message is dropped: %s", error)
        return None
    if claimed is None:
        log.info("Run %r, link %r: dropped a message that is a copy, stale or cancelled.", ticket.run, ticket.link)
        return None
    attempt = Attempt(engine, wanted, claimed, time.monotonic() - began)
    attempt.fault_point("after_claim")
    return attempt


class Attempt:
    """A claimed link. Its commit and its boundary writes are refused once its fencing `token` has lost the link."""

    def __init__(self, engine: Engine, claim: Claim, claimed: Claimed, claim_seconds: float) -> None:
        self.engine = engine
        self.run_id = claim.ticket.run
        self.token = claim.token
        self.holder = claim.holder
        # As they were at the claim.
        self.run = claimed.run
        self.link = claimed.link
        self.inputs = claimed.inputs
        self.next_link = claimed.next_link  # one that could be fused to this, with its arguments
        # `load` sets these.
        self.options: TaskOptions
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self.ended = False  # it has committed, or has found that it lost its lease
        self.outcome: Outcome | None = None  # once it is stored
        self.next_attempt: Attempt | None = None  # at that link, once the commit has claimed it
        self.writes = 0  # the link's count, once the store has acknowledged a boundary's
        self.work_seconds = 0.0
        self.stored_bytes = 0
        # If this is a list, `publish` leaves its confirms here for the caller to store, and saves a write.
        self.confirms: list[PublishConfirm] | None = None
        self._has_read_key = False
        self._claimed = time.monotonic()
        self._began, self._claim_seconds = self._claimed - claim_seconds, claim_seconds
        self._commit_seconds = 0.0
        self._store_time = (self.link.lease.until or 0.0) - claim.lease
        self._held_since = self._began
        engine.restore_watch.remember(self.run)

    def load(self, options: TaskOptions) -> bool:
        """Decode the link's arguments. Return False if it has parked because they are unreadable, or lost its lease."""
        self.options = options
        try:
            self.args, self.kwargs = retry_while_unavailable(
                self.engine, lambda: decode_arguments(self.engine.codec, self.inputs)
            )
        except UnreadableValue as error:
            self.park_unreadable(error)
            return False
        return self.holds_lease()

    def holds_lease(self) -> bool:
        """Return whether the body may begin. A lease that is no longer new may have lapsed, so it is renewed first."""
        engine, write = self.engine, BoundaryWrite(self.link.name, self.token, self.engine.settings.lease)
        while time.monotonic() - self._held_since > write.lease / 2:
            self._held_since, read = time.monotonic(), None
            with suppress(UnknownRun):
                read = retry_while_unavailable(engine, lambda: engine.store.save_boundary(self.run_id, write))
            if read is None:
                log.warning("Run %r, link %r: this attempt lost its lease before it began.", self.run_id, write.link)
                return False
        return True

    def commit(self, outcome: Outcome, next_claim: Claim | None = None) -> Change | None:
        """Store the outcome and queue what follows, in one write. Return None if the lease was lost.

        `next_claim` claims the next link in the same write, where that is possible. See `take_next_attempt`.
        """
        engine = self.engine
        result = outcome.result and self.offload(outcome.result)
        committing = time.monotonic()
        overhead = committing - self._began - self.work_seconds + self._claim_seconds
        cost = Cost(self.stored_bytes, self.work_seconds, overhead)
        event = encrypt_event(engine, outcome.event)
        outcome = replace(
            outcome, result=result, event=event, cost=cost, may_have_read_key=self._has_read_key, writes=self.writes
        )
        try:
            change = retry_while_unavailable(engine, lambda: self._store_outcome(outcome, next_claim))
        except UnknownRun as error:
            log.error("The store has lost a running link's run: %s", error)
            change = None
        self.ended = True
        if change is None:
            log.warning(
                "Run %r, link %r: this attempt lost its lease, so its outcome is discarded.",
                *(self.run_id, self.link.name),
            )
            return None
        self.outcome = outcome
        engine.restore_watch.remember(change.run)
        self._commit_seconds = time.monotonic() - committing
        self.fault_point("after_commit")
        return change

    def publish(self, change: Change, *, in_task: bool = False) -> None:
        """Send the messages and notices that the commit has left in the outbox.

        Errbacks are called here only `in_task`, where the app's handlers have entered the run's context.
        """
        engine = self.engine
        confirms = outbox.publish(engine, change.messages)
        self.fault_point("after_publish")
        # A plain task's message is never sent again once it is confirmed, so that cannot wait.
        if self.confirms is not None and all(one.link.plan.kind == "checkpointed" for one in change.messages):
            self.confirms, confirms = confirms, []
        outbox.confirm_sent(engine, confirms)
        outbox.send_notices(engine, self.run_id, change.notices, in_pool=in_task)
        with suppress(CheckpointError):  # neither is worth waiting for
            for header in headers_of(change.dropped):
                if engine.codec.blobs and "blob" in header:
                    engine.codec.blobs.delete(header["blob"])
            if (slower := self._commit_seconds - self._claim_seconds) > SLOW_COMMIT:
                engine.store.add_checkpoint_time(self.run_id, self.link.name, slower)

    def finish(self, outcome: Outcome, *, in_task: bool = False) -> None:
        """Commit and publish an outcome that did not come through `executor.run`."""
        if change := self.commit(outcome):
            self.publish(change, in_task=in_task)

    def take_next_attempt(self) -> "Attempt | None":
        """Return the attempt that the commit has claimed, and forget it, so that a long chain is not kept in memory."""
        claimed, self.next_attempt = self.next_attempt, None
        return claimed

    def may_start_fused(self) -> bool:
        """Return whether a fused link may start, now that the hooks of the link before it have returned."""
        claimed_at, self._began = self._began, time.monotonic()
        if self._began - claimed_at >= FRESH_CLAIM and not self._may_go_on():
            return False
        self.fault_point("after_claim")
        return True

    def hand_back(self, action: str, why: str) -> None:
        """Queue the link again before its body has begun, at no cost to its retry and crash budgets."""
        self.finish(Outcome(state="QUEUED", event=Event(action, self.link.worker or "", why)))

    def read_key(self) -> str:
        """Return the link's idempotency key. From then on the link counts as spent: the key may have been used."""
        if self.outcome and not (self._has_read_key or self.link.spent):  # in a hook
            with suppress(UnknownRun):
                retry_while_unavailable(self.engine, lambda: self.engine.store.mark_spent(self.run_id, self.link.name))
        self._has_read_key = True
        return idempotency_key(self.engine.settings.namespace, self.run_id, self.link.name)

    def now(self) -> float:
        """Return the store's time, worked out from the claim with no round trip."""
        return self._store_time + time.monotonic() - self._claimed

    def offload(self, stored: bytes) -> bytes:
        """Return what to write to the store for a value. A large one goes to a blob first."""
        self.stored_bytes += len(stored)
        codec = self.engine.codec
        if codec.blobs is None:
            return stored
        return retry_while_unavailable(self.engine, lambda: codec.offload(stored, self.engine.blob_folder(self.run_id)))

    def fault_point(self, point: faults.AnyPoint) -> None:
        """Pass a point at which a test may kill the process."""
        faults.fault_point(point, self.run_id, self.link.name)

    def park_unreadable(self, error: UnreadableValue) -> None:
        """End the attempt by parking the link, because one of its inputs cannot be decoded."""
        parked = RunParked(
            f"An input cannot be read: {error} Then resume the run.", run_id=self.run_id, link=self.link.name
        )
        log.error("Run %r, link %r is parked: %s", self.run_id, self.link.name, self.engine.codec.for_log(error))
        self.finish(error_outcome("PARKED", "parked", self.link, parked, parked_by="unreadable"))

    def _may_go_on(self) -> bool:
        """Ask the store whether the attempt still has its link, and hand the link back if its run has halted."""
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

    def _store_outcome(self, outcome: Outcome, next_claim: Claim | None) -> Change | None:
        store, name, grace = self.engine.store, self.link.name, self.engine.settings.grace
        if next_claim is None:
            return store.finish(self.run_id, name, self.token, outcome, grace)
        began = time.monotonic()
        change, claimed = store.finish_and_claim(self.run_id, name, self.token, outcome, grace, next_claim)
        if claimed:
            self.next_attempt = Attempt(self.engine, next_claim, claimed, time.monotonic() - began)
        return change


def _is_for_this_store(engine: Engine, ticket: Ticket) -> bool:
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
    return (ticket.store, ticket.namespace) == mine

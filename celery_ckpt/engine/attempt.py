"""Claims a link, commits the attempt's one outcome, and publishes what follows."""

import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from celery_ckpt.engine import faults, outbox, revoke, slots
from celery_ckpt.engine.core import OUT_OF_REACH, Engine, decode_arguments, log, retry_while_unavailable
from celery_ckpt.engine.limits import Turn
from celery_ckpt.engine.outcomes import crash_outcome, encrypt_event, error_outcome, with_member_result
from celery_ckpt.errors import CheckpointError, RunDamaged, RunParked, StoreRefused, UnknownRun, UnreadableValue
from celery_ckpt.limits import Limit
from celery_ckpt.model.boundaries import KEY, BoundaryKey
from celery_ckpt.model.commands import (
    BoundaryRead,
    BoundaryWrite,
    Change,
    Claim,
    Claimed,
    Inputs,
    Outcome,
    PublishConfirm,
)
from celery_ckpt.model.names import clean_text, idempotency_key
from celery_ckpt.model.records import Cost, Event, Snapshot
from celery_ckpt.model.semaphores import requests_of
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.model.transitions import apply_boundary_write
from celery_ckpt.settings import TaskOptions
from celery_ckpt.store.backend import Locked

# A commit cannot record its own duration. It is taken to last as long as the claim, unless it is this much slower.
SLOW_COMMIT = 0.5
# For so long, the store's last answer stands for whether the attempt has its link, and whether its run has halted.
FRESH_ANSWER = 0.02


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


def claim(
    engine: Engine, wanted: Claim, *, limits: Sequence[Limit] = (), revoked: bool = False, leases: float = 0.0
) -> "Attempt | None":
    """Claim a link in the store, which starts an attempt. Return None if the message must be dropped.

    The link is blocked instead if one of its task's `limits` has no room. `revoked` says that the run's id has been
    revoked, which cancels the run first. `StoreRefused` is raised after so many `leases`: at once for a message that
    the store will send again.
    """
    ticket, began, turn = wanted.ticket, time.monotonic(), Turn(engine, limits)
    if not _is_for_this_store(engine, ticket):
        return None
    try:
        if revoked:
            retry_while_unavailable(engine, lambda: revoke.cancel_revoked_run(engine, ticket, wanted.worker))
        if limits and not retry_while_unavailable(engine, lambda: turn.take(wanted), leases=leases):
            log.info("Run %r, link %r waits for a limit, or its message is stale.", ticket.run, ticket.link)
            return None
        claimed = retry_while_unavailable(engine, lambda: _claim_unless_locked(engine, wanted), leases=leases)
    except StoreRefused:
        _hand_back_if_claimed(engine, wanted)
        raise
    except (UnknownRun, RunDamaged) as error:
        log.error("A message is dropped: %s", error)
        return None
    if claimed is None:
        turn.end(has_ended=False)
        log.info(
            "Run %r, link %r: dropped a message that is a copy, stale, cancelled or locked out.",
            ticket.run,
            ticket.link,
        )
        return None
    attempt = Attempt(engine, wanted, claimed, time.monotonic() - began)
    attempt.turn = turn
    attempt.fault_point("after_claim")
    return attempt


def _claim_unless_locked(engine: Engine, wanted: Claim) -> Claimed | None:
    """Claim a link. A message of a locked run is dropped if it can be sent again, or they would fill the pool."""
    if wanted.has_run or engine.publisher.eager:
        return engine.store.claim(wanted)
    try:
        return None if engine.locked.is_set_aside(wanted.ticket.run) else engine.store.claim(wanted)
    except Locked as error:
        engine.locked.set_aside(wanted.ticket.run, error)
        return None


def _hand_back_if_claimed(engine: Engine, wanted: Claim) -> None:
    """Undo a claim that was stored before the read of its inputs was refused. It would count as a crash."""
    event = Event("handed over", wanted.worker, "its inputs could not be read")
    outcome = Outcome(state="QUEUED", event=event, may_have_read_key=False, delay=wanted.lease)
    with suppress(CheckpointError):
        if not wanted.has_run:
            engine.store.complete(wanted.ticket.run, wanted.ticket.link, wanted.token, outcome, engine.settings.grace)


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
        self.inputs = claimed.inputs or Inputs(b"", ())
        self.next_link = claimed.next_link  # one that could be fused to this, with its arguments
        # `load` sets these.
        self.options: TaskOptions
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self.turn = Turn(engine, ())
        self.child_has_failed = False  # its child run has come to rest with no result and no doubt
        self.ended = False  # it has committed, or has found that it lost its lease
        self.outcome: Outcome | None = None  # once it is stored
        self.next_attempt: Attempt | None = None  # at that link, once the commit has claimed it
        self.stored_link = claimed.link  # as the attempt's writes have left it
        self._last_write = claimed.link.writes
        self.work_seconds = 0.0
        self.stored_bytes = 0
        # If this is a list, `publish` leaves its confirms here for the caller to store, and saves a write.
        self.confirms: list[PublishConfirm] | None = None
        self._has_read_key = False
        self._claimed = time.monotonic()
        self._began, self._claim_seconds = self._claimed - claim_seconds, claim_seconds
        self._commit_seconds = 0.0
        self.answer = BoundaryRead(self.run.halted, (self.link.lease.until or 0.0) - claim.lease, claimed.mark)
        self._answered_at = self._claimed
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
        engine, write = self.engine, BoundaryWrite(self.stored_link, self.engine.settings.lease)
        while time.monotonic() - self._held_since > write.lease / 2:
            self._held_since, read = time.monotonic(), None
            with suppress(*OUT_OF_REACH):
                read = retry_while_unavailable(engine, lambda: self.save_boundary(write))
            if read is None:
                log.warning(
                    "Run %r, link %r: this attempt lost its lease before it began.", self.run_id, self.link.name
                )
                return False
        return True

    def next_write_number(self) -> int:
        """Return the number for a new boundary write. Its repeats have the same."""
        self._last_write += 1
        return self._last_write

    def save_boundary(self, write: BoundaryWrite) -> BoundaryRead | None:
        """Store a write from the body. Return None if the attempt has lost its link."""
        read = self._note_answer(self.engine.store.save_boundary(self.run_id, write))
        if read and (read.found or not write.boundary):
            self.stored_link = apply_boundary_write(write)
        return read

    def read_boundary(self, key: BoundaryKey | None = None) -> BoundaryRead | None:
        """Read a boundary, and whether the run has halted. Return None if the attempt has lost its link."""
        return self._note_answer(self.engine.store.read_boundary(self.run_id, self.link.name, self.token, key))

    @property
    def has_fresh_answer(self) -> bool:
        """Whether asking the store again would tell no more than `answer` does.

        In eager mode it might, since the body's own thread can steer the run.
        """
        return time.monotonic() - self._answered_at < FRESH_ANSWER and not self.engine.publisher.eager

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
        outcome = replace(outcome, result=result, event=event, cost=cost, may_have_read_key=self._has_read_key)
        outcome = with_member_result(engine, self.stored_link, outcome, child_has_failed=self.child_has_failed)
        try:
            change = retry_while_unavailable(engine, lambda: self._store_outcome(outcome, next_claim))
        except UnknownRun as error:
            log.error("The store has lost a running link's run: %s", error)
            change = None
        except (StoreRefused, RunDamaged) as error:
            self._give_up(error)
            return None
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
        self.turn.end(has_ended=True)
        confirms = outbox.publish(engine, change.messages)
        self.fault_point("after_publish")
        self._leave_places(change)
        # A plain task's message is never sent again once it is confirmed, so that cannot wait.
        if self.confirms is not None and all(one.link.plan.kind == "checkpointed" for one in change.messages):
            self.confirms, confirms = confirms, []
        outbox.confirm_sent(engine, confirms)
        outbox.send_notices(engine, self.run_id, change.notices, in_pool=in_task)
        with suppress(CheckpointError):  # it is not worth waiting for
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
        self._began = time.monotonic()
        if not (self.has_fresh_answer or self._may_go_on()):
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
        generation = 0
        if self.run.redos:
            key = (self.link.name, KEY)
            found = retry_while_unavailable(self.engine, lambda: self.engine.store.boundaries(self.run_id, [key]))
            generation = found[key].generation if found else 0
        return idempotency_key(self.engine.settings.namespace, self.run_id, self.link.name, None, generation)

    def now(self) -> float:
        """Return the store's time, worked out from its last answer with no round trip."""
        return self.answer.now + time.monotonic() - self._answered_at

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

    def _leave_places(self, change: Change) -> None:
        """Free the places of the link's members in this run, unless they go on."""
        going_on = {request[:2] for message in change.messages for request in message.requests}
        for rule, entry, _ in requests_of(self.run, self.link):
            if entry.link and (rule, entry) not in going_on:
                with outbox.leaving_to_a_sweeper(self.run_id):
                    outbox.pass_on(self.engine, slots.release(self.engine, rule.key, entry.owner))

    def _may_go_on(self) -> bool:
        """Ask the store whether the attempt still has its link, and hand the link back if its run has halted."""
        read = None
        with suppress(*OUT_OF_REACH):
            read = retry_while_unavailable(self.engine, self.read_boundary)
        if read is None:
            log.warning("Run %r, link %r: this attempt lost its lease before it began.", self.run_id, self.link.name)
        elif read.halted:
            self.hand_back("stopped", "the run was cancelled or has ended")
        return read is not None and not read.halted

    def _note_answer(self, read: BoundaryRead | None) -> BoundaryRead | None:
        if read:
            self.answer, self._answered_at = replace(read, found={}), time.monotonic()
        return read

    def _store_outcome(self, outcome: Outcome, next_claim: Claim | None) -> Change | None:
        began, seen = time.monotonic(), Snapshot(self.run, (self.stored_link,), self.now())
        change = self.engine.store.complete(
            self.run_id,
            self.link.name,
            self.token,
            outcome,
            self.engine.settings.grace,
            seen=seen,
            next_claim=next_claim,
        )
        if change and change.claimed and next_claim:
            self.next_attempt = Attempt(self.engine, next_claim, change.claimed, time.monotonic() - began)
        return change

    def _give_up(self, error: CheckpointError) -> None:
        """End an attempt whose outcome the store will not take, as a crash. If that fails too, the lease lapses."""
        self.ended = True
        log.error(
            "Run %r, link %r: its outcome cannot be stored, so this attempt counts as crashed. %s",
            *(self.run_id, self.link.name, error),
        )
        with suppress(CheckpointError):
            self._store_outcome(crash_outcome(self.run_id, self.stored_link, f"its commit was refused: {error}"), None)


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

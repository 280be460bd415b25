"""One attempt at a link, from its claim to its one recorded outcome."""

import time
import uuid
from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

from celery_ckpt.engine import faults, outbox, revoking
from celery_ckpt.engine.core import Engine, arguments, log
from celery_ckpt.engine.outcomes import with_error
from celery_ckpt.errors import RunParked, StoreUnavailable, UnknownRun, UnreadableValue
from celery_ckpt.model.names import idempotency_key, note
from celery_ckpt.model.requests import Claim, Claimed, Outcome
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.settings import TaskOptions

T = TypeVar("T")


class Attempt:
    def __init__(self, engine: Engine, run_id: str, token: str, claimed: Claimed) -> None:
        self.engine = engine
        self.run_id = run_id
        self.link = claimed.link
        self.inputs = claimed.inputs
        self.key = idempotency_key(engine.settings.namespace, run_id, self.link.name)
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self.ended = False
        self.token = token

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
            has_run=has_run,
        )
        claimed = _claim(engine, claim, revoked)
        if claimed is None:
            return None
        attempt = cls(engine, ticket.run, claim.token, claimed)
        attempt.reach("after_claim")
        if has_run:
            return attempt
        try:
            attempt.args, attempt.kwargs = arguments(engine.codec, claimed.inputs)
        except UnreadableValue as error:
            attempt.park_unreadable(error)
            return None
        return attempt

    def reach(self, point: faults.Point) -> None:
        faults.reach(point, self.run_id, self.link.name)

    def park_unreadable(self, error: UnreadableValue) -> None:
        parked = RunParked(
            f"An input cannot be read: {error} Then resume the run.", run_id=self.run_id, link=self.link.name
        )
        log.error("%s", parked)
        self.finish(with_error("PARKED", "parked", self.link, parked, parked_by="unreadable"))

    def finish(self, outcome: Outcome) -> bool:
        """Record the outcome and send what follows. False if the lease was lost, and nothing was recorded."""
        engine, name = self.engine, self.link.name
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
        self.reach("after_commit")
        receipts = outbox.publish(engine, change.dispatches)
        self.reach("after_publish")
        outbox.settle(engine, change, receipts, in_pool=True)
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


def until_answered(
    engine: Engine, operation: Callable[[], T], interrupted: Callable[[Exception], None] | None = None
) -> T:
    """Outlast a store outage. Giving up on a write would mean running the body again."""
    for tries in count():
        try:
            if tries:
                time.sleep(min(0.05 * 2 ** min(tries, 10), engine.settings.beat))
            return operation()
        except StoreUnavailable as error:
            if tries % 30 == 0:
                log.warning("Waiting for the store: %s", error)
        except engine.courier.interruptions as error:
            if interrupted:
                interrupted(error)
    raise AssertionError("count() has no end")

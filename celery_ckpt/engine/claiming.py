"""Asks the store for a link, on the strength of a ticket."""

import uuid

from celery_ckpt.engine import revoking
from celery_ckpt.engine.core import Engine, log
from celery_ckpt.engine.patience import retry_while_unavailable
from celery_ckpt.errors import UnknownRun
from celery_ckpt.model.commands import Claim, Claimed
from celery_ckpt.model.names import clean_text
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.settings import TaskOptions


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
            retry_while_unavailable(engine, lambda: revoking.cancel_revoked_run(engine, ticket, claim.worker))
        claimed = retry_while_unavailable(engine, lambda: engine.store.claim(claim))
    except UnknownRun as error:
        log.error("A message is dropped: %s", error)
        return None
    if claimed is None:
        log.info("Run %r, link %r: dropped a message that is a copy, stale or cancelled.", ticket.run, ticket.link)
    return claimed

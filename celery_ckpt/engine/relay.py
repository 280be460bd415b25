"""Starts a run if and only if a transaction of the app's commits: the transactional outbox pattern.

The sender writes a pending run in that transaction. Whoever then finds the row committed stores the run: the sender's
own hook, a worker, or a process that asks for the run. The row is deleted after that, and a repeat is safe.
"""

import math
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from functools import partial

from celery_ckpt.engine.core import Engine, log
from celery_ckpt.engine.submit import has_been_sent, refuse_other_plan, submit
from celery_ckpt.errors import RunConflict, RunPruned, StoreUnavailable, UnknownRun
from celery_ckpt.model.commands import Submission
from celery_ckpt.model.names import namespace_key, run_key
from celery_ckpt.model.pending import AppTransaction, PendingRow, PendingRun, PendingTable
from celery_ckpt.payload.failures import Failure
from celery_ckpt.settings import IN_MEMORY

# Of the rows that name one run.
_MAX_REPEATS = 1000


def write_pending(
    engine: Engine, transaction: AppTransaction, submission: Submission, *, resume: bool, compare: bool
) -> None:
    """Write a run in the caller's transaction, and have it stored right after the commit."""
    now = time.time()
    row_id = f"{round(now * 1e6):014x}{uuid.uuid4().hex[-16:]}"
    # History keeps the row's id, which tells whoever comes second that the row has had its effect.
    event = replace(submission.event, detail=f"within {transaction.name!r}, as {row_id}")
    submission = replace(submission, event=event, context=engine.publisher.sender_context(submission))
    pending = PendingRun(submission=submission, resume=resume, compare=compare, written_at=now)
    row = PendingRow(row_id, namespace_of(engine), _key_of(engine, submission.run_id), pending.encode())
    transaction.add(row, partial(_after_commit, engine, submission.run_id, row_id))


def refuse_taken_id(engine: Engine, submission: Submission) -> None:
    """Raise if the id is another run's, while the caller can still roll back. A store that is down refuses nothing."""
    try:
        with suppress(StoreUnavailable):
            engine.breaker.call(partial(refuse_other_plan, engine, submission))
    except RunPruned:
        raise
    except UnknownRun:
        pass


def relay(engine: Engine, row: PendingRow) -> None:
    """Store a committed row's run and send its first links, unless that has been done. The row can then be deleted."""
    pending = PendingRun.decode(row.data)
    # It may have been stored before, and have paid, in a store that has since gone back.
    since = min(pending.written_at, engine.store.backend.now(), pending.submission.trusted_since or math.inf)
    # It is `named`, so that a row which outlives its run meets a tombstone.
    submission = replace(pending.submission, named=True, trusted_since=since)
    try:
        submit(engine, submission, resume=pending.resume, compare=pending.compare)
    except (RunConflict, RunPruned):
        if not has_had_its_effect(engine, pending):
            raise


def has_had_its_effect(engine: Engine, pending: PendingRun) -> bool:
    """Return whether the run that has a row's id is known to be that row's, though it may be replanned or pruned."""
    submission = pending.submission
    if not (submission.named and pending.compare):  # no other work has that id
        return True
    run = engine.store.run_record(submission.run_id)
    if run.pruned:  # its history has gone, and its root is left
        return run.root_id == submission.root_id == submission.plan.links[0].task_id
    return has_been_sent(engine, submission)


def rows_of(engine: Engine, table: PendingTable, run_id: str) -> list[PendingRow]:
    """Return the committed rows of one run, the earliest first."""
    return table.rows(namespace_of(engine), _MAX_REPEATS, run=_key_of(engine, run_id))


def namespace_of(engine: Engine) -> str:
    """Return the `namespace` of an engine's rows. A store in memory has its own, so it trades none with workers."""
    is_private = engine.settings.store_url == IN_MEMORY
    return namespace_key(engine.settings.namespace, *([engine.store.identity()] if is_private else []))


def _key_of(engine: Engine, run_id: str) -> str:
    return run_key(engine.settings.namespace, run_id)


def _after_commit(engine: Engine, run_id: str, row_id: str, table: PendingTable) -> None:
    """Relay a row if it has committed. An error is only logged, lest the caller think that the commit failed."""
    try:
        # A savepoint may have taken it back, and PostgreSQL answers the commit of a failed transaction by rolling back.
        for row in rows_of(engine, table, run_id):
            if row.id == row_id:
                engine.breaker.call(partial(relay, engine, row))
                table.delete([row.id])
    except Exception as error:
        why = engine.codec.for_log(Failure.of(error).summary)
        log.warning("Run %r stays in the database %r, for a worker to see to: %s", run_id, table.name, why)

"""Runs `atomic` blocks: writes to the app's database that commit together with their own record."""

import time
from collections.abc import Callable
from dataclasses import replace

from celery_ckpt.boundaries.effect import save_refusals
from celery_ckpt.boundaries.journal import Journal
from celery_ckpt.boundaries.parks import park_changed, park_unless_safe_to_start
from celery_ckpt.engine.core import log
from celery_ckpt.model.boundaries import AppDatabase, AtomicRecord, Boundary, HookFailed
from celery_ckpt.model.names import run_key


def run_atomic(
    journal: Journal, name: str, work: Callable[[object], bytes], digest: str, database: AppDatabase
) -> bytes:
    """Commit a block unless it has committed before, and return its encoded result.

    `work` takes the connection, and returns the encoded value to keep.
    """
    with journal.boundary(name, "atomic") as (stored, _):
        if stored is None or stored.state != "done":
            stored = _commit_once(journal, name, stored, work, digest, database)
        if stored.digest != digest:
            park_changed(journal, name)
        return stored.data or b""


def _commit_once(
    journal: Journal,
    name: str,
    stored: Boundary | None,
    work: Callable[[object], bytes],
    digest: str,
    database: AppDatabase,
) -> Boundary:
    inherited = stored is not None and stored.state == "open"
    if stored and inherited and stored.database != database.label:
        log.warning("Run %r, link %r: %r was begun on %s.", journal.attempt.run_id, journal.link, name, stored.database)
    park_unless_safe_to_start(journal, name)
    save_refusals(journal)
    database.prepare(eager=journal.engine.publisher.eager)
    generation = stored.generation if stored else 0
    while True:
        intent = Boundary(
            link=journal.link,
            name=name,
            kind="atomic",
            state="open",
            digest=digest,
            generation=generation,
            database=database.label,
        )
        intent = journal.write(intent, atomic_in_doubt=journal.doubt == name).found[intent.key]
        record = _try_transaction(journal, intent, work, digest, database, inherited)
        if not record.is_tombstone:
            break
        # An operator made sure that nothing commits under this key. If they skipped us, the next write is refused.
        generation += 1
    journal.fault_point("after_work", name)
    if record.result is None:
        journal.park(
            "doubt",
            f"The function of {name!r} committed its own transaction, so part of it may be done. Check its rows, "
            f"then call resolve({journal.link!r}, {name!r}, happened=True, value=...).",
        )
    # An inherited intent's block may be the one that committed.
    began_at = stored.at if stored and inherited else intent.at
    done = replace(intent, state="done", began_at=began_at, digest=record.digest, data=record.result)
    journal.write(done, is_progress=True)
    return done


def _try_transaction(
    journal: Journal,
    intent: Boundary,
    work: Callable[[object], bytes],
    digest: str,
    database: AppDatabase,
    inherited: bool,
) -> AtomicRecord:
    """Run the block's transaction, and return the record under its key: this attempt's, or an earlier one."""
    key = journal.key(intent.name, intent.generation)
    record = AtomicRecord(key, run_key(journal.engine.settings.namespace, journal.attempt.run_id), digest)
    entered = committing = False
    began = time.monotonic()
    try:
        if inherited:
            database.evict(key)
        with database.transaction(record) as (connection, keep):
            entered = True
            # The key is ours. It may be so only because the run was pruned while this process was frozen.
            journal.read_boundary()
            record = replace(record, result=work(connection))
            keep(record)
            journal.fault_point("in_transaction", intent.name)
            committing = True
    except HookFailed as failed:
        journal.write(replace(intent, state="done", began_at=intent.at, data=record.result), is_progress=True)
        raise failed.args[0] from None
    except Exception as error:
        timed_out = time.monotonic() - began >= journal.engine.settings.lease and database.lost_connection(error)
        # The key was taken, or the reply to the commit was lost, or the block failed. The table says which.
        try:
            found = database.find(key)
        except Exception:
            # A store that went back may have lost the attempt that took the key.
            if inherited or committing or (not entered and journal.read_boundary().mark.covers(journal.attempt.run)):
                journal.write(intent, atomic_in_doubt=True)
            raise error from None
        if found is None:
            if committing and database.lost_connection(error):  # the commit may still land
                journal.write(intent, atomic_in_doubt=True)
            elif not (inherited or committing):
                journal.write(replace(intent, state="void"))
            elif entered and journal.doubt:  # the key was free, so the earlier commit did not land
                journal.write(intent)
            if timed_out:
                # By our own limit, as when the process was frozen. The task's code has no reason to expect that.
                journal.crash(f"the transaction of {intent.name!r} was ended, as when it is idle for ckpt_lease")
            raise
        if entered:
            log.warning("Run %r: %r has its record, despite: %s", journal.attempt.run_id, intent.name, type(error))
        return found
    return record

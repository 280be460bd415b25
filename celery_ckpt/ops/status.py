"""Turns the store's records into the views that users get, and words the reason for a run's state."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone

from celery_ckpt.adapter.result import cause_of_undo, stopped_link
from celery_ckpt.engine.core import Engine
from celery_ckpt.engine.outcomes import has_lost_result
from celery_ckpt.errors import CheckpointError, UnreadableValue
from celery_ckpt.model.graph import counted_links, tasks_of
from celery_ckpt.model.names import idempotency_key
from celery_ckpt.model.records import CHECKS, CHILD, Event, Link, Progress, RunRecord, Snapshot, progress_of
from celery_ckpt.model.tags import decode_tags
from celery_ckpt.ops.views import Awaited, Doubt, HistoryEntry, LinkStatus, RunProgress, RunStatus, RunSummary
from celery_ckpt.payload.failures import Failure


def status_of(engine: Engine, snapshot: Snapshot) -> RunStatus:
    """Return the status of a run and of each of its links."""
    run = snapshot.run
    return RunStatus(
        id=run.id,
        state=run.state,
        reason=reason_of(engine, snapshot),
        revision=run.revision,
        created_at=time_of(run.created_at),
        updated_at=time_of(run.updated_at),
        cancelled=run.cancelled,
        links=tuple(link_status(engine, snapshot, link) for link in tasks_of(snapshot.links)),
        parent_run=run.parent_run,
        exclusive=run.exclusive,
        deadline=_optional_time(run.deadline),
        overdue=run.is_overdue(snapshot.now),
        undoing=run.undo is not None,
        tolerated=run.tolerated,
        tags=decode_tags(run.tags),
    )


def summary_of(run: RunRecord, error: str | None = None) -> RunSummary:
    """Return a run as one row of a listing."""
    return RunSummary(
        id=run.id,
        state=run.state,
        committed=run.tally["SUCCESS"],
        links=run.counted_links,
        tolerated=run.tolerated,
        overdue=run.overdue,
        tags=decode_tags(run.tags),
        link_states={state: count for state, count in run.tally.items() if count},
        revision=run.revision,
        cancelled=run.cancelled,
        lone=run.delivery is not None,
        cursor=cursor_of(run),
        damaged=run.damage is not None,
        undoing=run.undo is not None,
        error=error,
        created_at=time_of(run.created_at),
        updated_at=time_of(run.updated_at),
    )


def run_progress(run: RunRecord, running: Mapping[str, Progress | None]) -> RunProgress:
    """Return a run's counts of links."""
    return RunProgress(
        state=run.state,
        done=run.tally["SUCCESS"],
        failed=run.tally["FAILURE"] + run.tolerated,
        waiting=run.tally["WAITING"],
        parked=run.tally["PARKED"],
        total=run.counted_links,
        running=dict(sorted(running.items())),
    )


def cursor_of(run: RunRecord) -> str:
    """Return the cursor that lists the runs after this one."""
    return f"{run.created_at!r}:{run.id.encode().hex()}"


def entry_of(engine: Engine, event: Event) -> HistoryEntry:
    """Return an event as a line of history."""
    return HistoryEntry(
        action=event.action,
        link=event.link,
        attempt=event.attempt,
        who=event.who,
        when=time_of(event.at),
        why=event.why or (Failure.decode(event.error, engine.codec).summary if event.error else None),
        detail=event.detail,
    )


def link_status(engine: Engine, snapshot: Snapshot, link: Link) -> LinkStatus:
    """Return the status of one of a snapshot's links."""
    failure = None if link.error is None else Failure.decode(link.error, engine.codec)
    return LinkStatus(
        name=link.name,
        task=link.plan.task,
        task_id=link.task_id,
        state=link.state,
        attempts=link.attempts,
        retries=link.retries,
        crashes=link.crashes,
        skipped=link.skipped,
        error=failure.summary if failure else None,
        traceback=(failure.traceback or None) if failure else None,
        worker=link.worker,
        progress=progress_of(link.done, link.total),
        heartbeat_age=link.lease.until and max(0.0, snapshot.now + engine.settings.lease - link.lease.until),
        parked_by=link.parked_by,
        size=link.cost.stored_bytes,
        result_digest=link.result.transient,
        doubt=_doubt(engine, snapshot, link),
        awaits=_awaited(engine, snapshot, link),
        result_lost=has_lost_result(engine, link),
        tolerated=link.is_tolerated,
        bypassed=link.is_bypassed,
        blocked_by=None if link.blocked_by == CHILD else link.blocked_by,
        child_run=link.plan.child,
        undoes=link.plan.undoes,
        queued_at=_optional_time(link.queued_at),
        due_at=_optional_time(link.due_at),
        started_at=_optional_time(link.started_at),
        finished_at=_optional_time(link.finished_at),
    )


def _doubt(engine: Engine, snapshot: Snapshot, link: Link) -> Doubt | None:
    # A running link's call is only in flight.
    intent = snapshot.boundaries.get((link.name, link.doubt or "")) if link.state != "STARTED" else None
    if intent is None:
        return None
    key = idempotency_key(engine.settings.namespace, snapshot.run.id, link.name, intent.name, intent.generation)
    return Doubt(intent.name, key, time_of(intent.at))


def _awaited(engine: Engine, snapshot: Snapshot, link: Link) -> Awaited | None:
    wait = snapshot.boundaries.get((link.name, link.awaits or ""))
    # Redis reads it after the link, by when it may have ended and hold the signal's value.
    if wait is None or (wait.kind, wait.state) != ("wait", "open"):
        return None
    with suppress(UnreadableValue):
        return Awaited(*engine.codec.for_display.decode(wait.data or b""))
    return Awaited(wait.name, "(cannot be read here)")


def reason_of(engine: Engine, snapshot: Snapshot) -> str | None:
    """Say why a run is in its state, and name any effect that is in doubt."""
    reason = _state_reason(engine, snapshot)
    if snapshot.run.cancelled and snapshot.run.state in ("STARTED", "PARKED"):
        reason = f"it is cancelled; {reason}"
    if snapshot.run.undo is not None and snapshot.run.state != "UNDONE":
        reason = f"it is being undone{cause_of_undo(engine.codec, snapshot)}; {reason}"
    if snapshot.run.is_overdue(snapshot.now) and not snapshot.run.has_ended:
        reason = f"it is overdue; {reason}"
    if snapshot.run.state in ("STARTED", "WAITING") and (
        stopped := [link for link in counted_links(snapshot) if link.state in ("PARKED", "FAILURE")]
    ):
        reason = f"{reason}; link {stopped[0].name!r} is {stopped[0].state}"
    for link in snapshot.links:
        if (doubt := _doubt(engine, snapshot, link)) and doubt.key not in (reason or ""):
            warning = f"the effect {doubt.effect!r} of link {link.name!r}, with the key {doubt.key}, is in doubt"
            return f"{reason}; {warning}" if reason else warning
    return reason


def _state_reason(engine: Engine, snapshot: Snapshot) -> str | None:
    run, link = snapshot.run, stopped_link(snapshot)
    if run.state == "SUCCESS":
        tolerated = f"{run.tolerated:,} failed link{'s were' if run.tolerated > 1 else ' was'} tolerated"
        return f"link {run.ended_by!r} ended the chain early" if run.ended_by else tolerated if run.tolerated else None
    if run.state == "UNDONE":
        return f"it was undone{cause_of_undo(engine.codec, snapshot)}"
    if run.state == "REVOKED":
        return "cancelled at its deadline" if run.on_deadline == "cancelled" else "cancelled"
    if link is None:
        return next(
            (_queued_reason(engine, link, snapshot.now) for link in snapshot.links if link.state == "QUEUED"), None
        )
    if link.state == "STARTED" and link.revisit == "check":
        return f"the inputs of link {link.name!r} are being checked on {link.worker}"
    if link.state == "STARTED":
        return f"link {link.name!r} is running on {link.worker}"
    if link.state == "WAITING" and run.has_children and (reason := _child_reason(engine, snapshot)):
        return reason
    if link.state == "WAITING":
        return _waiting_reason(link, _awaited(engine, snapshot, link))
    if link.state == "IGNORED":
        return f"link {link.name!r} raised Ignore"
    failure = Failure.decode(link.error, engine.codec)
    return (
        failure.message.removeprefix(f"run {run.id!r}, ")
        if link.state == "PARKED"
        else f"link {link.name!r} failed: {failure.summary}"
    )


def _child_reason(engine: Engine, snapshot: Snapshot) -> str | None:
    """Say what a child run is doing, of those that links wait for: one that is parked, or else the first."""
    waiting = {link.plan.child or "": link for link in snapshot.links if link.blocked_by == CHILD}
    children = engine.store.backend.records(waiting)
    for child in sorted(children, key=lambda child: (not child.tally["PARKED"], not child.has_children))[:1]:
        state = f"link {waiting[child.id].name!r} waits for its child run {child.id!r}, which is {child.state}"
        with suppress(CheckpointError):
            reason = reason_of(engine, engine.store.read(child.id))
            return f"{state}: {reason}" if reason else state
        return state
    return None


def _waiting_reason(link: Link, awaited: Awaited | None) -> str:
    if link.blocked_by:
        return f"link {link.name!r} waits for {'its child run' if link.blocked_by == CHILD else link.blocked_by}"
    if link.needs:
        return f"link {link.name!r} waits for " + (
            "its run's inputs to be checked" if link.needs == CHECKS else f"{link.needs!r} to be renewed"
        )
    until = "" if link.due_at is None else f" until {time_of(link.due_at).isoformat(timespec='seconds')}"
    if awaited is None:
        return f"link {link.name!r} sleeps at {link.awaits!r}{until}"
    subject = "" if awaited.subject is None else f" about {awaited.subject!r}"
    return f"link {link.name!r} waits for the signal {awaited.signal!r}{subject}{until}"


def _queued_reason(engine: Engine, link: Link, now: float) -> str:
    if link.due_at is not None and link.due_at > now:
        return f"link {link.name!r} is due at {time_of(link.due_at).isoformat(timespec='seconds')}"
    if link.outbox.send_failures:
        return f"link {link.name!r} could not be sent: {Failure.decode(link.error, engine.codec).summary}"
    if link.is_sent_plain:
        return f"link {link.name!r} was sent, and may be running as a plain task. If it was lost, rerun it"
    return f"link {link.name!r} waits for a worker"


def time_of(at: float) -> datetime:
    """Convert the store's seconds to a datetime in UTC."""
    return datetime.fromtimestamp(at, timezone.utc)


def _optional_time(at: float | None) -> datetime | None:
    return None if at is None else time_of(at)

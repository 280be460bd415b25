"""The frozen records that a `Run` hands out."""

from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from celery_ckpt.bridge.conclusion import culprit
from celery_ckpt.model.graph import tasks_of
from celery_ckpt.model.records import Event, Link, RunRecord, Snapshot
from celery_ckpt.model.states import LinkState, RunState
from celery_ckpt.payload.failures import Failure


@dataclass(frozen=True, kw_only=True)
class LinkStatus:
    name: str
    task: str
    task_id: str
    state: LinkState
    attempts: int
    retries: int
    crashes: int
    skipped: bool
    error: str | None
    traceback: str | None
    worker: str | None
    queued_at: datetime | None
    due_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    progress: Any = None


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    id: str
    state: RunState
    reason: str | None
    revision: int
    created_at: datetime
    updated_at: datetime
    links: tuple[LinkStatus, ...]


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    id: str
    state: RunState
    committed: int
    links: int
    updated_at: datetime


@dataclass(frozen=True, kw_only=True)
class HistoryEntry:
    action: str
    link: str | None
    attempt: int | None
    who: str
    when: datetime
    why: str | None


@dataclass(frozen=True)
class ActionResult:
    changed: bool
    reuses: tuple[str, ...]
    runs: tuple[str, ...]


def status_of(seen: Snapshot) -> RunStatus:
    run = seen.run
    return RunStatus(
        id=run.id,
        state=run.state,
        reason=_reason(seen),
        revision=run.revision,
        created_at=_time(run.created_at),
        updated_at=_time(run.updated_at),
        links=tuple(map(_link_status, tasks_of(seen.links))),
    )


def summary_of(run: RunRecord) -> RunSummary:
    return RunSummary(
        id=run.id,
        state=run.state,
        committed=run.tally["SUCCESS"],
        links=sum(run.tally.values()),
        updated_at=_time(run.updated_at),
    )


def entry_of(event: Event) -> HistoryEntry:
    return HistoryEntry(
        action=event.action,
        link=event.link,
        attempt=event.attempt,
        who=event.who,
        when=_time(event.at),
        why=event.why,
    )


def _link_status(link: Link) -> LinkStatus:
    failure = None if link.error is None else Failure.decode(link.error)
    times = {name: getattr(link, name) for name in ("queued_at", "due_at", "started_at", "finished_at")}
    return LinkStatus(
        name=link.name,
        task=link.task,
        task_id=link.task_id,
        state=link.state,
        attempts=link.attempts,
        retries=link.retries,
        crashes=link.crashes,
        skipped=link.skipped,
        error=failure.summary if failure else None,
        traceback=(failure.traceback or None) if failure else None,
        worker=link.worker,
        **{name: None if at is None else _time(at) for name, at in times.items()},
    )


def _reason(seen: Snapshot) -> str | None:
    run, link = seen.run, culprit(seen)
    if run.state == "SUCCESS":
        return run.ended_by and f"link {run.ended_by!r} ended the chain early"
    if run.state == "REVOKED":
        return "cancelled"
    if link is None:
        return next((_awaits(link, seen.now) for link in seen.links if link.state == "QUEUED"), None)
    if link.state == "STARTED":
        return f"link {link.name!r} is running on {link.worker}" + ("; cancelled" if run.cancelled else "")
    if link.state == "IGNORED":
        return f"link {link.name!r} raised Ignore"
    failure = Failure.decode(link.error or b"")
    return failure.message if link.state == "PARKED" else f"link {link.name!r} failed: {failure.summary}"


def _awaits(link: Link, now: float) -> str:
    if link.due_at is not None and link.due_at > now:
        return f"link {link.name!r} is due at {_time(link.due_at).isoformat(timespec='seconds')}"
    if link.send_failures:
        return f"link {link.name!r} could not be sent: {Failure.decode(link.error or b'').summary}"
    if link.kind != "checkpointed" and link.sends:
        return f"link {link.name!r} was sent, and may be running as a plain task. If it was lost, rerun it"
    return f"link {link.name!r} waits for a worker"


def _time(at: float) -> datetime:
    return datetime.fromtimestamp(at, timezone.utc)

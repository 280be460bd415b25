"""Defines the frozen records that a `Run` hands out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from celery_ckpt.model.records import ParkCause, Progress
from celery_ckpt.model.states import LinkState, RunState


@dataclass(frozen=True)
class Doubt:
    """An effect or atomic block that may or may not have happened. Ask its receiver for `key`."""

    effect: str
    key: str
    since: datetime


@dataclass(frozen=True)
class Awaited:
    """The signal that a link waits for."""

    signal: str
    subject: Any
    expects: str | None = None  # the name of the type that `wait_for` was given


@dataclass(frozen=True, kw_only=True)
class LinkStatus:
    """One link of a run: its state, attempts, error and times."""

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
    progress: Progress | None
    heartbeat_age: float | None  # seconds, while it runs
    parked_by: ParkCause | None
    size: int  # bytes written for its results and boundaries
    result_digest: str | None  # under ckpt_keep_result=False
    doubt: Doubt | None
    awaits: Awaited | None
    result_lost: bool  # it has done its work, and failed only because its result could not be stored
    tolerated: bool = False  # it has failed or raised `Ignore`, and the run has gone on
    bypassed: bool = False  # it will not run, because its member has ended before it
    blocked_by: str | None = None  # the limit, place or exclusive text that it waits for
    child_run: str | None = None
    undoes: str | None = None  # the link that it reverses


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    """A run and its links at one moment. `reason` says why it is in its state."""

    id: str
    state: RunState
    reason: str | None
    revision: int
    cancelled: bool  # it may show as another state, while a link runs or is parked
    created_at: datetime
    updated_at: datetime
    links: tuple[LinkStatus, ...]
    parent_run: str | None = None  # the run from whose link it was sent
    exclusive: str | None = None
    deadline: datetime | None = None
    overdue: bool = False  # it had not ended by its deadline
    undoing: bool = False  # its undo has begun, or has ended
    tolerated: int = 0  # links
    tags: Mapping[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """A run in a listing: `committed` of its `links` are done."""

    id: str
    state: RunState
    committed: int
    links: int
    link_states: Mapping[LinkState, int]
    revision: int
    created_at: datetime
    updated_at: datetime
    cancelled: bool
    lone: bool
    cursor: str  # lists the runs after this one
    damaged: bool = False  # its record cannot be read, so only its id, state and age are known
    tolerated: int = 0
    overdue: bool = False
    tags: Mapping[str, str] = field(default_factory=dict)
    undoing: bool = False
    error: str | None = None  # of its first failed or parked link


@dataclass(frozen=True, kw_only=True)
class HistoryEntry:
    """One line of a run's history: an attempt's start or end, or an operator's action."""

    action: str
    link: str | None
    attempt: int | None
    who: str
    when: datetime
    why: str | None
    detail: str | None


@dataclass(frozen=True)
class ActionResult:
    """What an action did or would do: whether it `changed` the run, and which links it `reuses` and `runs`."""

    changed: bool
    reuses: tuple[str, ...]
    runs: tuple[str, ...]


@dataclass(frozen=True)
class SignalResult(ActionResult):
    """What a signal did or would do. It is `delivered_to` no link if it is only kept, or is a repeat."""

    delivered_to: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class RunProgress:
    """How many of a run's `total` links are done, have failed, wait, or are parked."""

    state: RunState
    done: int
    failed: int  # with those that were tolerated
    waiting: int
    parked: int
    total: int
    running: Mapping[str, Progress | None]  # by link, what it last reported

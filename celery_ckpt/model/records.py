"""What a store keeps. Times are seconds since 1970 on the store's clock, and bytes are opaque to it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from celery_ckpt.model.states import LinkState, RunState

# A link's large values: its arguments as submitted, its arguments as `retry()` changed them, its result.
ValueKind = Literal["call", "retry", "result"]
ParkCause = Literal["crash", "unreadable", "unsendable"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Link:
    """One node of a run's graph."""

    # The plan, fixed at submission.
    name: str
    task: str
    after: tuple[str, ...] = ()
    successors: tuple[str, ...] = ()
    immutable: bool = False  # it does not receive the results of `after`
    options: bytes = b""
    delay: float = 0.0
    not_before: float | None = None

    # Progress.
    state: LinkState = "PENDING"
    blockers: int = 0  # links in `after` that have not committed
    epoch: int = 0  # grows each time it is queued, which makes older messages stale
    task_id: str = ""
    attempts: int = 0
    retries: int = 0
    crashes: int = 0
    retry_options: bytes | None = None
    error: bytes | None = None
    parked_by: ParkCause | None = None
    skipped: bool = False
    queued_at: float | None = None
    due_at: float | None = None
    started_at: float | None = None
    finished_at: float | None = None
    worker: str | None = None

    # The lease, while it is STARTED. The crash policy is here because a sweeper may not know the task.
    token: str | None = None  # fences the attempt's writes
    holder: str | None = None  # what the worker's main process renews it by
    lease_until: float | None = None
    crash_limit: int = 0
    park_on_crash: bool = False

    # The outbox, while it is QUEUED: `send_at`, or else the next two. A cancelled run's may have none.
    send_at: float | None = None  # no message is known to be in the broker; publish one then
    sent_at: float | None = None
    resend_at: float | None = None  # the message may count as lost from then on
    sends: int = 0
    send_failures: int = 0
    lane: str | None = None  # where its message went


@dataclass(frozen=True, slots=True, kw_only=True)
class RunRecord:
    id: str
    state: RunState
    tally: Mapping[LinkState, int]
    revision: int
    state_revision: int  # the revision that last changed `state`
    cancelled: bool
    last_link: str
    ended_by: str | None  # a link that ended the run early, in success
    root_id: str
    reply_to: str | None  # None where no result backend is to hear the outcome
    announce_at: float | None  # the result backend is behind; a sweeper tells it then
    created_at: float
    updated_at: float


@dataclass(frozen=True, slots=True)
class Event:
    """A line of history. The store fills in `at` and, for an attempt, `link` and `attempt`."""

    action: str
    who: str
    why: str | None = None
    link: str | None = None
    attempt: int | None = None
    error: bytes | None = None
    at: float = 0.0


@dataclass(frozen=True, slots=True)
class Snapshot:
    run: RunRecord
    links: tuple[Link, ...]  # in reading order, which puts each link after its predecessors
    now: float


@dataclass(frozen=True, slots=True)
class Lane:
    """One queue at one priority: a broker hands out its messages in the order that they were sent."""

    name: str
    mark: float = 0.0  # the stamp of the latest message that a worker received
    probes: int = 0  # probes sent since then
    probe_at: float = 0.0

"""What a store keeps. Times are seconds since 1970 on the store's clock, and bytes are opaque to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from celery_ckpt.model.boundaries import Boundary, BoundaryKey
from celery_ckpt.model.formats import FORMAT
from celery_ckpt.model.states import LIVE_STATES, LinkState, RunState

# A link's large values: its arguments as submitted, its arguments as `retry()` changed them,
# or as it changed only its keywords, so that the results before it still come from the store; and its result.
# A continuation, the stock canvas around a submission, is kept the same way under an id of its own.
# A link's members are all that its replacements have ever had, and are kept from the first rewind that drops some.
ValueKind = Literal["call", "retry", "retry keywords", "result", "continuation", "members"]
# A join is no task: it commits when all that it comes after have, and stands for the list of their results.
# A plain task holds no lease and reports through a callback. One known only by name may be either.
LinkKind = Literal["checkpointed", "plain", "by name", "join"]
NoticeKind = Literal["state", "callbacks", "errbacks", "shared errbacks", "success", "stop"]
ParkCause = Literal[
    "crash", "unreadable", "unsendable", "doubt", "changed", "inputs", "unmatched", "missing", "restored"
]
Revisit = Literal["check", "renew"]
# What a link `needs` while the run's inputs are being checked.
CHECKS = "#checks"
# Which period a finished run is kept for: the setting for runs, the one for lone tasks, or its own.
Shelf = Literal["run", "task", "own"]
Listing = RunState | Literal["PRUNED"]
_PRUNE_AGAIN_AFTER = 60.0


class Progress(NamedTuple):
    done: float
    total: float | None


@dataclass(frozen=True, kw_only=True)
class Link:
    """One node of a run's graph."""

    # The plan, fixed at submission.
    name: str
    task: str
    kind: LinkKind = "checkpointed"
    parent: str | None = None  # the link whose `replace()` added this one
    after: tuple[str, ...] = ()
    successors: tuple[str, ...] = ()
    immutable: bool = False  # it does not receive the results of `after`
    options: bytes = b""
    delay: float = 0.0
    not_before: float | None = None
    has_callbacks: bool = False
    has_errbacks: bool = False

    # Progress.
    state: LinkState = "PENDING"
    blockers: int = 0  # links in `after` that have not committed
    epoch: int = 0  # grows each time it is queued, which makes older messages stale
    task_id: str = ""
    attempts: int = 0
    retries: int = 0
    crashes: int = 0  # since it last made progress
    retry_options: bytes | None = None
    error: bytes | None = None
    parked_by: ParkCause | None = None
    skipped: bool = False
    ends_run: bool = False
    replaced_by: str | None = None  # the last link of its replacement, whose result stands for its own
    queued_at: float | None = None
    due_at: float | None = None
    started_at: float | None = None
    finished_at: float | None = None
    worker: str | None = None
    doubt: str | None = None  # the one effect that has an intent and no result, or block whose commit had no reply
    awaits: str | None = None  # the boundary at which it is WAITING
    done: float | None = None
    total: float | None = None
    writes: int = 0  # by its boundaries. Each changes the link, so that one which arrives late finds it changed
    stored_bytes: int = 0
    work_seconds: float = 0.0
    checkpoint_seconds: float = 0.0

    # Paying once. None in the first three means that only format 1, which did not record them, has run the link.
    spent: bool | None = None  # an attempt may have used one of its keys
    redelivered: bool | None = None  # its body runs again after a crash or a requeue
    result_lost: bool | None = None  # its last attempt did its work, and left no result
    unmatched: bytes | None = None  # the error that it parks with, until a person says that it is new
    begun: str | None = None  # the items that its loops have begun and not saved
    rerun_at: float | None = None  # when a person last let it run, though it may have run before

    # Staying true to a world that changes.
    fingerprint: str | None = None  # of the inputs that its result, or its boundaries so far, came from
    offered: str | None = None  # the other fingerprint that parked it
    revisit: Revisit | None = None  # it has committed, and is out of SUCCESS only for this
    needs: str | None = None  # it is WAITING for CHECKS, or for this link's result to be renewed
    asked_at: float | None = None  # when it first asked for a renewal, since its body last ran to an end
    renewable: bool = False
    transient: str | None = None  # the digest of a result that is to be dropped
    dropped: bool = False
    result_attempt: int | None = None  # the attempt that made its result, once a check has parked it

    # The lease, while it is STARTED. The crash policy is here because a sweeper may not know the task.
    token: str | None = None  # fences the attempt's writes
    holder: str | None = None  # what the worker's main process renews it by
    lease_until: float | None = None
    crash_limit: int = 0
    park_on_crash: bool = False

    # The outbox, while it is QUEUED: `send_at`, or else the next two. A cancelled run's may have none.
    # While it is WAITING, `send_at` is when it wakes.
    send_at: float | None = None  # no message is known to be in the broker; publish one then
    sent_at: float | None = None
    resend_at: float | None = None  # the message may count as lost from then on
    sends: int = 0
    send_failures: int = 0
    lane: str | None = None  # where its message went

    extra: str | None = None  # a later release's fields

    @property
    def committed(self) -> bool:
        return self.state == "SUCCESS" or self.revisit is not None

    @property
    def is_spent(self) -> bool:
        return self.attempts > 0 if self.spent is None else self.spent

    @property
    def is_redelivered(self) -> bool:
        return self.crashes > 0 if self.redelivered is None else self.redelivered


PLAN_FIELDS = (
    *("task", "kind", "parent", "after", "successors", "immutable"),
    *("options", "delay", "not_before", "has_callbacks", "has_errbacks"),
)


class Notice(NamedTuple):
    """Something that the world outside the run must be told, at least once."""

    kind: NoticeKind
    revision: int
    subject: str  # a link's name, a continuation's id, or the revision after which failures are news
    due_at: float  # when a sweeper takes it over
    done: int = 0  # how many of its parts have been given

    @classmethod
    def of(cls, stored: Sequence[Any]) -> "Notice":
        """A longer one is in a run that needs a newer release, which is only read."""
        return cls(*stored[: len(cls._fields)])


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    id: str
    state: RunState
    tally: Mapping[LinkState, int]  # without joins
    revision: int
    state_revision: int  # the revision that last changed `state`
    cancelled: bool
    last_link: str
    ended_by: str | None  # a link that ended the run early, in success
    root_id: str
    reply_to: str | None  # None where no result backend is to hear the outcome
    delivery: str | None  # the send that a lone task's run was made from
    size: int  # how many links it has ever had
    shares_errbacks: bool  # some fire once when the run fails, not for each failed link
    continuations: tuple[str, ...]  # those that have not fired
    notices: tuple[Notice, ...]
    created_at: float
    updated_at: float
    doubts: int = 0  # links that are not running and have an effect in doubt
    checks: int = 0  # links whose inputs are being checked, or have failed the check
    guarded: bool = False  # some link has had a fingerprint
    transients: bool = False  # some result is to be dropped
    reshaped: bool = False  # links have been dropped, and their effects may be met again under the same names
    # By holder, the link that it went on to with no message.
    fused: Mapping[str, str] = field(default_factory=dict)
    named: bool = False  # its id was the caller's, and stays taken when it is pruned
    trace: str | None = None  # the W3C traceparent under which it was submitted
    retention: float | None = None
    pruned: Literal["begun", "done"] | None = None
    format: int = 1
    context: bytes | None = None  # its sender's headers. Empty if there were none, and None if they are not known
    told: tuple[str, ...] = ()  # the continuations that heard of its present failure before it last left FAILURE
    trusted_since: float | None = None  # no earlier mark of a restored store puts its effects in doubt
    extra: str | None = None  # a later release's fields

    @property
    def needs_newer_release(self) -> bool:
        return self.format > FORMAT

    @property
    def listing(self) -> Listing:
        return "PRUNED" if self.pruned else self.state

    @property
    def is_at_rest(self) -> bool:
        """Nothing runs, is owed or is in doubt, so it can be pruned."""
        return self.state not in LIVE_STATES and not (self.tally["STARTED"] or self.doubts or self.notices)

    @property
    def shelf(self) -> Shelf | None:
        if self.pruned:
            return "own" if self.pruned == "begun" else None
        if self.state not in ("SUCCESS", "IGNORED") or not self.is_at_rest:
            return None
        return "own" if self.retention is not None else "run" if self.delivery is None else "task"

    @property
    def shelved_at(self) -> float | None:
        """When its shelf's period began."""
        own = _PRUNE_AGAIN_AFTER if self.pruned else self.retention or 0.0
        return None if self.shelf is None else self.updated_at + own

    @property
    def halted(self) -> bool:
        """No further link starts."""
        return self.cancelled or self.ended_by is not None

    @property
    def notice_at(self) -> float | None:
        return min((notice.due_at for notice in self.notices), default=None)


@dataclass(frozen=True)
class Event:
    """A line of history. The store fills in `at` and, for an attempt, all that is about its link."""

    action: str
    who: str
    why: str | None = None
    link: str | None = None
    attempt: int | None = None
    error: bytes | None = None
    at: float = 0.0
    state: LinkState | None = None  # what an attempt's end made of the link
    task_id: str | None = None
    detail: str | None = None  # what an operator's action was about
    extra: str | None = None  # a later release's fields


@dataclass(frozen=True)
class Snapshot:
    run: RunRecord
    links: tuple[Link, ...]  # in reading order, which puts each link after its predecessors
    now: float
    # Those that its links doubt or wait at.
    boundaries: Mapping[BoundaryKey, Boundary] = field(default_factory=dict)


@dataclass(frozen=True)
class Lane:
    """One queue at one priority: a broker hands out its messages in the order that they were sent."""

    name: str
    mark: float = 0.0  # the stamp of the latest message that a worker received
    probes: int = 0  # probes sent since then
    probe_at: float = 0.0


@dataclass(frozen=True)
class RestoreMark:
    """Says that the store has gone back, so that work may have been done which it has no record of."""

    at: float = 0.0
    who: str = ""
    is_set: bool = False  # a mark that was cleared is kept, so that the same loss is not marked again

    def covers(self, run: RunRecord) -> bool:
        """Whether the run was unfinished at the mark, and nobody has cleared it since."""
        return self.is_set and (run.trusted_since or run.created_at) <= self.at

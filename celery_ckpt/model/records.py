"""Defines the records that a store keeps: runs, links and history.

Times are seconds since 1970 on the store's clock. The store never looks inside a `bytes` field. `formats.py` says how
each record is stored, so the names here are free to change.
"""

import math
from collections.abc import Mapping
from dataclasses import field
from typing import Literal, NamedTuple

from celery_ckpt.model.boundaries import Boundary, BoundaryKey
from celery_ckpt.model.immutable import record
from celery_ckpt.model.states import LIVE_STATES, LinkState, RunState

FORMAT = 2  # the newest stored format that this release can work with

# Large values are stored apart from their link:
#   call            its arguments as submitted
#   retry           its arguments as `retry()` changed them
#   retry keywords  the same where `retry()` changed only keywords, so earlier results still come from the store
#   result          what it returned
#   members         every link that its replacements have had, from the first rewind that drops some
#   continuation    the stock canvas around a submission, under an id of its own in place of a link's name
ValueKind = Literal["call", "retry", "retry keywords", "result", "continuation", "members"]
ValueKey = tuple[str, ValueKind]  # link, kind
# A join has no task: it commits when its predecessors have, and stands for the list of their results.
# A plain task holds no lease and reports through a callback. One known only by name may be either.
LinkKind = Literal["checkpointed", "plain", "by name", "join"]
NoticeKind = Literal[
    "state",
    "callbacks",
    "errbacks",
    "shared errbacks",
    "success",
    "stop",
    "used results",
    "blobs",  # are to be deleted. The subject has their names, with spaces between
    "idle",  # nothing of a `watched` run is running or queued
    "child",  # a link, or the whole run, has news for its child run
    "parent",  # the run has become a child, and its parent may have been cancelled meanwhile
    "deadline",  # is due only at the deadline
    "overdue",  # fires the errbacks of a run that its deadline has cancelled
]
ParkCause = Literal[
    "crash",
    "unreadable",
    "unsendable",
    "doubt",
    "changed",
    "inputs",
    "unmatched",
    "missing",
    "restored",
    "sends",
    "additions",
    "no return",
]
# The causes for which a link has stored a question, which `rerun` answers.
ASKING: tuple[ParkCause, ...] = ("sends", "additions")
# The causes that a resume does not lift. A link that it runs comes to the same question, unless something has changed.
NEEDS_ANSWER: tuple[ParkCause, ...] = ("crash", "inputs", "doubt", "unmatched", "restored", *ASKING)
# Why a committed link is queued again: to check its inputs, or to renew its expired result.
Revisit = Literal["check", "renew"]
# What a link `needs` while the run's inputs are being checked.
CHECKS = "#checks"
# What a link is `blocked_by` while its child run goes on.
CHILD = "#child"
# Why a run is being reversed: a person has asked, it has failed, or its parent is being reversed.
Undo = Literal["asked", "failed", "parent"]
# A finished run's retention class: the setting for runs, the one for lone tasks, or its own period.
Shelf = Literal["run", "task", "own"]
Listing = RunState | Literal["PRUNED"]
_PRUNE_AGAIN_AFTER = 60.0


def minute_of(at: float) -> int:
    """Return a time in whole minutes since 1970."""
    return math.floor(at / 60)


class Progress(NamedTuple):
    """How far a running link says that it has got. `total` is None if it is not known."""

    done: float
    total: float | None


def progress_of(done: float | None, total: float | None) -> Progress | None:
    """Return a link's stored report, with whole numbers as integers, or None if it has made none."""
    return None if done is None else Progress(_int_if_whole(done), total and _int_if_whole(total))


def _int_if_whole(number: float) -> float:
    return int(number) if number == int(number) else number


class Membership(NamedTuple):
    """A link's part in one member of a group that has `ckpt_concurrency` or `ckpt_tolerate`.

    A link or a chain that has `ckpt_tolerate` itself is the only member of such a group.
    """

    group: str
    last: str  # the member's last link, as it was planned
    position: int
    concurrency: int  # 0 for no limit
    tolerate: int | None  # how many members may fail. None for all

    @property
    def id(self) -> str:
        """A name for the member, which is unique in its run."""
        return f"{self.group}/{self.position}"


class Place(NamedTuple):
    """A member's place in a group of limited `size`."""

    group: str
    member: str
    position: int
    size: int


@record(kw_only=True)
class LinkPlan:
    """A link's task and its place in the graph, as fixed at submission."""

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
    groups: tuple[Membership, ...] = ()  # outermost first
    child: str | None = None  # the id of the run that it stands for
    undoes: str | None = None  # the link that it reverses. Empty for a join among such links


@record()
class Lease:
    """One attempt's right to write to a STARTED link. It is empty in every other state."""

    token: str | None = None  # the fencing token, new for each attempt
    holder: str | None = None  # the id by which the worker's heartbeat renews it
    until: float | None = None


@record()
class OutboxEntry:
    """The progress of a link's message.

    A QUEUED link has `send_at`, or else `sent_at` and `resend_at`; a cancelled run's may have none.
    A WAITING link wakes at `send_at`.
    """

    sends: int = 0
    send_failures: int = 0
    send_at: float | None = None  # no message is known to be in the broker; publish one then
    sent_at: float | None = None
    resend_at: float | None = None  # the message may count as lost from then on

    def due_at(self, send_at: float | None) -> "OutboxEntry":
        """Return the entry with its counts kept, and `send_at` as its only timer."""
        return OutboxEntry(self.sends, self.send_failures, send_at)


@record(kw_only=True)
class ResultInfo:
    """What is known about a link's result, besides its value."""

    fingerprint: str | None = None  # of the inputs that it, or the link's boundaries so far, came from
    offered: str | None = None  # the other fingerprint, over which the link has parked
    attempt: int | None = None  # the attempt that made it, once a check has parked the link
    renewable: bool = False  # it has a time to live
    transient: str | None = None  # its digest, if it is to be dropped once it has been used
    dropped: bool = False
    lost: bool | None = None  # the last attempt did its work and left none. None if format 1 ran that


@record()
class Cost:
    """The bytes that attempts have stored, and the time that they spent on work and on checkpoints."""

    stored_bytes: int = 0
    work_seconds: float = 0.0
    checkpoint_seconds: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.stored_bytes + other.stored_bytes,
            self.work_seconds + other.work_seconds,
            self.checkpoint_seconds + other.checkpoint_seconds,
        )


@record(kw_only=True)
class Link:
    """One task of a run: its `plan`, and its state, which `transitions.py` changes."""

    name: str
    plan: LinkPlan

    state: LinkState = "PENDING"
    blockers: int = 0  # links in `plan.after` that have not committed
    lease: Lease = Lease()
    result: ResultInfo = ResultInfo()
    cost: Cost = Cost()

    # Its current message.
    epoch: int = 0  # grows each time it is queued, which makes older messages stale
    task_id: str = ""
    lane: str | None = None  # the queue and priority that it went to
    retry_options: bytes | None = None
    outbox: OutboxEntry = OutboxEntry()
    queued_at: float | None = None
    due_at: float | None = None

    # Its attempts. The crash policy is copied here at the claim, because a sweeper may not know the task.
    attempts: int = 0
    retries: int = 0
    crashes: int = 0  # since it last made progress
    crash_limit: int = 0
    park_on_crash: bool = False
    worker: str | None = None
    started_at: float | None = None
    finished_at: float | None = None

    # How the last attempt ended.
    error: bytes | None = None
    parked_by: ParkCause | None = None
    skipped: bool = False
    ends_run: bool = False
    replaced_by: str | None = None  # the last link of its replacement, whose result stands for its own
    revisit: Revisit | None = None  # it has committed, and is out of SUCCESS only for this
    awaits: str | None = None  # the boundary at which it is WAITING
    needs: str | None = None  # it is WAITING for CHECKS, or for this link's result to be renewed
    blocked_by: str | None = None  # it is WAITING for its CHILD, or for the semaphore with this label
    blocked_at: float | None = None  # when it was first blocked, since its last attempt
    ended_member: str | None = None  # the id of the tolerant member that it has ended, or was bypassed with
    asked_at: float | None = None  # when it first asked for a renewal, since its body last ran to an end

    # Its boundaries.
    writes: int = 0  # the number of its last boundary write, so that an earlier one which arrives late is refused
    doubt: str | None = None  # the effect with an intent and no result, or the atomic block whose commit had no reply
    resolved: str | None = None  # one that a person says has happened, which the body must come back to
    last_write: str | None = None  # the effect or atomic block that an attempt last recorded
    begun: str | None = None  # the items that its loops have begun and not saved
    done: float | None = None  # the last progress report
    total: float | None = None

    # What keeps it from paying twice. None in the first two means that only format 1 has run the link.
    spent: bool | None = None  # an attempt may have used one of its idempotency keys
    redelivered: bool | None = None  # its body runs again after a crash or a requeue
    unmatched: bytes | None = None  # the error that it parks with, until a person says that it is new
    suspect: bool | None = None  # it is back in place of a spent member, so it parks before a new effect or block
    rerun_at: float | None = None  # when a person last let it run, though it may have run before

    extra: str | None = None  # a later release's fields

    def is_held_by(self, token: str) -> bool:
        """Return whether the attempt with this fencing token still has the link. This is the fence."""
        return self.lease.token == token

    def has_lost(self, writes: int) -> bool:
        """Return whether the link lacks writes that an attempt has made, because the store has gone back.

        Such an attempt is fenced too: it would go on from boundaries that no later one can find.
        """
        return self.writes < writes

    @property
    def committed(self) -> bool:
        """Whether the link has a result that later links may use."""
        return self.state == "SUCCESS" or self.revisit is not None

    @property
    def is_tolerated(self) -> bool:
        """Whether the link has failed or raised `Ignore`, and its run goes on all the same."""
        return self.ended_member is not None and self.state in ("FAILURE", "IGNORED")

    @property
    def is_bypassed(self) -> bool:
        """Whether the link will not run, because its member has ended before it."""
        return self.ended_member is not None and self.state == "PENDING"

    @property
    def has_released(self) -> bool:
        """Whether the links after it no longer wait for it."""
        return self.committed or self.is_tolerated or (self.is_bypassed and not self.blockers)

    @property
    def is_spent(self) -> bool:
        """Whether an attempt may have used one of the link's idempotency keys."""
        return self.attempts > 0 if self.spent is None else self.spent

    @property
    def is_sent_plain(self) -> bool:
        """Whether it is a plain task that has been sent. It may be running, though its attempt is not yet counted."""
        return self.state == "QUEUED" and self.plan.kind != "checkpointed" and self.outbox.sends > 0

    @property
    def attempts_when_restarted(self) -> int:
        """Its attempt number once a person lets it start again.

        A plain task's does not grow when it is sent, so without this a second `rerun` would fit and send it twice.
        """
        has_asked = self.plan.kind != "checkpointed" and bool(
            self.parked_by == "crash" or self.unmatched or self.skipped
        )
        return self.attempts + (has_asked or self.is_sent_plain)

    @property
    def is_redelivered(self) -> bool:
        """Whether the body is running again after a crash or a requeue."""
        return self.crashes > 0 if self.redelivered is None else self.redelivered


class Notice(NamedTuple):
    """Work that must follow a revision at least once: a callback, an errback, or a result to copy or to drop."""

    kind: NoticeKind
    revision: int
    subject: str  # a link's name, a continuation's id, or the revision after which failures are news
    due_at: float  # when a sweeper takes it over
    done: int = 0  # how many of its parts have been given


@record(kw_only=True)
class RunRecord:
    """A run as a whole. Its `state` follows from its `tally`, and each change makes a new `revision`."""

    id: str
    state: RunState
    tally: Mapping[LinkState, int]  # without joins, tolerated or bypassed links, and all that an undo reverses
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
    trace_state: str | None = None  # and its tracestate
    retention: float | None = None
    pruned: Literal["begun", "done"] | None = None
    format: int = 1
    context: bytes | None = None  # its sender's headers. Empty if there were none, and None if they are not known
    told: tuple[str, ...] = ()  # the continuations that heard of its present failure before it last left FAILURE
    trusted_since: float | None = None  # no earlier mark of a restored store puts its effects in doubt
    plan_version: int = 0  # grows with each rewind, replan and change of its continuations
    checked_at: float | None = None  # when a check of its inputs last passed
    parent_run: str | None = None  # the run from whose link it was sent
    tags: bytes | None = None  # as `tags.py` encodes them
    watched: bool = False  # it gets a notice whenever it falls idle
    blocked: int = 0  # links that wait for a semaphore or a child run
    exclusive: str | None = None
    has_children: bool = False
    # Of a child run: the link that stands for it, and that link's task id when it last sent or resumed it.
    parent_link: str | None = None
    parent_task: str | None = None
    places: tuple[Place, ...] = ()  # that its ancestors' groups give it
    texts_above: tuple[str, ...] = ()  # each ancestor's exclusive text, which may be empty
    tolerated: int = 0  # links
    tolerated_in: Mapping[str, int] | None = None  # members, by group, where a group allows only so many
    undo_on_failure: bool = False
    undo: Undo | None = None  # set from the start of an undo until a redo
    redos: int = 0
    # When a person last gave this run or an ancestor an order that reaches a child run which had stopped by then.
    resumed_at: float | None = None  # lifts its cancel
    redone_at: float | None = None  # starts it again if it was undone or ignored
    deadline: float | None = None
    on_deadline: Literal["cancel", "cancelled"] | None = None  # the second while that cancel stands
    overdue: bool = False  # the deadline has been acted on
    damage: str | None = None  # why it cannot be read. See `damage.py`
    extra: str | None = None  # a later release's fields

    @property
    def needs_newer_release(self) -> bool:
        """Whether a later release has raised the run's format beyond this one's."""
        return self.format > FORMAT

    @property
    def listing(self) -> Listing:
        """The name of the list that the run is indexed in: its state, or PRUNED."""
        return "PRUNED" if self.pruned else self.state

    @property
    def changed_minute(self) -> int | None:
        """The minute of its last change, or None if it was stored in that minute.

        This is indexed in place of `updated_at`, so that most writes change no index, and short runs are in none.
        """
        minute = minute_of(self.updated_at)
        return minute if minute > minute_of(self.created_at) and not self.pruned else None

    @property
    def counted_links(self) -> int:
        """How many links it has that are to do something, or have."""
        return sum(self.tally.values()) + self.tolerated

    @property
    def has_ended(self) -> bool:
        """Whether only a rewind or a redo can make the run go on. The siblings of an ignored link may still wait."""
        return self.state in ("SUCCESS", "UNDONE") or (self.state == "IGNORED" and not self.tally["WAITING"])

    @property
    def is_busy(self) -> bool:
        """Whether a link is running, or is queued to."""
        return bool(self.tally["STARTED"] or (self.tally["QUEUED"] and not self.halted))

    @property
    def wants_undo(self) -> bool:
        """Whether the run has failed, and is to be reversed for that once it is at rest."""
        return self.undo_on_failure and self.undo is None and self.state in ("FAILURE", "IGNORED")

    @property
    def is_live(self) -> bool:
        """Whether the run has no outcome yet: it goes on, or is about to be reversed."""
        return self.state in LIVE_STATES or (self.wants_undo and not (self.doubts or self.tally["WAITING"]))

    def is_overdue(self, now: float) -> bool:
        """Return whether the run had not ended by its deadline."""
        is_late = self.deadline is not None and self.deadline <= (self.updated_at if self.has_ended else now)
        return self.overdue or (is_late and any(notice.kind == "deadline" for notice in self.notices))

    @property
    def is_prunable(self) -> bool:
        """Whether nothing runs, is in doubt or is still to be sent, so that the run can be pruned."""
        if self.damage:
            return self.cancelled
        owed = any(notice.kind != "deadline" for notice in self.notices)
        return self.state not in LIVE_STATES and not (self.tally["STARTED"] or self.doubts or owed)

    @property
    def shelf(self) -> Shelf | None:
        """The run's retention class, or None if it is not to be pruned automatically."""
        if self.pruned:
            return "own" if self.pruned == "begun" else None
        if self.notices or not (self.has_ended and self.is_prunable):
            return None
        return "own" if self.retention is not None else "run" if self.delivery is None else "task"

    @property
    def shelved_at(self) -> float | None:
        """The time from which its retention class's period counts."""
        own = _PRUNE_AGAIN_AFTER if self.pruned else self.retention or 0.0
        return None if self.shelf is None else self.updated_at + own

    @property
    def halted(self) -> bool:
        """Whether no further link may start, because the run was cancelled or a link ended it."""
        return self.cancelled or self.ended_by is not None

    @property
    def notice_at(self) -> float | None:
        """The time at which a sweeper takes over the run's earliest notice."""
        return min((notice.due_at for notice in self.notices), default=None)


@record()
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
    request_id: str | None = None  # of the form or the bulk action that asked for it, either of which may ask again
    extra: str | None = None  # a later release's fields


@record()
class Snapshot:
    """A run and some or all of its links, as read at one moment."""

    run: RunRecord
    links: tuple[Link, ...]  # in reading order, which puts each link after its predecessors
    now: float
    # Those that its links doubt or wait at.
    boundaries: Mapping[BoundaryKey, Boundary] = field(default_factory=dict)


@record()
class Lane:
    """One queue at one priority, whose messages most brokers hand out in the order that they were sent."""

    name: str
    mark: float = 0.0  # the stamp of the latest message that a worker received
    probes: int = 0  # probes sent since then
    probe_at: float = 0.0
    credit: int = 0  # how many overtaken messages may be resent


@record()
class RestoreMark:
    """Says that the store has gone back, so that work may have been done which it has no record of."""

    at: float = 0.0
    who: str = ""
    is_set: bool = False  # a mark that was cleared is kept, so that the same loss is not marked again

    @property
    def set_at(self) -> float:
        """When the mark was set, or 0 if it is not."""
        return self.at if self.is_set else 0.0

    def covers(self, run: RunRecord) -> bool:
        """Return whether the run was unfinished at the mark, and nobody has cleared it since."""
        return self.is_set and (run.trusted_since or run.created_at) <= self.at

"""Defines what the engine asks of a store, and what it gets back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import NamedTuple, Union

from celery_ckpt.model.boundaries import Boundary, BoundaryKey
from celery_ckpt.model.formats import Row
from celery_ckpt.model.immutable import record
from celery_ckpt.model.records import (
    Cost,
    Event,
    Link,
    Notice,
    NoticeKind,
    ParkCause,
    Place,
    Progress,
    RestoreMark,
    RunRecord,
    ValueKey,
    ValueKind,
)
from celery_ckpt.model.semaphores import Request, requests_of
from celery_ckpt.model.states import LinkState
from celery_ckpt.model.tags import Term
from celery_ckpt.model.ticket import Ticket

# Arguments up to this many bytes also ride in the message.
INLINE_LIMIT = 4096
# Up to this many come with the answer to a claim. More are read after it.
CLAIM_LIMIT = 32 * 1024 * 1024
# Of a wide fan-out, the writer publishes this many, and sweepers share the rest.
MAX_MESSAGES = 100

# A stored result, or a join's: the results of its members.
Result = Union[bytes, tuple["Result", ...]]  # noqa: UP007


@record()
class Plan:
    """A compiled canvas: its links, and each one's encoded arguments."""

    links: tuple[Link, ...]
    calls: Mapping[str, bytes]
    last: str  # the link whose result is the plan's
    shares_errbacks: bool = False
    named: frozenset[str] = frozenset()  # the links that have a `ckpt_name`
    unchanged: frozenset[str] = frozenset()  # in a replan, the links yet to start that stay as they are

    @property
    def has_children(self) -> bool:
        """Whether one of its links stands for a child run."""
        return any(link.plan.child for link in self.links)


@record(kw_only=True)
class RunOptions:
    """A run's tags, how it takes turns with others, and what happens when it fails or is late."""

    tags: bytes | None = None
    exclusive: str | None = None
    raise_if_busy: bool = False
    undo_on_failure: bool = False
    deadline: float | None = None
    cancel_on_deadline: bool = False


class Parent(NamedTuple):
    """The link that a child run stands for, and what the child inherits through it."""

    run: str
    link: str
    task_id: str
    places: tuple[Place, ...]
    texts: tuple[str, ...]

    @property
    def fields(self) -> Row:
        """What makes a run's record that of this link's child."""
        link = {"parent_run": self.run, "parent_link": self.link, "parent_task": self.task_id}
        return link | {"places": self.places, "texts_above": self.texts, "watched": True}


@record(kw_only=True)
class Submission:
    """A request to store a new run."""

    run_id: str
    plan: Plan
    root_id: str
    reply_to: str | None
    event: Event
    delivery: str | None = None
    named: bool = False
    trace: str | None = None
    trace_state: str | None = None
    retention: float | None = None
    context: bytes | None = None
    continuations: Mapping[str, bytes] = field(default_factory=dict)
    changed_calls: Mapping[str, bytes] = field(default_factory=dict)  # by a first link's own `apply_async`
    parent_run: str | None = None
    trusted_since: float | None = None  # its parent's, if a store that went back may have lost this very run
    options: RunOptions = RunOptions()
    parent: Parent | None = None


@record(kw_only=True)
class Claim:
    """A request to start an attempt at the ticket's link, with a `lease` of so many seconds under a fencing `token`."""

    ticket: Ticket
    token: str
    holder: str
    worker: str
    lease: float
    crash_limit: int
    park_on_crash: bool | None  # None keeps what the plan says
    stale_after: float = math.inf  # a link that has been due for longer comes after a break
    has_run: bool = False  # a plain task reports its end, which a cancel cannot undo
    # For a claim that comes with the commit before it, and no message: the run's `size` when that was decided.
    fused_at: int | None = None


@record()
class Inputs:
    """A link's own arguments, and the results that go before them."""

    call: bytes
    results: tuple[Result, ...]


@record()
class Claimed:
    """The answer to a claim that succeeded."""

    run: RunRecord
    link: Link
    inputs: Inputs | None  # None above CLAIM_LIMIT
    mark: RestoreMark
    is_repeat: bool  # the same claim had gone through before
    # For a ticket that may fuse: the one link that waits for this one alone, and its call.
    next_link: tuple[Link, bytes] | None = None


@record()
class BoundaryWrite:
    """A write from a running attempt. It also renews the lease."""

    link: Link  # as the attempt's last write has left it, with its fencing token
    lease: float
    boundary: Boundary | None = None
    number: int | None = None  # above that of each earlier write. None if it only renews, or reports progress
    is_progress: bool = False  # it is work that no earlier attempt had done
    duration: float | None = None  # sets the boundary's `until`, by the store's clock
    progress: Progress | None = None
    fingerprint: str | None = None
    since: float | None = None  # the boundary's `at`, if that is not now
    begun: str | None = None  # the link's from now on. None leaves it, and "" clears it
    atomic_in_doubt: bool = False  # the block may have committed, and the body gets an error all the same
    # The mark that the attempt went by. Nothing is saved if that has changed, nor is an open effect in a halted run.
    mark: RestoreMark | None = None

    def doubt_after(self, doubt: str | None) -> str | None:
        """Return what the link has in doubt once this is recorded, given what it had."""
        boundary = self.boundary
        if boundary is None:
            return doubt
        if boundary.kind == "effect":
            return boundary.name if boundary.state == "open" else None
        if self.atomic_in_doubt:
            return boundary.name
        return None if boundary.name == doubt else doubt


@record()
class BoundaryRead:
    """What a running attempt learns from the store, after a read or a write."""

    halted: bool
    now: float
    mark: RestoreMark
    found: Mapping[BoundaryKey, Boundary] = field(default_factory=dict)  # what was read, or saved


class Search(NamedTuple):
    """Narrows a listing. A run must match every field that is set."""

    prefix: str = ""
    task: str | None = None
    link: str | None = None
    created_by: float | None = None
    oldest_first: bool = False
    tags: tuple[Term, ...] = ()
    parent: str | None = None
    created_since: float | None = None
    changed_since: int | None = None  # the least `changed_minute`

    @property
    def terms(self) -> list[Term]:
        """The terms that a match is indexed under. A run stays under a task that it has dropped, and an old parent."""
        named: list[Term] = [("parent", self.parent or ""), ("task", self.task or "")]
        return [*self.tags, *(term for term in named if term[1])]


class ExpiredResult(NamedTuple):
    """A result that has expired."""

    link: str
    attempt: int | None  # that made it


@record(kw_only=True)
class Outcome:
    """How an attempt ended."""

    state: LinkState
    event: Event  # its `error` becomes the link's
    result: bytes | None = None
    ends_run: bool = False
    replacement: Plan | None = None
    members: bytes | None = None  # with a replacement that was matched with earlier ones
    parked_by: ParkCause | None = None
    retried: bool = False
    crashed: bool = False
    requeued: bool = False
    result_lost: bool = False
    may_have_read_key: bool = True  # only the attempt itself can say that it has not
    begun: str | None = None  # as in `BoundaryWrite`
    progress: Progress | None = None
    awaits: str | None = None
    awaits_child: bool = False
    # The result of its member, if that is in a tolerant group and may end here.
    member_result: bytes | None = None
    need: ExpiredResult | None = None
    offered: str | None = None
    cost: Cost = field(default_factory=Cost)
    # With a result.
    fingerprint: str | None = None
    renewable: bool = False
    transient: str | None = None
    # For a link that is queued again, or waits.
    delay: float = 0.0
    not_before: float | None = None
    retry_call: bytes | None = None
    retry_kind: ValueKind = "retry"
    retry_options: bytes | None = None


@record(kw_only=True)
class RunUpdate:
    """An operator's change, which applies only if the links that it `depends_on` are still as they were read.

    Of the `expected` record, only whether the run has halted must still hold, so busy siblings cannot outpace it.
    """

    expected: RunRecord
    event: Event
    cancelled: bool = False
    ended_by: str | None = None
    links: tuple[Link, ...] = ()
    dropped: tuple[str, ...] = ()
    values: Mapping[ValueKey, bytes | None] = field(default_factory=dict)  # None deletes
    boundaries: Mapping[BoundaryKey, Boundary | None] = field(default_factory=dict)
    # A signal to add, unless the run has it by then, and the links that were seen to wait for it.
    signal: Boundary | None = None
    wakes: tuple[str, ...] = ()
    plan: Plan | None = None  # to adopt
    retired: tuple[str, ...] = ()  # continuations that are not to fire
    depends_on: tuple[Link, ...] = ()  # all that it changes or drops, and any others that it was worked out from
    whole_run: bool = False  # it applies only at the expected revision
    if_not_ended: bool = False
    rewinds: bool = False
    added: Plan | None = None  # links that wait for none of the run's others
    recount: Mapping[str, int] = field(default_factory=dict)  # is added to the run's counts, beyond what its moves do
    expect: Row = field(default_factory=dict)  # further fields of the record that must still hold
    fields: Row = field(default_factory=dict)
    notices: tuple[tuple[NoticeKind, str], ...] = ()
    retired_notices: tuple[Notice, ...] = ()
    counter: str | None = None
    trusted_since: float | None = None


@record(kw_only=True)
class OutboxMessage:
    """A queued link whose message must be published by whoever is handed this."""

    run_id: str
    link: Link
    inputs: Inputs | None  # None above INLINE_LIMIT
    root_id: str
    parent_id: str | None
    stamp: float
    context: bytes | None = None  # its run's
    is_new_child: bool = False  # nobody has yet checked that its run's parent still wants that run
    requests: tuple[Request, ...] = ()  # what must be granted before it is published

    @classmethod
    def of(
        cls, run: RunRecord, link: Link, inputs: Inputs | None, parent_id: str | None, now: float
    ) -> "OutboxMessage":
        """Build the message of one of a run's links."""
        return cls(
            run_id=run.id,
            link=link,
            inputs=inputs,
            root_id=run.root_id,
            parent_id=parent_id,
            stamp=now,
            context=run.context,
            requests=requests_of(run, link),
            is_new_child=any(notice.kind == "parent" for notice in run.notices),
        )


@record()
class Change:
    """A run after a write, and the messages and notices that the writer must now send."""

    run: RunRecord
    messages: tuple[OutboxMessage, ...]
    notices: tuple[Notice, ...] = ()
    event: Event | None = None  # None if nothing was changed
    claimed: Claimed | None = None  # the link that a commit has fused, which needs no message


@record()
class WholeRun:
    """Everything that is stored of a run, for `export` and `check`."""

    record: RunRecord
    links: tuple[Link, ...]
    values: Mapping[ValueKey, bytes]
    boundaries: tuple[Boundary, ...]
    events: tuple[Event, ...]


@record()
class PublishConfirm:
    """A message went to the broker."""

    ticket: Ticket
    resend_after: float
    age: float = 0.0  # at least this many seconds ago


@record(kw_only=True)
class Heartbeat:
    """What a worker tells the store about the messages that it holds."""

    holders: Mapping[str, tuple[Ticket, ...]]  # renew the lease of each that has one
    waiting: tuple[Ticket, ...]  # messages that wait in the worker, and are not lost
    arrivals: Mapping[str, Sequence[float]]  # for each lane, the stamps received since the last heartbeat
    lease: float
    probe_after: float
    slack: float

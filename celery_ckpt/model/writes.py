"""Defines `RunWrite`, one guarded change to a run, and works one out for each thing that can happen to a run.

A write says what it does to the links that its author has read. The store works out what that means for the others,
so a write depends on no sibling.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import NamedTuple

from celery_ckpt.model import transitions
from celery_ckpt.model.boundaries import Boundary, BoundaryKey
from celery_ckpt.model.commands import Claim, Outcome, Plan, RunUpdate, Submission
from celery_ckpt.model.formats import Row, state_changes
from celery_ckpt.model.graph import has_started, last_of, merge_plan, with_successors
from celery_ckpt.model.immutable import record
from celery_ckpt.model.names import is_name
from celery_ckpt.model.records import Event, Link, Notice, NoticeKind, RunRecord, ValueKey
from celery_ckpt.model.tags import Term, decode_tags, tag_terms
from celery_ckpt.model.transitions import Moment, Move

_TO_CHILDREN: tuple[NoticeKind, str] = ("child", "")


class Ending(NamedTuple):
    """The attempt that a write ends. The store's own clock gives its link's times."""

    link: str
    token: str
    ran_body: bool
    delay: float  # with `not_before`, for a link that is queued again
    not_before: float | None
    if_lapsed: bool


@record(kw_only=True)
class RunWrite:
    """A change to one run, which applies whole if its preconditions hold, and otherwise not at all."""

    run_id: str
    grace: float = 0.0
    event: Event | None = None  # with one, it makes a revision

    # Preconditions. Each moved link must also be as its move says it was.
    new: RunRecord | None = None  # it stores this run, if the id is free
    expect: Row = field(default_factory=dict)  # fields of the run's record
    if_not_ended: bool = False
    read: tuple[Link, ...] = ()  # links that it leaves alone, and that must not have moved
    signal: Boundary | None = None  # it stores this unless that or the run's own is there, and wakes whom it answers
    taken: tuple[Notice, ...] = ()  # it hides these for `grace` seconds, if all are still due

    fields: Row = field(default_factory=dict)  # of the run's record
    moves: tuple[tuple[Link, Link | None], ...] = ()  # `blockers` moves by the difference, since siblings move it too
    added: tuple[Link, ...] = ()  # they take the next positions
    kept: frozenset[str] = frozenset()  # those of them that exist, and get only their new plan and position
    releases: tuple[str, ...] = ()  # links whose successors have one blocker less
    values: Mapping[ValueKey, bytes | None] = field(default_factory=dict)  # None deletes
    boundaries: Mapping[BoundaryKey, Boundary | None] = field(default_factory=dict)
    history: tuple[Event, ...] = ()  # of an imported run
    notices: tuple[tuple[NoticeKind, str], ...] = ()
    given: Mapping[Notice, int | None] = field(default_factory=dict)  # how many parts of each. None for all
    counter: str | None = None  # one of the namespace's, to add 1 to
    recount: Mapping[str, int] = field(default_factory=dict)  # is added to its `counts`
    ending: Ending | None = None
    next_claim: Claim | None = None  # made in the same write, if that queues its link
    frees_room: bool = False  # a store that is full takes it

    @property
    def guards(self) -> list[tuple[str, Row]]:
        """The fields that each link must still have. No heartbeat and no sibling's commit changes them."""
        return [*((link.name, _place(link)) for link in self.read), *((b.name, _progress(b)) for b, _ in self.moves)]

    @property
    def counts(self) -> defaultdict[str, int]:
        """What its own moves add to the run's counts. An imported run has its counts already."""
        counts = transitions.count_moves(self._all_moves if self.event else ())
        for name, count in self.recount.items():
            counts[name] += count
        return counts

    @property
    def new_notices(self) -> list[tuple[NoticeKind, str]]:
        """The notices that it adds, besides those for a change of the run's state."""
        return [*transitions.notices_of(self.moves), *self.notices]

    @property
    def ready(self) -> list[str]:
        """The links that it queues, or leaves with nothing to wait for."""
        links = (after for _, after in self._all_moves if after and self.event)
        return [one.name for one in links if one.state == "QUEUED" or (one.state == "PENDING" and not one.blockers)]

    @property
    def renewed(self) -> list[str]:
        """The links whose result is fresh again. Those that wait for one are woken."""
        revisited = ((before, after) for before, after in self.moves if before.revisit and after)
        return [b.name for b, a in revisited if a.state == "SUCCESS" and (b.result.renewable or b.revisit == "renew")]

    @property
    def terms(self) -> list[Term]:
        """The terms under which it indexes the run, some of which that may be under already."""
        found: list[Term] = tag_terms(decode_tags(self.new.tags)) if self.new else []
        if parent := self.new.parent_run if self.new else self.fields.get("parent_run"):
            found.append(("parent", parent))
        found += [("task", task) for task in dict.fromkeys(link.plan.task for link in self.added) if is_name(task)]
        return [] if self.new and self.new.pruned else found

    @property
    def _all_moves(self) -> list[Move]:
        return [*self.moves, *((None, link) for link in self.added if link.name not in self.kept)]


def _place(link: Link) -> Row:
    return {"state": link.state, "epoch": link.epoch, "dropped": link.result.dropped}


def _progress(link: Link) -> Row:
    counts = {"attempts": link.attempts, "writes": link.writes}
    return _place(link) | counts | {"task_id": link.task_id, "token": link.lease.token, "spent": link.spent}


def is_as_expected(link: Link, expected: Row) -> bool:
    """Return whether a link passes one of a write's `guards`."""
    return expected.items() <= _progress(link).items()


def of_submission(submission: Submission, grace: float) -> RunWrite:
    """Return the write that stores a run and queues its first links."""
    continuations: dict[ValueKey, bytes] = {(name, "continuation"): v for name, v in submission.continuations.items()}
    changed: dict[ValueKey, bytes] = {(name, "retry"): call for name, call in submission.changed_calls.items()}
    return RunWrite(
        run_id=submission.run_id,
        grace=grace,
        event=submission.event,
        new=transitions.new_run(submission),
        added=submission.plan.links,
        values=_calls(submission.plan) | changed | continuations,
        notices=(("parent", ""),) if submission.parent else (),
    )


def of_outcome(run: RunRecord, link: Link, outcome: Outcome, at: Moment, *, if_lapsed: bool) -> RunWrite:
    """Return the write that ends an attempt: it stores the result, ends the lease, and releases what waited."""
    name, after = link.name, transitions.end_attempt(link, outcome, at)
    stored: dict[ValueKey, bytes | None] = {
        (name, "result"): outcome.result,
        (name, outcome.retry_kind): outcome.retry_call,
        (name, "members"): outcome.members,
    }
    values: dict[ValueKey, bytes | None] = {key: data for key, data in stored.items() if data is not None}
    succeeded = after.state == "SUCCESS"
    added: tuple[Link, ...] = ()
    expect: Row = {}
    fields: Row = {
        "guarded": succeeded and bool(after.result.fingerprint),
        "transients": succeeded and bool(after.result.transient),
        "checked_at": succeeded and link.revisit == "check" and at.now,
    }
    if plan := outcome.replacement:
        # What waited for this link now waits for the last of its replacement.
        added = tuple(
            with_successors(new, link.plan.successors) if new.name == plan.last else new for new in plan.links
        )
        values |= _calls(plan)
        expect["plan_version"], fields["shares_errbacks"] = run.plan_version, plan.shares_errbacks
        fields["has_children"] = plan.has_children
    notices: list[tuple[NoticeKind, str]] = []
    if succeeded and run.transients and link.plan.after:
        notices.append(("used results", name))
    if after.state == "PARKED" and run.delivery is not None:  # a lone task's other states are Celery's to store
        notices.append(("state", ""))
    if link.plan.child and not succeeded:
        notices.append(("child", name))
    if after.ends_run:
        expect["ended_by"], fields["ended_by"] = run.ended_by, run.ended_by or name
        notices += [_TO_CHILDREN] if run.has_children else []
    return RunWrite(
        run_id=run.id,
        grace=at.grace,
        event=replace(outcome.event, link=name, attempt=link.attempts, state=after.state, task_id=link.task_id),
        expect=expect,
        fields={key: value for key, value in fields.items() if value},
        moves=((link, after),),
        added=added,
        releases=(name,) if succeeded and not (plan or outcome.ends_run or link.revisit) else (),
        values=values,
        notices=tuple(notices),
        counter=("recoveries" if after.state == "QUEUED" else "unrecovered") if outcome.crashed else None,
        ending=Ending(
            name, link.lease.token or "", link.revisit != "check", outcome.delay, outcome.not_before, if_lapsed
        ),
    )


def of_update(update: RunUpdate, grace: float) -> RunWrite:
    """Return the write for an operator's update."""
    run, read = update.expected, {link.name: link for link in update.depends_on}
    moves = (*((read.pop(link.name), link) for link in update.links), *((read.pop(n), None) for n in update.dropped))
    expect: Row = {"created_at": run.created_at, "cancelled": run.cancelled, "ended_by": run.ended_by}
    expect |= {"undo": run.undo, "redos": run.redos}
    fields: Row = {"cancelled": update.cancelled, "ended_by": update.ended_by}
    is_cancel = update.cancelled and not run.cancelled
    if is_cancel:
        expect["has_children"] = run.has_children
    if update.whole_run:
        expect["revision"] = run.revision
    if update.rewinds or update.plan or update.retired:
        expect["plan_version"], fields["plan_version"] = run.plan_version, run.plan_version + 1
    if update.retired:
        fields["continuations"] = tuple(name for name in run.continuations if name not in update.retired)
    if update.dropped:
        fields["reshaped"] = True
    if update.trusted_since:
        fields["trusted_since"] = update.trusted_since
    write = RunWrite(
        run_id=run.id,
        grace=grace,
        event=update.event,
        expect=expect | update.expect,
        if_not_ended=update.if_not_ended,
        read=tuple(read.values()),
        signal=update.signal,
        fields=fields | update.fields,
        moves=moves,
        added=update.added.links if update.added else (),
        recount=update.recount,
        notices=(*update.notices, *([_TO_CHILDREN] if is_cancel and run.has_children else [])),
        given=dict.fromkeys(update.retired_notices),
        counter=update.counter,
        releases=tuple(old.name for old, new in moves if new and new.committed and not old.committed),
        values={**update.values, **(_calls(update.added) if update.added else {})},
        boundaries=update.boundaries,
        frees_room=is_cancel,  # since it lets the run be pruned
    )
    return _with_plan(write, run, update.depends_on, update.plan) if update.plan else write


def touched_by(update: RunUpdate) -> list[str]:
    """Return the links that an operator's update changes."""
    return [before.name for before, _ in of_update(update, 0.0).moves]


def _with_plan(write: RunWrite, run: RunRecord, old: Sequence[Link], plan: Plan) -> RunWrite:
    """Add a new plan to a write. It depends on the links that it changes, and on those that they wait for."""
    before, links = {link.name: link for link in old}, {link.name: link for link in merge_plan(old, plan)}
    stay = plan.unchanged | {link.name for link in old if has_started(link) or link.plan.parent}
    moves = tuple(
        (link, new)
        for link in old
        if (new := links.get(link.name)) is None or link.name not in stay or state_changes(link, new)
    )
    changed = [*(link for move in moves for link in move if link), *(links[name] for name in links.keys() - before)]
    awaited = {last_of(before, name).name for link in changed for name in link.plan.after if name in before}
    calls: dict[ValueKey, bytes | None] = {(link.name, "call"): None for link in old}
    # What a link's own `apply_async` made of its old arguments.
    calls |= {(link.name, kind): None for link in old if link.retry_options for kind in ("retry", "retry keywords")}
    flags = {"shares_errbacks": plan.shares_errbacks, "has_children": plan.has_children}
    fields = {"last_link": plan.last, "reshaped": True} | {name: True for name, is_set in flags.items() if is_set}
    return replace(
        write,
        expect=write.expect | {"size": run.size},  # a replacement that it has not seen would lose its place
        read=tuple(link for link in old if link.name in awaited or (link.result.transient and not link.result.dropped)),
        fields=write.fields | fields,
        moves=moves,
        added=tuple(links.values()),
        kept=frozenset(before.keys() & links),
        values={**write.values, **{key: data for key, data in (calls | _calls(plan)).items() if key[0] not in stay}},
    )


def of_continuation(run: RunRecord, name: str, continuation: bytes, grace: float) -> RunWrite:
    """Return the write that adds the stock canvas of a repeated submission. A run that has ended tells it at once."""
    waiting = replace(run, continuations=(*run.continuations, name), notices=())
    told = transitions.notify_continuations(waiting, [name], Moment(0.0, 0.0))
    return RunWrite(
        run_id=run.id,
        grace=grace,
        expect={"plan_version": run.plan_version, "state_revision": run.state_revision},
        fields={"plan_version": run.plan_version + 1, "continuations": told.continuations},
        values={(name, "continuation"): continuation},
        notices=tuple((notice.kind, notice.subject) for notice in told.notices),
    )


def of_requeue(run: RunRecord, link: Link, event: Event, now: float) -> RunWrite:
    """Return the write that queues a link under a new epoch, for the next sweep to send."""
    return RunWrite(run_id=run.id, event=event, moves=((link, transitions.enqueue(link, Moment(now, 0.0))),))


def of_blocking(run: RunRecord, links: Sequence[Link], label: str, at: Moment) -> RunWrite:
    """Return the write that has queued links wait for a semaphore."""
    event = Event("blocked", "sweeper", f"it waits for {label}", link=links[0].name, detail=_others(links))
    moves = tuple((link, transitions.block(link, label, at.now)) for link in links)
    return RunWrite(run_id=run.id, grace=at.grace, event=event, moves=moves)


def of_unblocking(run: RunRecord, links: Sequence[Link], at: Moment) -> RunWrite:
    """Return the write that queues blocked links under new epochs."""
    event = Event("woke", "sweeper", link=links[0].name, detail=_others(links))
    moves = tuple((link, transitions.enqueue(link, at)) for link in links)
    return RunWrite(run_id=run.id, grace=at.grace, event=event, moves=moves)


def _others(links: Sequence[Link]) -> str | None:
    return f"and {len(links) - 1:,} more" if links[1:] else None


def _calls(plan: Plan) -> dict[ValueKey, bytes]:
    return {(name, "call"): call for name, call in plan.calls.items()}

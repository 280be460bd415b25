"""Defines how links and runs change, as pure functions.

PostgreSQL and Redis run a few of these rules themselves: `enqueue`, `release`, those of a claim, and `next_revision`. A
change to one belongs in `store/sql/procedures.sql` and `store/redis/*.lua` too. `tests/store` compares the three.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from celery_ckpt.model.boundaries import WRITES
from celery_ckpt.model.commands import BoundaryWrite, Claim, Outcome, Submission
from celery_ckpt.model.immutable import record
from celery_ckpt.model.records import (
    CHILD,
    FORMAT,
    Event,
    Lease,
    Link,
    Notice,
    NoticeKind,
    OutboxEntry,
    ResultInfo,
    RunRecord,
)
from celery_ckpt.model.states import LINK_STATES, MOVES, LinkState, run_state

# A link before and after a change. None where it was added or dropped.
Move = tuple[Link | None, Link | None]
# A run's counts of links, besides its tally.
COUNTS = ("doubts", "checks", "blocked", "tolerated")


@record()
class Moment:
    """The time of a change, on the store's clock."""

    now: float
    grace: float  # how long the caller has to publish what it queues, before a sweeper does


def move_to(link: Link, state: LinkState) -> Link:
    """Put a link in a new state, with no lease and no timer. Every change of state comes through here."""
    if state not in MOVES[link.state]:
        raise AssertionError(f"link {link.name!r} cannot go from {link.state} to {state}")
    return replace(
        link, state=state, lease=Lease(), outbox=link.outbox.due_at(None), awaits=None, needs=None, blocked_by=None
    )


def enqueue(link: Link, at: Moment, delay: float = 0.0, not_before: float | None = None) -> Link:
    """Queue a link under a new epoch, which makes its older messages stale. An unmatched member parks instead."""
    if link.unmatched:
        return replace(move_to(link, "PARKED"), parked_by="unmatched", error=link.unmatched)
    due_at = max(at.now + delay, not_before or 0.0)
    outbox = OutboxEntry(send_at=due_at if due_at > at.now else at.now + at.grace)
    return replace(move_to(link, "QUEUED"), epoch=link.epoch + 1, queued_at=at.now, due_at=due_at, outbox=outbox)


def release(link: Link, at: Moment) -> Link:
    """Queue a link whose predecessors have all committed. A join has no task, so it commits at once."""
    if link.is_bypassed:
        return link
    if link.plan.kind == "join":
        return move_to(link, "SUCCESS")
    return enqueue(link, at, link.plan.delay, link.plan.not_before)


def block(link: Link, by: str, now: float) -> Link:
    """Have a link wait, with no message and no timer, for a semaphore or its child run."""
    return replace(move_to(link, "WAITING"), blocked_by=by, blocked_at=link.blocked_at or now)


def stop_unsent(run: RunRecord, link: Link, state: LinkState) -> Link:
    """Fail or park a queued link with no attempt.

    After a rewind or a replan it may be other work, so it takes a new attempt number, which no older answer fits.
    """
    if run.plan_version and link.started_at is None and not link.plan.child:  # a child's name is its id
        # Attempts that a rewind of format 1 forgot show only while the number is too low.
        link = replace(link, attempts=link.attempts + 1, spent=link.is_spent or run.format == 1)
    return move_to(link, state)


def schedule_send(link: Link, send_at: float | None) -> Link:
    """Set when a sweeper publishes the link's message. None takes the link out of the outbox."""
    return replace(link, outbox=link.outbox.due_at(send_at))


def renew_lease(link: Link, until: float) -> Link:
    """Extend the lease of a running link."""
    return replace(link, lease=replace(link.lease, until=until))


def is_due(link: Link, now: float) -> bool:
    """Return whether the link's message should be published now."""
    return link.state == "QUEUED" and link.outbox.send_at is not None and (link.due_at or 0.0) <= now


def may_claim(run: RunRecord, link: Link, claim: Claim) -> bool:
    """Return whether a ticket may start the link: it is queued, the ticket is its newest, and the run goes on."""
    current = (link.epoch, link.task_id) == (claim.ticket.epoch, claim.ticket.task_id)
    return link.state == "QUEUED" and current and (claim.has_run or not run.halted)


def came_late(run: RunRecord, link: Link, claim: Claim, now: float) -> bool:
    """Return whether a message is so late that the run's inputs must be checked first.

    That happens only once to a link, or in a backlog it would never start. One check serves all that come soon after.
    """
    checked_at = 0.0 if run.checks else run.checked_at or 0.0
    late = run.guarded and now - max(link.due_at or 0.0, checked_at) >= claim.stale_after
    return late and link.asked_at is None and link.revisit is None and not claim.has_run


def start_attempt(link: Link, claim: Claim, now: float) -> Link:
    """Give the link to a claim, with a lease under the claim's fencing token. A check of inputs is no attempt."""
    link = replace(
        move_to(link, "STARTED"),
        lease=Lease(claim.token, claim.holder, now + claim.lease),
        worker=claim.worker,
        crash_limit=claim.crash_limit,
        lane=claim.ticket.lane,
    )
    if link.revisit == "check":
        return link
    return replace(
        link,
        attempts=link.attempts + 1,
        started_at=now,
        finished_at=None,
        park_on_crash=link.park_on_crash if claim.park_on_crash is None else claim.park_on_crash,
        spent=link.is_spent,
        redelivered=link.is_redelivered,
    )


def start_event(link: Link, now: float) -> Event:
    """Return the line of history for a link that has just been claimed."""
    action = "checking" if link.revisit == "check" else "started"
    return Event(action, link.worker or "", link=link.name, attempt=link.attempts, at=now)


def apply_boundary_write(write: BoundaryWrite) -> Link:
    """Return a running link as a write from its body leaves it. The store renews the lease."""
    link = write.link
    done, total = write.progress or (link.done, link.total)
    written = write.boundary.name if write.boundary and write.boundary.kind in WRITES else None
    return replace(
        link,
        writes=write.number or link.writes,
        doubt=write.doubt_after(link.doubt),
        resolved=None if written == link.resolved else link.resolved,
        last_write=written or link.last_write,
        spent=True if written else link.spent,
        crashes=0 if write.is_progress else link.crashes,
        begun=link.begun if write.begun is None else write.begun or None,
        result=replace(link.result, fingerprint=write.fingerprint) if write.fingerprint else link.result,
        done=done,
        total=total,
    )


def end_attempt(link: Link, outcome: Outcome, at: Moment) -> Link:
    """Apply an attempt's outcome to its link, and end the lease."""
    if link.revisit == "check" and outcome.state in ("PARKED", "FAILURE"):
        link = _count_input_check(link, outcome.offered)
    link = replace(
        link,
        error=outcome.event.error,
        parked_by=outcome.parked_by,
        result=replace(link.result, offered=outcome.offered),
        crashes=link.crashes + outcome.crashed,
        asked_at=(link.asked_at or at.now) if outcome.need else None,
        blocked_at=None,
    )
    if link.revisit != "check":
        link = _after_body(link, outcome, at.now)
    if outcome.need:
        return replace(move_to(link, "WAITING"), needs=outcome.need.link)
    if outcome.awaits_child:
        return block(link, CHILD, at.now)
    if outcome.state == "WAITING":
        wakes = link.outbox.due_at(outcome.not_before)
        return replace(move_to(link, "WAITING"), awaits=outcome.awaits, due_at=outcome.not_before, outbox=wakes)
    if outcome.state == "QUEUED":
        return enqueue(link, at, outcome.delay, outcome.not_before)
    link = move_to(link, outcome.state)
    return replace(link, revisit=None) if link.revisit and outcome.state == "SUCCESS" else link


def _count_input_check(link: Link, offered: str | None) -> Link:
    """Raise the attempt number when the inputs change again, so that an answer about the last change does not fit."""
    if link.result.attempt is None:
        return replace(link, result=replace(link.result, attempt=link.attempts))
    return link if offered == link.result.offered else replace(link, attempts=link.attempts + 1)


def _after_body(link: Link, outcome: Outcome, now: float) -> Link:
    redelivered = link.redelivered
    if outcome.crashed or outcome.requeued:
        redelivered = True
    elif outcome.retried or outcome.state in ("SUCCESS", "FAILURE"):
        redelivered = False
    done, total = outcome.progress or (link.done, link.total)
    link = replace(
        link,
        finished_at=now,
        retries=link.retries + outcome.retried,
        cost=link.cost + outcome.cost,
        spent=link.is_spent or outcome.may_have_read_key,
        redelivered=redelivered,
        begun=link.begun if outcome.begun is None else outcome.begun or None,
        done=done,
        total=total,
    )
    if outcome.retry_options is not None:
        link = replace(link, retry_options=outcome.retry_options, lane=None)
    if outcome.state != "SUCCESS":
        return replace(link, result=replace(link.result, lost=outcome.result_lost))
    return replace(
        link,
        ends_run=outcome.ends_run and link.revisit is None,
        replaced_by=outcome.replacement.last if outcome.replacement else None,
        result=ResultInfo(
            fingerprint=outcome.fingerprint,
            renewable=outcome.renewable,
            transient=outcome.transient,
            lost=outcome.result_lost,
        ),
        skipped=False,
        begun=None,
    )


def new_run(submission: Submission) -> RunRecord:
    """Return a run's record before its first revision, which adds its links and its times."""
    options, parent = submission.options, submission.parent
    run = RunRecord(
        id=submission.run_id,
        state="STARTED",
        tally=dict.fromkeys(LINK_STATES, 0),
        revision=0,
        state_revision=0,
        cancelled=False,
        last_link=submission.plan.last,
        ended_by=None,
        root_id=submission.root_id,
        reply_to=submission.reply_to,
        delivery=submission.delivery,
        size=0,
        shares_errbacks=submission.plan.shares_errbacks,
        continuations=tuple(submission.continuations),
        notices=() if options.deadline is None else (Notice("deadline", 0, "", options.deadline),),
        created_at=0.0,
        updated_at=0.0,
        named=submission.named,
        trace=submission.trace,
        trace_state=submission.trace_state,
        retention=submission.retention,
        format=FORMAT,
        context=submission.context,
        parent_run=submission.parent_run,
        trusted_since=submission.trusted_since,
        tags=options.tags,
        watched=bool(options.exclusive or options.undo_on_failure or options.deadline is not None),
        exclusive=options.exclusive,
        has_children=submission.plan.has_children,
        undo_on_failure=options.undo_on_failure,
        deadline=options.deadline,
        on_deadline="cancel" if options.cancel_on_deadline else None,
    )
    return replace(run, **parent.fields) if parent else run


def count_moves(moves: Sequence[Move]) -> defaultdict[str, int]:
    """Return what these moves add to a run's count of links in each state, and to its other counts of links."""
    counts: defaultdict[str, int] = defaultdict(int)
    for move in moves:
        for link, step in zip(move, (-1, 1), strict=True):
            if link is not None and link.plan.kind != "join" and not link.is_bypassed:
                counts["tolerated" if link.is_tolerated else link.state] += step
                counts["blocked"] += step * (link.blocked_by is not None)
                counts["doubts"] += step * (link.doubt is not None and link.state != "STARTED")
                counts["checks"] += step * (link.revisit == "check")
    return counts


def add_counts(run: RunRecord, counts: defaultdict[str, int]) -> RunRecord:
    """Return the run with what `count_moves` gives added."""
    tally = {state: count + counts[state] for state, count in run.tally.items()}
    return replace(run, tally=tally, **{name: getattr(run, name) + counts[name] for name in COUNTS})


def notices_of(moves: Sequence[Move]) -> list[tuple[NoticeKind, str]]:
    """Return the callbacks and errbacks that these moves fire."""
    pending: list[tuple[NoticeKind, str]] = []
    for before, after in moves:
        if before is None or after is None:
            continue
        if after.committed and not before.committed and after.plan.has_callbacks and not after.replaced_by:
            pending.append(("callbacks", after.name))
        if after.state == "FAILURE" and before.state != "FAILURE" and after.plan.has_errbacks:
            pending.append(("errbacks", after.name))
    return pending


def next_revision(run: RunRecord, notices: Sequence[tuple[NoticeKind, str]], at: Moment) -> RunRecord:
    """Return the next revision of a run whose links have been counted: its state, and a notice for all to be told."""
    pending, tally = list(notices), run.tally
    told = () if not tally["FAILURE"] else run.continuations if run.state == "FAILURE" else run.told
    run = replace(run, revision=run.revision + 1, updated_at=at.now, told=told)
    state = run_state(
        tally,
        cancelled=run.cancelled,
        ended=run.ended_by is not None,
        blocked=run.blocked > 0 and not run.checks,
        undoing=run.undo is not None,
    )
    if run.watched and not run.is_busy:
        pending.append(("idle", ""))
    if state == run.state:
        return add_notices(run, pending, at)
    if run.reply_to is not None:
        pending.append(("state", ""))
    if run.state == "STARTED" and tally["FAILURE"] and run.shares_errbacks:
        # Failures up to that revision have had their notice.
        pending.append(("shared errbacks", str(run.state_revision)))
    if run.state in ("SUCCESS", "UNDONE"):
        run = replace(run, trusted_since=at.now)
    run = add_notices(replace(run, state=state, state_revision=run.revision), pending, at)
    return notify_continuations(run, run.continuations, at)


def notify_continuations(run: RunRecord, continuations: Sequence[str], at: Moment) -> RunRecord:
    """Tell these continuations of the run's state. Each hears once of a cancel, a failure or a success."""
    if run.state == "SUCCESS":
        return add_notices(replace(run, continuations=()), [("success", name) for name in continuations], at)
    if run.state not in ("FAILURE", "REVOKED"):
        return run
    return add_notices(
        run, [("stop", name) for name in continuations if run.state == "REVOKED" or name not in run.told], at
    )


def add_notices(run: RunRecord, pending: Sequence[tuple[NoticeKind, str]], at: Moment) -> RunRecord:
    """Add notices to a run, each due for a sweeper once the grace has passed."""
    if not pending:
        return run
    notices = (Notice(kind, run.revision, subject, at.now + at.grace) for kind, subject in pending)
    return replace(run, notices=(*run.notices, *notices))

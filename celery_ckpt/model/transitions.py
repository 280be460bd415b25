"""How a record changes. A store applies these atomically and adds no rules of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from celery_ckpt.model.boundaries import KEPT_ON_REWIND
from celery_ckpt.model.commands import BoundaryWrite, Claim, Outcome, RunUpdate, Submission
from celery_ckpt.model.copying import replace
from celery_ckpt.model.formats import FORMAT
from celery_ckpt.model.records import Link, Notice, NoticeKind, RunRecord
from celery_ckpt.model.states import LINK_STATES, MOVES, LinkState, run_state

OUT_OF_OUTBOX: dict[str, Any] = {"send_at": None, "sent_at": None, "resend_at": None}
_NO_LEASE: dict[str, Any] = {"token": None, "holder": None, "lease_until": None}


@dataclass(frozen=True, slots=True)
class Moment:
    now: float
    grace: float  # how long the caller has to publish what it queues


def move_to(link: Link, state: LinkState, **changes: Any) -> Link:
    if state not in MOVES[link.state]:
        raise AssertionError(f"link {link.name!r} cannot go from {link.state} to {state}")
    return replace(link, state=state, **{**OUT_OF_OUTBOX, **_NO_LEASE, "awaits": None, "needs": None, **changes})


def enqueue(link: Link, at: Moment, delay: float = 0.0, not_before: float | None = None) -> Link:
    if link.unmatched:
        return move_to(link, "PARKED", parked_by="unmatched", error=link.unmatched)
    due_at = max(at.now + delay, not_before or 0.0)
    send_at = due_at if due_at > at.now else at.now + at.grace
    return move_to(
        link,
        "QUEUED",
        epoch=link.epoch + 1,
        queued_at=at.now,
        due_at=due_at,
        send_at=send_at,
        sends=0,
        send_failures=0,
    )


def release(link: Link, at: Moment) -> Link:
    """What becomes of a link that nothing blocks any more."""
    return move_to(link, "SUCCESS") if link.kind == "join" else enqueue(link, at, link.delay, link.not_before)


def schedule_send(link: Link, send_at: float) -> Link:
    return replace(link, send_at=send_at, sent_at=None, resend_at=None)


def is_due(link: Link, now: float) -> bool:
    return link.state == "QUEUED" and link.send_at is not None and (link.due_at or 0.0) <= now


def may_claim(run: RunRecord, link: Link, claim: Claim) -> bool:
    current = (link.epoch, link.task_id) == (claim.ticket.epoch, claim.ticket.task_id)
    return link.state == "QUEUED" and current and (claim.has_run or not run.halted)


def start_attempt(link: Link, claim: Claim, now: float) -> Link:
    if link.revisit != "check":
        park_on_crash = link.park_on_crash if claim.park_on_crash is None else claim.park_on_crash
        link = replace(
            link,
            attempts=link.attempts + 1,
            started_at=now,
            finished_at=None,
            park_on_crash=park_on_crash,
            spent=link.is_spent,
            redelivered=link.is_redelivered,
        )
    return move_to(
        link,
        "STARTED",
        worker=claim.worker,
        token=claim.token,
        holder=claim.holder,
        lease_until=now + claim.lease,
        crash_limit=claim.crash_limit,
        lane=claim.ticket.lane,
    )


def apply_boundary_write(link: Link, write: BoundaryWrite, now: float) -> Link:
    changes: dict[str, Any] = {"writes": link.writes + 1, **(write.progress._asdict() if write.progress else {})}
    if write.fingerprint:
        changes["fingerprint"] = write.fingerprint
    if write.is_progress:
        changes["crashes"] = 0
    if write.begun is not None:
        changes["begun"] = write.begun or None
    if write.boundary and write.boundary.kind in KEPT_ON_REWIND:
        changes["spent"] = True
    changes["doubt"] = write.doubt_after(link.doubt)
    # A heartbeat passes over a link that is being written, which in a tight loop is nearly always.
    if (link.lease_until or 0.0) < now + write.lease * 0.75:
        changes["lease_until"] = now + write.lease
    return replace(link, **changes)


def end_attempt(link: Link, outcome: Outcome, at: Moment) -> Link:
    if link.revisit == "check" and outcome.state in ("PARKED", "FAILURE"):
        link = _count_input_check(link, outcome.offered)
    link = replace(
        link,
        error=outcome.event.error,
        parked_by=outcome.parked_by,
        offered=outcome.offered,
        crashes=link.crashes + outcome.crashed,
    )
    if link.revisit != "check":
        link = _after_body(link, outcome, at.now)
    if outcome.need:
        return move_to(link, "WAITING", needs=outcome.need.link, asked_at=link.asked_at or at.now)
    link = replace(link, asked_at=None)
    if outcome.state == "WAITING":
        return move_to(link, "WAITING", awaits=outcome.awaits, due_at=outcome.not_before, send_at=outcome.not_before)
    if outcome.state == "QUEUED":
        return enqueue(link, at, outcome.delay, outcome.not_before)
    return move_to(link, outcome.state, revisit=None if outcome.state == "SUCCESS" else link.revisit)


def _count_input_check(link: Link, offered: str | None) -> Link:
    """A check is no attempt, but an answer to one question about a link's inputs must not fit the next."""
    if link.result_attempt is None:
        return replace(link, result_attempt=link.attempts)
    return link if offered == link.offered else replace(link, attempts=link.attempts + 1)


def _after_body(link: Link, outcome: Outcome, now: float) -> Link:
    changes: dict[str, Any] = {name: getattr(link, name) + more for name, more in outcome.cost._asdict().items()}
    changes.update(spent=link.is_spent or outcome.may_have_read_key, result_lost=outcome.result_lost)
    if outcome.crashed or outcome.requeued:
        changes["redelivered"] = True
    elif outcome.retried or outcome.state in ("SUCCESS", "FAILURE"):
        changes["redelivered"] = False
    if outcome.begun is not None:
        changes["begun"] = outcome.begun or None
    if outcome.retry_options is not None:
        changes.update(retry_options=outcome.retry_options, lane=None)
    if outcome.progress is not None:
        changes.update(outcome.progress._asdict())
    if outcome.state == "SUCCESS":
        changes.update(
            ends_run=outcome.ends_run and link.revisit is None,
            replaced_by=outcome.replacement.last if outcome.replacement else None,
            fingerprint=outcome.fingerprint,
            renewable=outcome.renewable,
            transient=outcome.transient,
            dropped=False,
            skipped=False,
            begun=None,
            result_attempt=None,
        )
    return replace(link, retries=link.retries + outcome.retried, finished_at=now, **changes)


def may_update(run: RunRecord, update: RunUpdate, links: Sequence[Link]) -> bool:
    """`links` are those that it is `judged_by`, as they are now."""
    expected = update.expected
    if update.depends_on:
        unchanged = set(map(_progress_key, links)) == set(map(_progress_key, update.depends_on))
        return unchanged and (run.cancelled, run.ended_by) == (expected.cancelled, expected.ended_by)
    if update.any_revision:
        return (run.state, run.cancelled) == (expected.state, expected.cancelled)
    return run.revision == expected.revision


def _progress_key(link: Link) -> tuple[object, ...]:
    """Every attempt and every action changes one of these. A heartbeat or a sibling's commit does not."""
    return link.name, link.state, link.epoch, link.task_id, link.attempts, link.writes, link.unmatched, link.options


# A link before and after a change. None where it was added or dropped.
Move = tuple[Link | None, Link | None]


def merge_moves(moves: Sequence[Move]) -> list[Move]:
    """One move for each link, from where it first was to where it last went. Adding it stays a move of its own."""
    net: dict[str, Move] = {}
    for before, after in moves:
        if before is not None:
            net[before.name] = (net.get(before.name, (before,))[0], after)
    return [*(move for move in moves if move[0] is None), *net.values()]


def new_run(submission: Submission, now: float) -> RunRecord:
    """A run before its first revision, which adds its links."""
    return RunRecord(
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
        notices=(),
        created_at=now,
        updated_at=now,
        named=submission.named,
        trace=submission.trace,
        retention=submission.retention,
        format=FORMAT,
        context=submission.context,
    )


def next_revision(run: RunRecord, moves: Sequence[Move], at: Moment) -> RunRecord:
    """The run's next revision, with a notice for all that the moves oblige it to tell."""
    tally, doubts, checks = dict(run.tally), run.doubts, run.checks
    guarded, transients = run.guarded, run.transients
    owed: list[tuple[NoticeKind, str]] = []
    for before, after in moves:
        for link, step in ((before, -1), (after, 1)):
            if link is not None and link.kind != "join":
                tally[link.state] += step
                doubts += step * (link.doubt is not None and link.state != "STARTED")
                checks += step * (link.revisit == "check")
        if after is None:
            continue
        if after.committed and not (before and before.committed):
            guarded, transients = guarded or bool(after.fingerprint), transients or bool(after.transient)
            if after.has_callbacks and not after.replaced_by:
                owed.append(("callbacks", after.name))
        if after.state == "FAILURE" and after.has_errbacks and not (before and before.state == "FAILURE"):
            owed.append(("errbacks", after.name))
    told = () if not tally["FAILURE"] else run.continuations if run.state == "FAILURE" else run.told
    run = replace(run, doubts=doubts, checks=checks, guarded=guarded, transients=transients, told=told)
    state = run_state(tally, cancelled=run.cancelled, ended=run.ended_by is not None)
    size = run.size + sum(before is None for before, _ in moves)
    run = replace(run, tally=tally, size=size, revision=run.revision + 1, updated_at=at.now)
    if state == run.state:
        return add_notices(run, owed, at)
    if run.reply_to is not None:
        owed.append(("state", ""))
    if run.state == "STARTED" and tally["FAILURE"] and run.shares_errbacks:
        # Failures up to that revision have had their notice.
        owed.append(("shared errbacks", str(run.state_revision)))
    if run.state == "SUCCESS":
        run = replace(run, trusted_since=at.now)
    run = add_notices(replace(run, state=state, state_revision=run.revision), owed, at)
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


def add_notices(run: RunRecord, owed: Sequence[tuple[NoticeKind, str]], at: Moment) -> RunRecord:
    if not owed:
        return run
    notices = (Notice(kind, run.revision, subject, at.now + at.grace) for kind, subject in owed)
    return replace(run, notices=(*run.notices, *notices))

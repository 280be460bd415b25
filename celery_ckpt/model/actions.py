"""Works out what each operator action does to a run.

Each action takes a snapshot and returns a `RunUpdate`, or None if it is already in effect. It raises `InvalidAction` if
it cannot apply.
"""

import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from celery_ckpt.errors import InvalidAction
from celery_ckpt.model.boundaries import Boundary, address_of, is_answer
from celery_ckpt.model.commands import RunUpdate
from celery_ckpt.model.graph import counted_links, downstream_of, sources_of, tasks_of
from celery_ckpt.model.items import without_positions
from celery_ckpt.model.members import spent_among
from celery_ckpt.model.records import (
    ASKING,
    CHILD,
    Event,
    Link,
    ResultInfo,
    Snapshot,
    ValueKey,
    ValueKind,
)
from celery_ckpt.model.tolerance import count_tolerated
from celery_ckpt.model.transitions import Moment, enqueue, move_to
from celery_ckpt.settings import suggestion

Values = Mapping[ValueKey, bytes | None]


def resume(
    snapshot: Snapshot, at: Moment, event: Event, leaving: Collection[str] = (), children: Collection[str] = ()
) -> RunUpdate | None:
    """Queue the failed and parked links again, except those in `leaving`, and lift a cancel.

    The links that wait for these `children` are queued too, and resume them.
    """
    if snapshot.run.state == "UNDONE":
        raise InvalidAction("It has been undone. To start it again, call redo().", run_id=snapshot.run.id)
    if snapshot.run.state == "IGNORED":
        stopped = next(link for link in counted_links(snapshot) if link.state == "IGNORED")
        raise refusal(snapshot, stopped, "It raised Ignore to stop the run. To run it again, rewind to it.")
    stuck = [link for link in resumable(snapshot, children) if link.name not in leaving]
    if snapshot.run.state == "SUCCESS" or not (stuck or snapshot.run.cancelled):
        return None
    return _continue_run(snapshot, at, event, [requeue(link, at) for link in stuck])


def resumable(snapshot: Snapshot, children: Collection[str]) -> list[Link]:
    """Return the links that a resume queues."""
    return [
        link
        for link in counted_links(snapshot)
        if (link.state in ("FAILURE", "PARKED") and link.parked_by not in ("crash", "unmatched"))
        or (link.blocked_by == CHILD and link.plan.child in children)
    ]


def cancel(snapshot: Snapshot, at: Moment, event: Event) -> RunUpdate | None:
    """Stop the run from starting further links."""
    if snapshot.run.has_ended:
        raise InvalidAction(
            f"It has ended in {snapshot.run.state}, so nothing is left to cancel.", run_id=snapshot.run.id
        )
    if snapshot.run.cancelled:
        return None
    return RunUpdate(expected=snapshot.run, event=event, cancelled=True, if_not_ended=True)


def rerun(name: str, snapshot: Snapshot, at: Moment, event: Event) -> RunUpdate | None:
    """Let a link run that waits for a person's word that it is safe to."""
    link = find_link(snapshot, name)
    if link.is_sent_plain:
        # Nothing tells a plain task that was lost from one that is still running.
        return _continue_run(snapshot, at, event, [requeue(link, at)])
    if link.state == "STARTED" or (link.state == "QUEUED" and not snapshot.run.cancelled):
        return None
    if is_unmatched(link) or link.parked_by == "restored":
        changed = _run_as_new(link, at)
    elif link.parked_by == "crash":
        changed = requeue(replace(link, rerun_at=at.now, redelivered=False), at)
    elif link.parked_by in ASKING:
        changed = requeue(link, at)
    elif link.parked_by == "missing":
        changed = requeue(replace(link, begun=None), at)
    elif link.parked_by == "changed" and link.resolved:
        changed = requeue(replace(link, resolved=None), at)
    elif link.parked_by == "changed" and link.suspect:
        changed = requeue(replace(link, suspect=None), at)
    else:
        advice = "Use resume for a stopped run, or rewind to repeat a committed link."
        raise refusal(snapshot, link, f"It is {link.state}, not parked after a crash or over a changed list. {advice}")
    return _continue_run(snapshot, at, event, [changed])


def rerun_unmatched(parent: str | None, snapshot: Snapshot, at: Moment, event: Event) -> RunUpdate | None:
    """Let every link run that has parked over its list, or over what it sends: one link and its members, or all."""
    if parent is not None:
        find_link(snapshot, parent)
    # The undo of a skipped link parks in the same way, over another question.
    members = (link for link in counted_links(snapshot) if link.plan.parent and parent in (None, link.plan.parent))
    held = [link for link in members if is_unmatched(link) or link.parked_by == "restored"]
    senders = (link for link in snapshot.links if parent in (None, link.plan.parent, link.name))
    changed = [_run_as_new(link, at) for link in held] + [requeue(s, at) for s in senders if s.parked_by in ASKING]
    return _continue_run(snapshot, at, event, changed) if changed else None


def is_unmatched(link: Link) -> bool:
    """Return whether a link has parked as an unmatched member, or will when the run reaches it."""
    return link.unmatched is not None and link.state in ("PARKED", "PENDING")


def _run_as_new(link: Link, at: Moment) -> Link:
    rerun_at = at.now if link.parked_by == "restored" else link.rerun_at
    # A pending link keeps its state, so only the count of writes shows others that it has changed.
    link = replace(_renumber(link), unmatched=None, suspect=None, rerun_at=rerun_at, writes=link.writes + 1)
    return enqueue(_reset_budgets(link), at, link.plan.delay, link.plan.not_before) if link.state == "PARKED" else link


def skip(name: str, result: bytes, snapshot: Snapshot, at: Moment, event: Event) -> RunUpdate:
    """Commit a failed or parked link with a result given by hand."""
    link = find_link(snapshot, name)
    if link.state not in ("FAILURE", "PARKED"):
        raise refusal(snapshot, link, f"It is {link.state}. Only a failed or parked link can be skipped.")
    if link.is_tolerated:
        raise refusal(snapshot, link, "The run has gone on without it. To run it again, rewind to it.")
    _refuse_doubt(snapshot, link)
    if link.revisit == "check":
        raise refusal(
            snapshot, link, "It has committed, and only its inputs are in question. Call accept_inputs or rewind."
        )
    skipped = replace(
        move_to(link, "SUCCESS"),
        skipped=True,
        spent=link.is_spent or link.unmatched is None,  # a person may have done its work
        result=replace(link.result, fingerprint=None, dropped=False, attempt=None),
        revisit=None,
        begun=None,
        resolved=None,
        error=None,
        parked_by=None,
        finished_at=at.now,
    )
    return _continue_run(snapshot, at, event, [skipped], {(name, "result"): result})


def accept_inputs(name: str, snapshot: Snapshot, at: Moment, event: Event) -> RunUpdate | None:
    """Take a link's changed inputs as the ones that it read, and go on."""
    link = find_link(snapshot, name)
    result = replace(link.result, fingerprint=link.result.offered, offered=None)
    accepted = replace(link, result=result, error=None, parked_by=None)
    if link.revisit == "check" and link.state in ("PARKED", "FAILURE"):
        return _continue_run(snapshot, at, event, [replace(move_to(accepted, "SUCCESS"), revisit=None)])
    if link.parked_by == "inputs":
        return _continue_run(snapshot, at, event, [requeue(accepted, at)])
    if link.state == "SUCCESS" and link.result.fingerprint:
        return None
    raise refusal(snapshot, link, f"It is {link.state}, and has not parked over its inputs.")


def rewind(name: str, snapshot: Snapshot, at: Moment, event: Event, *, forgets: bool = False) -> RunUpdate | None:
    """Queue a link again, and clear the results of it and of all that depends on it."""
    target = find_link(snapshot, name)
    undone = cleared_by(snapshot.links, [name])
    _refuse_running(snapshot, undone)
    if target.state == "PENDING":
        raise refusal(snapshot, target, "The run has not reached it. Rewind to an earlier link, or resume.")
    if target.state == "QUEUED" and target.finished_at is None and not forgets:
        if not snapshot.run.halted:
            return None
        if target.is_sent_plain:  # no cancel has stopped its message
            return _continue_run(snapshot, at, event, [])
    return restart(undone, snapshot, at, event)


def cleared_by(links: Sequence[Link], names: Collection[str]) -> list[Link]:
    """Return the links that a rewind to these runs again. A member that has ended early starts again where it did."""
    while True:
        cleared = downstream_of(links, *names)
        ended = {link.ended_member for link in cleared} - {None}
        reached = {link.name for link in cleared}
        if not (more := {link.name for link in links if link.ended_member in ended} - reached):
            return cleared
        names = {*names, *more}


def restart(
    undone: Sequence[Link], snapshot: Snapshot, at: Moment, event: Event, also: Iterable[Link] = ()
) -> RunUpdate:
    """Clear these links, and queue those of them that wait for nothing. Those in `also` are only queued again."""
    _refuse_running(snapshot, undone)
    names = {link.name for link in undone}
    for link in snapshot.links:
        if link.ends_run and link.name not in names:
            raise refusal(
                snapshot, link, "It ended the run, so nothing else would start. Rewind to it, or to before it."
            )
    for link in undone:
        if link.plan.parent in names:
            _refuse_doubt(snapshot, link)
    needed = refuse_dropped(snapshot, snapshot.links, undone)
    kept = {link.name for link in snapshot.links if link.has_released} - names
    spent = spent_among(undone)
    undone = [replace(link, spent=link.name in spent) for link in undone]
    changed = [_start_again(link, kept, at) for link in undone if link.plan.parent not in names]
    changed += [requeue(link, at) for link in also if link.name not in names]
    # A link that runs again may choose another replacement. The members' calls stay, to match it with.
    dropped = tuple(link.name for link in undone if link.plan.parent in names)
    kinds: tuple[ValueKind, ...] = ("result", "retry", "retry keywords")
    has_values = (link for link in undone if link.state != "PENDING" or link.is_bypassed or snapshot.run.undo)
    values: Values = {(link.name, kind): None for link in has_values for kind in kinds}
    update = _continue_run(snapshot, at, event, changed, values, dropped)
    fields = update.fields | {"tolerated_in": count_tolerated(one for one in snapshot.links if one.name not in names)}
    return replace(update, depends_on=(*update.depends_on, *needed), rewinds=True, fields=fields)


def _start_again(link: Link, kept: set[str], at: Moment) -> Link:
    blockers = len(set(link.plan.after) - kept)
    if not blockers and link.state != "PENDING":
        return _clear_outcome(requeue(link, at))
    cleared = _clear_outcome(_reset_budgets(link))
    return replace(move_to(cleared, "PENDING"), blockers=blockers, queued_at=None, due_at=None)


def _refuse_running(snapshot: Snapshot, links: Iterable[Link]) -> None:
    for link in links:
        if link.state == "STARTED":
            raise refusal(snapshot, link, "It is running. Cancel the run, wait for the link to end, then rewind.")
        if link.blocked_by == CHILD:
            raise refusal(snapshot, link, "Its child run goes on. Cancel the run, wait for the child, then rewind.")


def signal(sent: Boundary, snapshot: Snapshot, event: Event) -> RunUpdate:
    """Store a signal, and wake the links that wait for it."""
    if snapshot.run.has_ended:
        raise InvalidAction(
            f"It has ended in {snapshot.run.state}, so nothing waits for a signal.", run_id=snapshot.run.id
        )
    name = address_of(sent)[1]
    addressed = () if name is None else (find_link(snapshot, name),)
    for link in addressed:
        if link.state == "SUCCESS":
            raise refusal(snapshot, link, "It has committed, so it waits for no signal.")
        if link.plan.child:
            raise refusal(snapshot, link, f"It stands for the child run {link.plan.child!r}. Signal that.")
    return RunUpdate(
        expected=snapshot.run,
        event=event,
        cancelled=snapshot.run.cancelled,
        signal=sent,
        wakes=tuple(wait.link for wait in snapshot.boundaries.values() if is_answer(sent, wait)),
        depends_on=addressed,
        if_not_ended=True,
    )


def find_link(snapshot: Snapshot, name: str) -> Link:
    """Return the link of this name, or raise `InvalidAction` with the nearest name."""
    for link in tasks_of(snapshot.links):
        if link.name == name:
            return link
    names = [link.name for link in tasks_of(snapshot.links)]
    advice = suggestion(str(name), names) if len(names) <= 50 else "status() lists its links."
    raise InvalidAction(f"It has no link named {name!r}. {advice}", run_id=snapshot.run.id)


def _continue_run(
    snapshot: Snapshot,
    at: Moment,
    event: Event,
    changed: Iterable[Link],
    values: Values | None = None,
    dropped: tuple[str, ...] = (),
) -> RunUpdate:
    links = {link.name: link for link in changed}
    ended_by = None if snapshot.run.ended_by in {*links, *dropped} else snapshot.run.ended_by
    if ended_by is not None:
        raise InvalidAction("It ended the run. To go on, rewind to it.", run_id=snapshot.run.id, link=ended_by)
    is_overdue = snapshot.run.on_deadline == "cancelled"
    stays_cancelled = is_overdue and event.action != "resume"
    if snapshot.run.halted and not stays_cancelled:
        # Workers have dropped their messages, and sweepers may have taken them out of the outbox or out of line.
        # A plain task's message cannot be dropped, so that one is still on its way.
        settled = {*links, *dropped}
        for link in snapshot.links:
            if (
                (link.state == "QUEUED" or link.blocked_by)
                and link.name not in settled
                and not (link.plan.kind == "plain" and link.outbox.sends)
            ):
                links[link.name] = requeue(link, at)
    touched = {*links, *dropped}
    return RunUpdate(
        expected=snapshot.run,
        event=event,
        cancelled=stays_cancelled,
        fields={"on_deadline": None} if is_overdue and not stays_cancelled else {},
        links=tuple(links.values()),
        values=values or {},
        dropped=dropped,
        depends_on=tuple(link for link in snapshot.links if link.name in touched),
        whole_run=snapshot.run.halted,  # a link that is queued meanwhile would never be sent
    )


def requeue(link: Link, at: Moment) -> Link:
    """Queue a link again, with a new task id and fresh retry and crash budgets."""
    return enqueue(_reset_budgets(link), at, not_before=link.due_at if link.state == "QUEUED" else None)


def _reset_budgets(link: Link) -> Link:
    # Workers discard a revoked task id for hours, and result backends remember a failed one.
    task_id = str(uuid.uuid4())
    return replace(
        _renumber(link),
        task_id=task_id,
        retries=0,
        crashes=0,
        error=None,
        parked_by=None,
        lane=None,
        asked_at=None,
        blocked_at=None,
    )


def _renumber(link: Link) -> Link:
    attempts = link.attempts_when_restarted
    return link if attempts == link.attempts else replace(link, attempts=attempts, spent=link.is_spent)


def _clear_outcome(link: Link) -> Link:
    return replace(
        link,
        retry_options=None,
        skipped=False,
        ends_run=False,
        ended_member=None,
        replaced_by=None,
        started_at=None,
        finished_at=None,
        worker=None,
        done=None,
        total=None,
        result=ResultInfo(renewable=link.result.renewable, lost=link.result.lost),
        revisit=None,
        asked_at=None,
        redelivered=False,
        begun=without_positions(link.begun),
    )


def refuse_dropped(snapshot: Snapshot, links: Sequence[Link], to_run: Sequence[Link]) -> list[Link]:
    """Raise if a link that is to run needs a result that `ckpt_keep_result` has dropped. Return those that it may."""
    needed = []
    by_name, again = {link.name: link for link in links}, {link.name for link in to_run}
    pending = {name for link in to_run if not link.plan.immutable for name in link.plan.after} - again
    while pending:
        source = by_name[pending.pop()]
        if source.result.dropped:
            raise refusal(snapshot, source, "Its result is needed, and was dropped by ckpt_keep_result. Rewind to it.")
        needed += [source] if source.result.transient else []
        pending |= set(sources_of(source)) - again
    return needed


def _refuse_doubt(snapshot: Snapshot, link: Link) -> None:
    if link.doubt is not None:
        raise refusal(snapshot, link, f"Its effect {link.doubt!r} is in doubt. Resolve that first.")


def refusal(snapshot: Snapshot, link: Link, message: str) -> InvalidAction:
    """Return the error that refuses an action on a link."""
    return InvalidAction(message, run_id=snapshot.run.id, link=link.name)

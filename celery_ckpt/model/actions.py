"""What each operator action does to a run. None means that it is already in effect."""

import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence

from celery_ckpt.errors import InvalidAction
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.copying import replace
from celery_ckpt.model.graph import from_here_on, sources_of, spliced, tasks_of
from celery_ckpt.model.items import without_positions
from celery_ckpt.model.members import spent_among
from celery_ckpt.model.records import Event, Link, Snapshot, ValueKind
from celery_ckpt.model.replanning import replanned
from celery_ckpt.model.requests import Amendment
from celery_ckpt.model.transitions import Moment, moved, queued
from celery_ckpt.settings import suggestion

Values = Mapping[tuple[str, ValueKind], bytes | None]


def resume(seen: Snapshot, at: Moment, event: Event, leaving: Collection[str] = ()) -> Amendment | None:
    if seen.run.state == "IGNORED":
        stopped = next(link for link in seen.links if link.state == "IGNORED")
        raise refusal(seen, stopped, "It raised Ignore to stop the run. To run it again, rewind to it.")
    stuck = [
        link
        for link in seen.links
        if link.state in ("FAILURE", "PARKED")
        and link.parked_by not in ("crash", "unmatched")
        and link.name not in leaving
    ]
    if seen.run.state == "SUCCESS" or not (stuck or seen.run.cancelled):
        return None
    return _going_on(seen, at, event, [again(link, at) for link in stuck])


def cancel(seen: Snapshot, at: Moment, event: Event) -> Amendment | None:
    if seen.run.state in ("SUCCESS", "IGNORED"):
        raise InvalidAction(f"It has ended in {seen.run.state}, so nothing is left to cancel.", run_id=seen.run.id)
    if seen.run.cancelled:
        return None
    return Amendment(seen=seen.run, event=event, cancelled=True, any_revision=True)


def rerun(name: str, seen: Snapshot, at: Moment, event: Event) -> Amendment | None:
    link = find(seen, name)
    if link.state == "QUEUED" and link.kind != "checkpointed" and link.sends:
        # Nothing tells a plain task that was lost from one that is still running.
        return _answered(
            seen, at, event, [link], [again(replace(link, attempts=link.attempts + 1, spent=link.is_spent), at)]
        )
    if link.state == "STARTED" or (link.state == "QUEUED" and not seen.run.cancelled):
        return None
    if _is_held(link) or link.parked_by == "restored":
        changed = _as_new(link, at)
    elif link.parked_by == "crash":
        changed = again(replace(link, rerun_at=at.now, redelivered=False), at)
    elif link.parked_by == "missing":
        changed = again(replace(link, begun=None), at)
    else:
        advice = "Use resume for a stopped run, or rewind to repeat a committed link."
        raise refusal(seen, link, f"It is {link.state}, not parked after a crash or over a changed list. {advice}")
    return _answered(seen, at, event, [link], [changed])


def rerun_unmatched(parent: str | None, seen: Snapshot, at: Moment, event: Event) -> Amendment | None:
    """Let every member run that has parked over its list: those of one link's replacement, or all."""
    if parent is not None:
        find(seen, parent)
    members = (link for link in seen.links if parent in (None, link.parent))
    held = [link for link in members if _is_held(link) or link.parked_by == "restored"]
    return _answered(seen, at, event, held, [_as_new(link, at) for link in held]) if held else None


def _is_held(link: Link) -> bool:
    """Whether it has parked as an unmatched member, or will when the run reaches it."""
    return link.unmatched is not None and link.state in ("PARKED", "PENDING")


def _as_new(link: Link, at: Moment) -> Link:
    link = replace(link, unmatched=None, rerun_at=at.now if link.parked_by == "restored" else link.rerun_at)
    return queued(_fresh(link), at, link.delay, link.not_before) if link.state == "PARKED" else link


def skip(name: str, result: bytes, seen: Snapshot, at: Moment, event: Event) -> Amendment:
    link = find(seen, name)
    if link.state not in ("FAILURE", "PARKED"):
        raise refusal(seen, link, f"It is {link.state}. Only a failed or parked link can be skipped.")
    _refuse_doubt(seen, link)
    if link.revisit == "check":
        raise refusal(
            seen, link, "It has committed, and only its inputs are in question. Call accept_inputs or rewind."
        )
    skipped = moved(
        replace(link, revisit=None, fingerprint=None, dropped=False, begun=None, result_attempt=None),
        "SUCCESS",
        skipped=True,
        spent=link.is_spent or link.unmatched is None,  # a person may have done its work
        error=None,
        parked_by=None,
        finished_at=at.now,
    )
    return _answered(seen, at, event, [link], [skipped], {(name, "result"): result})


def accept_inputs(name: str, seen: Snapshot, at: Moment, event: Event) -> Amendment | None:
    link = find(seen, name)
    accepted = replace(link, fingerprint=link.offered, offered=None, error=None, parked_by=None)
    if link.revisit == "check" and link.state in ("PARKED", "FAILURE"):
        return _answered(seen, at, event, [link], [moved(accepted, "SUCCESS", revisit=None)])
    if link.parked_by == "inputs":
        return _answered(seen, at, event, [link], [again(accepted, at)])
    if link.state == "SUCCESS" and link.fingerprint:
        return None
    raise refusal(seen, link, f"It is {link.state}, and has not parked over its inputs.")


def rewind(name: str, seen: Snapshot, at: Moment, event: Event, *, forgets: bool = False) -> Amendment | None:
    target = find(seen, name)
    undone = from_here_on(seen.links, name)
    for link in undone:
        if link.state == "STARTED":
            raise refusal(seen, link, "It is running. Cancel the run, wait for the link to end, then rewind.")
    if target.state == "PENDING":
        raise refusal(seen, target, "The run has not reached it. Rewind to an earlier link, or resume.")
    if target.state == "QUEUED" and target.finished_at is None and not (seen.run.halted or forgets):
        return None
    names = {link.name for link in undone}
    for link in seen.links:
        if link.ends_run and link.name not in names:
            raise refusal(seen, link, "It ended the run, so nothing else would start. Rewind to it, or to before it.")
    for link in undone:
        if link.parent in names:
            _refuse_doubt(seen, link)
    refuse_dropped(seen, seen.links, undone)
    kept = {link.name for link in seen.links if link.committed} - names
    spent = spent_among(undone)
    undone = [replace(link, spent=link.name in spent) for link in undone]
    changed = [again(_wiped(undone[0]), at)]
    changed += [
        moved(_fresh(_wiped(link)), "PENDING", blockers=len(set(link.after) - kept), queued_at=None, due_at=None)
        for link in undone[1:]
        if link.parent not in names
    ]
    # A link that runs again may choose another replacement. The members' calls stay, to match it with.
    dropped = tuple(link.name for link in undone if link.parent in names)
    kinds: tuple[ValueKind, ...] = ("result", "retry", "retry keywords")
    values: Values = {(link.name, kind): None for link in undone for kind in kinds if link.state != "PENDING"}
    return _going_on(seen, at, event, changed, values, dropped)


def signal(sent: Boundary, seen: Snapshot, event: Event) -> Amendment:
    if seen.run.state in ("SUCCESS", "IGNORED"):
        raise InvalidAction(f"It has ended in {seen.run.state}, so nothing waits for a signal.", run_id=seen.run.id)
    wakes = tuple(wait.link for wait in seen.boundaries.values() if (wait.kind, wait.digest) == ("wait", sent.name))
    return Amendment(
        seen=seen.run, event=event, cancelled=seen.run.cancelled, signal=sent, wakes=wakes, any_revision=True
    )


def find(seen: Snapshot, name: str) -> Link:
    for link in tasks_of(seen.links):
        if link.name == name:
            return link
    names = [link.name for link in tasks_of(seen.links)]
    advice = suggestion(str(name), names) if len(names) <= 50 else "status() lists its links."
    raise InvalidAction(f"It has no link named {name!r}. {advice}", run_id=seen.run.id)


def check_attempt(seen: Snapshot, name: str, attempt: object) -> None:
    """Refuse an answer that was given for another attempt than the link's last."""
    link = find(seen, name)
    if type(attempt) is not int:
        raise refusal(seen, link, f"An attempt is a whole number, not {attempt!r:.40}.")
    if attempt != link.attempts:
        raise refusal(
            seen, link, f"It has moved on since attempt {attempt}: its last is {link.attempts}. Look at it again."
        )


def forecast(seen: Snapshot, amendment: Amendment | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The links whose results are reused, and those that the amendment sets on their way to running."""
    links = {link.name: link for link in (*seen.links, *(amendment.links if amendment else ()))}
    if amendment and amendment.plan:
        links = {link.name: link for link in spliced(replanned(seen.links, amendment.plan))}
    for name in amendment.dropped if amendment else ():
        del links[name]
    reuses = tuple(link.name for link in tasks_of(list(links.values())) if link.committed and link.revisit != "renew")
    if amendment is None or amendment.cancelled or (amendment.signal and not amendment.wakes):
        return reuses, ()
    blocked: set[str] = set()
    kept = set(reuses)
    for link in links.values():
        if link.state in ("FAILURE", "PARKED", "IGNORED") or _is_held(link) or not blocked.isdisjoint(link.after):
            blocked.add(link.name)
    runs = (link for link in tasks_of(list(links.values())) if link.name not in kept and link.name not in blocked)
    return reuses, tuple(link.name for link in runs)


def _answered(
    seen: Snapshot,
    at: Moment,
    event: Event,
    asked: Sequence[Link],
    changed: Sequence[Link],
    values: Values | None = None,
) -> Amendment:
    """Go on with an answer about these links alone. Lifting a cancel queues others, so then all must stand still."""
    return replace(_going_on(seen, at, event, changed, values), judged_by=() if seen.run.halted else tuple(asked))


def _going_on(
    seen: Snapshot,
    at: Moment,
    event: Event,
    changed: Iterable[Link],
    values: Values | None = None,
    dropped: tuple[str, ...] = (),
) -> Amendment:
    links = {link.name: link for link in changed}
    ended_by = None if seen.run.ended_by in {*links, *dropped} else seen.run.ended_by
    if ended_by is not None:
        raise InvalidAction("It ended the run. To go on, rewind to it.", run_id=seen.run.id, link=ended_by)
    if seen.run.halted:
        # Workers have dropped their messages, and sweepers may have taken them out of the outbox.
        # A plain task's message cannot be dropped, so that one is still on its way.
        settled = {*links, *dropped}
        for link in seen.links:
            if link.state == "QUEUED" and link.name not in settled and not (link.kind == "plain" and link.sends):
                links[link.name] = again(link, at)
    return Amendment(seen=seen.run, event=event, links=tuple(links.values()), values=values or {}, dropped=dropped)


def again(link: Link, at: Moment) -> Link:
    return queued(_fresh(link), at, not_before=link.due_at if link.state == "QUEUED" else None)


def _fresh(link: Link) -> Link:
    # Workers discard a revoked task id for hours, and result backends remember a failed one.
    task_id = str(uuid.uuid4())
    return replace(link, task_id=task_id, retries=0, crashes=0, error=None, parked_by=None, lane=None, asked_at=None)


def _wiped(link: Link) -> Link:
    return replace(
        link,
        retry_options=None,
        skipped=False,
        ends_run=False,
        replaced_by=None,
        started_at=None,
        finished_at=None,
        worker=None,
        done=None,
        total=None,
        fingerprint=None,
        offered=None,
        revisit=None,
        asked_at=None,
        transient=None,
        dropped=False,
        result_attempt=None,
        redelivered=False,
        begun=without_positions(link.begun),
    )


def refuse_dropped(seen: Snapshot, links: Sequence[Link], to_run: Sequence[Link]) -> None:
    by_name, again = {link.name: link for link in links}, {link.name for link in to_run}
    pending = {name for link in to_run if not link.immutable for name in link.after} - again
    while pending:
        source = by_name[pending.pop()]
        if source.dropped:
            raise refusal(seen, source, "Its result is needed, and was dropped by ckpt_keep_result. Rewind to it.")
        pending |= set(sources_of(source)) - again


def _refuse_doubt(seen: Snapshot, link: Link) -> None:
    if link.doubt is not None:
        raise refusal(seen, link, f"Its effect {link.doubt!r} is in doubt. Resolve that first.")


def refusal(seen: Snapshot, link: Link, message: str) -> InvalidAction:
    return InvalidAction(message, run_id=seen.run.id, link=link.name)

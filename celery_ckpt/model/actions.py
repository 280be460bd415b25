"""What each operator action does to a run. None means that it is already in effect."""

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import replace

from celery_ckpt.errors import InvalidAction
from celery_ckpt.model.graph import from_here_on
from celery_ckpt.model.records import Event, Link, Snapshot, ValueKind
from celery_ckpt.model.requests import Amendment
from celery_ckpt.model.transitions import Moment, moved, queued, released
from celery_ckpt.settings import suggestion

Values = Mapping[tuple[str, ValueKind], bytes | None]


def resume(seen: Snapshot, at: Moment, event: Event) -> Amendment | None:
    if seen.run.state == "IGNORED":
        stopped = next(link for link in seen.links if link.state == "IGNORED")
        raise _refusal(seen, stopped, "It raised Ignore to stop the run. To run it again, rewind to it.")
    stuck = [
        link for link in seen.links if link.state == "FAILURE" or (link.state == "PARKED" and link.parked_by != "crash")
    ]
    if seen.run.state == "SUCCESS" or not (stuck or seen.run.cancelled):
        return None
    return _going_on(seen, at, event, [_again(link, at) for link in stuck])


def cancel(seen: Snapshot, at: Moment, event: Event) -> Amendment | None:
    if seen.run.state in ("SUCCESS", "IGNORED"):
        raise InvalidAction(f"It has ended in {seen.run.state}, so nothing is left to cancel.", run_id=seen.run.id)
    if seen.run.cancelled:
        return None
    return Amendment(seen=seen.run, event=event, cancelled=True, any_revision=True)


def rerun(name: str, seen: Snapshot, at: Moment, event: Event) -> Amendment | None:
    link = find(seen, name)
    if link.state == "STARTED" or (link.state == "QUEUED" and not seen.run.cancelled):
        return None
    if link.parked_by != "crash":
        advice = "Use resume for a stopped run, or rewind to repeat a committed link."
        raise _refusal(seen, link, f"It is {link.state}, not parked after a crash. {advice}")
    return _going_on(seen, at, event, [_again(link, at)])


def skip(name: str, result: bytes, seen: Snapshot, at: Moment, event: Event) -> Amendment:
    link = find(seen, name)
    if link.state not in ("FAILURE", "PARKED"):
        raise _refusal(seen, link, f"It is {link.state}. Only a failed or parked link can be skipped.")
    successors = set(link.successors)
    changed = [moved(link, "SUCCESS", skipped=True, error=None, parked_by=None, finished_at=at.now)]
    changed += [
        released(replace(other, blockers=other.blockers - 1), at) for other in seen.links if other.name in successors
    ]
    return _going_on(seen, at, event, changed, {(name, "result"): result})


def rewind(name: str, seen: Snapshot, at: Moment, event: Event) -> Amendment | None:
    target = find(seen, name)
    undone = from_here_on(seen.links, name)
    for link in undone:
        if link.state == "STARTED":
            raise _refusal(seen, link, "It is running. Cancel the run, wait for the link to end, then rewind.")
    if target.state == "PENDING":
        raise _refusal(seen, target, "The run has not reached it. Rewind to an earlier link, or resume.")
    if target.state == "QUEUED" and target.finished_at is None and not seen.run.cancelled:
        return None
    kept = {link.name for link in seen.links if link.state == "SUCCESS"} - {link.name for link in undone}
    changed = [_again(_wiped(target), at)]
    changed += [
        moved(_fresh(_wiped(link)), "PENDING", blockers=len(set(link.after) - kept), queued_at=None, due_at=None)
        for link in undone[1:]
    ]
    kinds: tuple[ValueKind, ...] = ("result", "retry")
    values: Values = {(link.name, kind): None for link in undone for kind in kinds if link.state != "PENDING"}
    return _going_on(seen, at, event, changed, values)


def find(seen: Snapshot, name: str) -> Link:
    for link in seen.links:
        if link.name == name:
            return link
    names = [link.name for link in seen.links]
    advice = suggestion(str(name), names) if len(names) <= 50 else "status() lists its links."
    raise InvalidAction(f"It has no link named {name!r}. {advice}", run_id=seen.run.id)


def forecast(seen: Snapshot, amendment: Amendment | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The links whose results are reused, and those that the amendment sets on their way to running."""
    links = {link.name: link for link in (*seen.links, *(amendment.links if amendment else ()))}
    reuses = tuple(name for name, link in links.items() if link.state == "SUCCESS")
    if amendment is None or amendment.cancelled:
        return reuses, ()
    clear = set(reuses)
    runs = []
    for link in links.values():
        if link.state in ("PENDING", "QUEUED", "STARTED") and clear.issuperset(link.after):
            clear.add(link.name)
            runs.append(link.name)
    return reuses, tuple(runs)


def _going_on(
    seen: Snapshot, at: Moment, event: Event, changed: Iterable[Link], values: Values | None = None
) -> Amendment:
    links = {link.name: link for link in changed}
    if seen.run.cancelled:
        # Workers have dropped their messages, and sweepers may have taken them out of the outbox.
        for link in seen.links:
            if link.state == "QUEUED" and link.name not in links:
                links[link.name] = _again(link, at)
    ended_by = None if seen.run.ended_by in links else seen.run.ended_by
    return Amendment(seen=seen.run, event=event, links=tuple(links.values()), values=values or {}, ended_by=ended_by)


def _again(link: Link, at: Moment) -> Link:
    return queued(_fresh(link), at, not_before=link.due_at if link.state == "QUEUED" else None)


def _fresh(link: Link) -> Link:
    # Workers discard a revoked task id for hours, and result backends remember a failed one.
    task_id = str(uuid.uuid4())
    return replace(link, task_id=task_id, retries=0, crashes=0, error=None, parked_by=None, lane=None)


def _wiped(link: Link) -> Link:
    return replace(link, retry_options=None, skipped=False, started_at=None, finished_at=None, worker=None)


def _refusal(seen: Snapshot, link: Link, message: str) -> InvalidAction:
    return InvalidAction(message, run_id=seen.run.id, link=link.name)

"""Says what an operator's update leads to: the links that it reuses, runs and answers."""

from celery_ckpt.model.actions import is_unmatched
from celery_ckpt.model.commands import RunUpdate
from celery_ckpt.model.graph import merge_plan, splice_replacements, tasks_of
from celery_ckpt.model.records import NEEDS_ANSWER, Snapshot


def preview(snapshot: Snapshot, update: RunUpdate | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the links whose results an update reuses, and those that then run with nobody's help."""
    links = {link.name: link for link in (*snapshot.links, *(update.links if update else ()))}
    if update and update.plan:
        links = {link.name: link for link in splice_replacements(merge_plan(snapshot.links, update.plan))}
    for name in update.dropped if update else ():
        del links[name]
    links |= {link.name: link for link in (update.added.links if update and update.added else ())}
    if (update.fields if update else {}).get("undo", snapshot.run.undo) is not None:
        links = {name: link for name, link in links.items() if link.plan.undoes is not None}
    reuses = tuple(link.name for link in tasks_of(list(links.values())) if link.committed and link.revisit != "renew")
    if update is None or update.cancelled or (update.signal and not update.wakes):
        return reuses, ()
    blocked = {wait.link for wait in snapshot.boundaries.values() if wait.kind == "wait"}
    blocked -= {*update.wakes, *(link.name for link in update.links)}
    is_resume = update.event.action == "resume"
    unanswered = {link.name for link in snapshot.links if is_resume and link.parked_by in NEEDS_ANSWER}
    kept = {*reuses, *(name for name, link in links.items() if link.ended_member)}
    for link in links.values():
        if (
            (link.state in ("FAILURE", "PARKED", "IGNORED") and not link.is_tolerated)
            or is_unmatched(link)
            or any(name in blocked or name in unanswered for name in link.plan.after)
        ):
            blocked.add(link.name)
    runs = (link for link in tasks_of(list(links.values())) if link.name not in kept and link.name not in blocked)
    return reuses, tuple(link.name for link in runs)


def delivered_to(snapshot: Snapshot, update: RunUpdate | None) -> tuple[str, ...]:
    """Return the links that a signal answers: those that wait for it, and whose time has not run out."""
    woken = set(update.wakes if update else ())
    waits = (
        (link.name, snapshot.boundaries[link.name, link.awaits or ""]) for link in snapshot.links if link.name in woken
    )
    return tuple(name for name, wait in waits if wait.until is None or snapshot.now <= wait.until)

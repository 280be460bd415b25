"""Works out what starting an undo, stopping at a point of no return, and a redo do to a run's links.

From the start of an undo until a redo, the run's own links stand still and count for nothing. Its state follows from
the undo links alone, so those are ordinary links.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from celery_ckpt.model import actions
from celery_ckpt.model.boundaries import KEPT_ON_REWIND, KEY, Boundary, BoundaryKey
from celery_ckpt.model.commands import Plan, RunUpdate
from celery_ckpt.model.records import Event, Link, Snapshot, Undo
from celery_ckpt.model.transitions import Moment, count_moves, move_to


def begin_undo(snapshot: Snapshot, event: Event, why: Undo, plan: Plan) -> RunUpdate:
    """Stop the run's links for good, lift its cancel and its deadline, and add the links that reverse it."""
    run = snapshot.run
    stopped = {link.name: _stopped(link) for link in snapshot.links}
    changed = [link for link in snapshot.links if stopped[link.name] != link]
    return RunUpdate(
        expected=run,
        event=event,
        links=tuple(stopped[link.name] for link in changed),
        depends_on=tuple(changed),
        whole_run=True,
        added=plan,
        recount=count_moves([(link, None) for link in stopped.values()]),
        fields={"undo": why, "deadline": None, "on_deadline": None, "overdue": False},
        retired_notices=tuple(notice for notice in run.notices if notice.kind == "deadline"),
    )


def _stopped(link: Link) -> Link:
    link = replace(link, doubt=None)  # only a block's, which has been settled
    if link.revisit:
        return replace(move_to(move_to(link, "PENDING"), "SUCCESS"), revisit=None, error=None)
    if link.state in ("QUEUED", "WAITING"):
        return replace(move_to(link, "PENDING"), blockers=1)  # which nothing takes away but a redo
    return replace(link, state="FAILURE", parked_by=None) if link.parked_by == "no return" else link


def park_instead(snapshot: Snapshot, event: Event, link: Link) -> RunUpdate:
    """Park the failed link of a run that cannot be reversed. The event has the error that says why."""
    parked = replace(move_to(link, "PARKED"), parked_by="no return", error=event.error)
    return RunUpdate(expected=snapshot.run, event=event, links=(parked,), depends_on=(link,), whole_run=True)


def redo(snapshot: Snapshot, at: Moment, event: Event, reversed_links: Collection[str]) -> tuple[RunUpdate, list[Link]]:
    """Drop the undo links, and rewind to all that was reversed or unfinished. Also return the links that run again."""
    undo_links = [link for link in snapshot.links if link.plan.undoes is not None]
    own = replace(snapshot, links=tuple(link for link in snapshot.links if link.plan.undoes is None))
    starts = [one.name for one in own.links if one.name in reversed_links or one.state != "SUCCESS" or one.ends_run]
    cleared = actions.cleared_by(own.links, starts)
    update = actions.restart(cleared, own, at, event)
    update = replace(
        update,
        dropped=(*update.dropped, *(link.name for link in undo_links)),
        depends_on=(*update.depends_on, *undo_links),
        whole_run=True,
        recount=count_moves([(None, link) for link in own.links]),
        fields=update.fields | {"undo": None, "redos": snapshot.run.redos + 1, "redone_at": at.now},
    )
    return update, cleared


def new_keys(
    reversed_links: Iterable[str], records: Iterable[Boundary], generation: int, now: float
) -> dict[BoundaryKey, Boundary | None]:
    """Return the changes that give reversed links new keys: their own, their effects' and blocks', and their sends'."""
    changes: dict[BoundaryKey, Boundary | None] = {
        (link, KEY): Boundary(link=link, name=KEY, kind="key", state="done", generation=generation, at=now)
        for link in reversed_links
    }
    for one in records:
        forgotten = replace(one, state="forgotten", generation=one.generation + 1, data=None, at=now)
        changes[one.key] = forgotten if one.kind in KEPT_ON_REWIND else None
    return changes

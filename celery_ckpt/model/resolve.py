"""Works out what an operator's answers and rewinds do to a link's effects and atomic blocks."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from celery_ckpt.errors import InvalidAction
from celery_ckpt.model import actions
from celery_ckpt.model.boundaries import KEPT_ON_REWIND, Boundary, BoundaryKey, answers_to, signal_key
from celery_ckpt.model.commands import RunUpdate
from celery_ckpt.model.records import Event, Snapshot
from celery_ckpt.model.transitions import Moment


def resolve_effect(
    effect: Boundary, result: bytes | None, snapshot: Snapshot, at: Moment, event: Event, *, has_retried: bool
) -> RunUpdate:
    """Settle a doubt, and queue the link again. `result` is None if the effect did not happen.

    `has_retried` says that the link has ever had a retry. A cancel stands: settling a doubt is no order to go on.
    """
    link = asked = actions.find_link(snapshot, effect.link)
    if link.state == "STARTED":
        raise actions.refusal(snapshot, link, "It is running, so its call may be in flight. Wait for it to stop.")
    if effect.kind == "atomic" and result is None and link.doubt != effect.name:
        raise actions.refusal(
            snapshot, link, f"{effect.name!r} is an atomic block, which settles itself. Resume the run."
        )
    settled = replace(effect, state="void", until=None, data=result, at=at.now)
    settled = settled if result is None else replace(settled, state="done", began_at=effect.at)
    link = replace(link, doubt=None if link.doubt == effect.name else link.doubt, writes=link.writes + 1)
    if result is not None and has_retried:  # the body may pick its branch by its retries, or by their arguments
        link = replace(link, resolved=effect.name)
    # A retry that is queued already starts afresh too, or the body might take its fallback.
    if link.state in ("PARKED", "FAILURE", "WAITING", "QUEUED") and snapshot.run.ended_by is None:
        link = actions.requeue(link, at)
    return RunUpdate(
        expected=snapshot.run,
        event=event,
        cancelled=snapshot.run.cancelled,
        ended_by=snapshot.run.ended_by,
        links=(link,),
        boundaries={settled.key: settled},
        depends_on=(asked,),
    )


def clear_boundaries(boundaries: Iterable[Boundary]) -> dict[BoundaryKey, Boundary | None]:
    """Return the changes that drop these boundaries, the signals that they used, and a link's own unread answer."""
    dropped: dict[BoundaryKey, Boundary | None] = {}
    for boundary in boundaries:
        dropped[boundary.key] = None
        if boundary.kind == "wait" and boundary.state == "done":
            dropped |= dict.fromkeys(answers_to(boundary))
        elif boundary.kind == "wait":
            dropped[signal_key(boundary.digest, boundary.link)] = None
    return dropped


def forget_effects(
    snapshot: Snapshot, wanted: Mapping[BoundaryKey, Boundary | None], now: float
) -> dict[BoundaryKey, Boundary]:
    """Return each effect or block in its next generation, which has a new key. Skip one that has it already."""
    changed, run_id = {}, snapshot.run.id
    doubts = {(link.name, link.doubt) for link in snapshot.links}
    for (link, name), boundary in wanted.items():
        if boundary is None or boundary.kind not in KEPT_ON_REWIND:
            raise InvalidAction(f"It has no effect or atomic block named {name!r} to forget.", run_id=run_id, link=link)
        if (boundary.kind == "effect" and boundary.state == "open") or (link, name) in doubts:
            raise InvalidAction(f"The effect {name!r} is in doubt. Resolve it first.", run_id=run_id, link=link)
        if boundary.state != "forgotten":
            generation = boundary.generation + 1
            changed[link, name] = replace(boundary, state="forgotten", generation=generation, data=None, at=now)
    return changed

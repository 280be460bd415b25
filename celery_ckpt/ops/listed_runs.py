"""Picks the runs for a resume or a cancel in bulk, and acts on one of them."""

from dataclasses import dataclass, field, replace
from itertools import islice

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.protocols import App
from celery_ckpt.engine.children import BY_PARENT
from celery_ckpt.errors import CheckpointError, InvalidAction, RunDamaged, StoreUnavailable
from celery_ckpt.model.bulk import Target, Verb
from celery_ckpt.model.records import RunRecord
from celery_ckpt.model.states import RunState
from celery_ckpt.ops.causes import UNRESOLVED
from celery_ckpt.ops.families import has_failed_parent
from celery_ckpt.ops.operators import acting_as, events_since, hold_to
from celery_ckpt.ops.queries import Filter, each_run
from celery_ckpt.ops.run import Request, Run, resume_listed
from celery_ckpt.ops.views import ActionResult

_UNCHANGED = ActionResult(False, (), ())
DEFAULT_RATE, DEFAULT_LIMIT = 10, 10_000
LEFT_BECAUSE = (
    "its work is done, and only its result could not be stored. "
    "Skip it, or resume that run by its id to do the work again."
)


@dataclass(frozen=True, kw_only=True)
class Order:
    """What is to be done to each run. With an `id`, it is done to none of them twice."""

    verb: Verb
    tolerated: bool = False
    reason: str | None = None
    who: str | None = None
    id: str | None = None


@dataclass(frozen=True)
class RunOutcome:
    """What an order did to one run, or would do."""

    id: str
    result: ActionResult = _UNCHANGED
    error: str | None = None  # why it was refused
    left: list[str] = field(default_factory=list)  # the links whose result was lost
    by_parent: bool = False  # its parent, which was in the same list, has resumed it
    failed_parent: str | None = None  # which needs a resume of its own


def matching_runs(app: App, verb: Verb, wanted: Filter, limit: int) -> tuple[list[RunRecord], bool]:
    """Return the newest runs that a verb takes under a filter, oldest first, and whether more match.

    Unless the filter names states, a cancel takes what is unfinished, and a resume what has failed.
    """
    failed: tuple[RunState, ...] = ("FAILURE", "SUCCESS") if wanted.tolerated else ("FAILURE",)
    states = wanted.states or (UNRESOLVED if verb == "cancel" or wanted.error else failed)
    found = list(islice(each_run(engine_of(app), replace(wanted, states=states), page=500), limit + 1))
    return [run for run in found[:limit][::-1] if not run.cancelled or "REVOKED" in wanted.states], len(found) > limit


def act_on(app: App, order: Order, target: Target, *, dry_run: bool = False) -> RunOutcome:
    """Carry out an order on one run. Only `StoreUnavailable` is raised, after which it may or may not have been.

    A resume is refused if someone has acted on the run, or its stopped links have moved, since it was listed.
    """
    run = acting_as(app, target.run, order.who, Request(order.id, target.revision) if order.id else None)
    try:
        return _act_on(run, order, target.revision, dry_run)
    except RunDamaged:
        return RunOutcome(run.id, error=f"run {run.id!r}: It is damaged, so it is left alone. `show` says what to do.")
    except StoreUnavailable:
        raise
    except CheckpointError as error:
        return RunOutcome(run.id, error=str(error))


def _act_on(run: Run, order: Order, revision: int, dry_run: bool) -> RunOutcome:
    store = run._engine.store
    record = store.read(run.id, ()).run  # this raises for a damaged run, which a cancel would give up for good
    try:
        if order.verb == "cancel":
            return RunOutcome(run.id, run.cancel(reason=order.reason, dry_run=dry_run))
        hold_to(run, revision)
        done, left = resume_listed(run, tolerated=order.tolerated, reason=order.reason, dry_run=dry_run)
    except InvalidAction:
        since = events_since(run, revision)
        is_done = any(event.request_id == order.id for event in since if order.id)
        by_parent = order.verb == "resume" and any(e.detail == BY_PARENT and e.action != "cancel" for e in since)
        if not (is_done or by_parent):
            raise
        left = [link.name for link in run.status().links if link.result_lost and order.verb == "resume"]
        return RunOutcome(run.id, ActionResult(is_done, (), ()), left=left, by_parent=not is_done)
    parent = record.parent_run if done.changed and has_failed_parent(store, record) else None
    return RunOutcome(run.id, done, left=left, failed_parent=parent)

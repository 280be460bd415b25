"""Proposes, starts and carries out bulk actions, which are kept in the store.

No process owns one. Whoever finds it due takes its next run for a lease, acts, and records the outcome. A run that is
taken twice is acted on once, because its history has the action's id.
"""

import json
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.protocols import App
from celery_ckpt.engine.core import log
from celery_ckpt.errors import InvalidAction, StoreRefused, StoreUnavailable, UnknownRun
from celery_ckpt.model.bulk import (
    HEAD,
    RUNS_IN_PART,
    BulkAction,
    Note,
    Target,
    Verb,
    dump_head,
    load_head,
    note_part,
    runs_part,
)
from celery_ckpt.model.formats import DAMAGE
from celery_ckpt.model.names import clean_text, is_name
from celery_ckpt.model.records import RunRecord
from celery_ckpt.ops.listed_runs import LEFT_BECAUSE, Order, RunOutcome, act_on
from celery_ckpt.ops.text import format_names
from celery_ckpt.store.backend import Locked

MIN_RATE, MAX_RATE = 0.001, 1000
# A proposal that nobody has started is removed after the first, and a report after the second.
_PROPOSAL_LASTS, _REPORT_LASTS = 86_400.0, 7 * 86_400.0

# A new head, and the parts that are stored with it.
Update = tuple[BulkAction, Mapping[str, str]]


def propose(
    app: App, verb: Verb, runs: Collection[RunRecord], *, about: str, who: str, tolerated: bool = False
) -> BulkAction:
    """Store a bulk action on these runs as they are now. Nothing happens to them until it is started."""
    backend, targets = engine_of(app).store.backend, [Target(run.id, run.revision) for run in runs]
    now = backend.now()
    action = BulkAction(
        id=uuid.uuid4().hex,
        verb=verb,
        about=clean_text(about),
        who=clean_text(who),
        created_at=now,
        updated_at=now,
        total=len(runs),
        committed=sum(run.tally["SUCCESS"] for run in runs),
        stopped=sum(run.tally["FAILURE"] + run.tally["PARKED"] for run in runs),
        doubts=sum(bool(run.doubts) for run in runs),
        cancelled=sum(run.cancelled for run in runs),
        tolerated=tolerated,
    )
    parts = {runs_part(at): json.dumps(targets[at : at + RUNS_IN_PART]) for at in range(0, len(runs), RUNS_IN_PART)}
    backend.bulk.write(action.id, None, {HEAD: dump_head(action), **parts})
    return action


def records_of(app: App, ids: Collection[str]) -> list[RunRecord]:
    """Return the records of those of the runs that exist, oldest first."""
    found = engine_of(app).store.backend.records({run_id for run_id in ids if is_name(run_id)})
    return sorted(found, key=lambda run: run.created_at)


def as_listed(app: App, seen: Mapping[str, int]) -> list[RunRecord]:
    """Return runs' records with the revisions that a list has shown, so that a resume is held to those."""
    return [
        replace(run, revision=seen[run.id], cancelled=run.cancelled and run.revision == seen[run.id])
        for run in records_of(app, seen)
    ]


def start(app: App, bulk_id: str, *, who: str, reason: str | None, rate: float, stops: int = 0) -> bool:
    """Start a proposal, or go on with an action that has been stopped so often. Return False if it has been started."""
    if not MIN_RATE <= rate <= MAX_RATE:
        raise InvalidAction(f"The rate is from {MIN_RATE} to {MAX_RATE:,} runs a second.")

    def started(action: BulkAction, now: float) -> Update | None:
        if action.state in ("going", "done"):
            return None
        if action.stops != stops:
            raise InvalidAction(f"It was stopped by {action.stopped_by} since that page was made. Look at it again.")
        action = replace(action, who=clean_text(who), reason=clean_text(reason) if reason else None, rate=rate)
        return replace(action, state="going" if action.position < action.total else "done", due_at=now), {}

    return _change(app, bulk_id, started)[2]


def stop(app: App, bulk_id: str, *, who: str) -> None:
    """Have an action take no further run. The one that it has taken is still dealt with."""

    def stopped(action: BulkAction, _now: float) -> Update | None:
        after = replace(action, state="stopped", stops=action.stops + 1, stopped_by=clean_text(who))
        return (after, {}) if action.state == "going" else None

    _change(app, bulk_id, stopped)


def step(app: App, bulk_id: str) -> float | None:
    """Deal with an action's next run if that is due. Return the seconds until it may be, or None if it is not going."""
    lease = engine_of(app).settings.lease

    def taken(action: BulkAction, now: float) -> Update | None:
        return (replace(action, due_at=now + lease), {}) if action.state == "going" and action.due_at <= now else None

    action, now, has_taken = _change(app, bulk_id, taken)
    if has_taken:
        action, now, _ = _change(app, bulk_id, partial(_with_outcome, action, _act(app, action)))
    return max(0.0, action.due_at - now) if action.state == "going" else None


def _act(app: App, action: BulkAction) -> RunOutcome:
    """Act on the run that has been taken. What may be wrong with that run alone must not hold up the others."""
    [target] = targets_of(app, action, action.position, 1)
    try:
        return act_on(app, order_of(action), target)
    except (StoreRefused, Locked) as error:
        return RunOutcome(target.run, error=str(error))
    except StoreUnavailable:
        raise
    except Exception as error:
        log.exception("The bulk action %s has failed on the run %r.", action.id, target.run)
        return RunOutcome(target.run, error=f"It raised {type(error).__name__}, which was logged. Look at the run.")


def carry_out(app: App, bulk_id: str) -> None:
    """Take an action's steps until it is done or stopped, waiting out a store that is away."""
    interval = engine_of(app).settings.sweep_interval
    while True:
        try:
            if (pause := step(app, bulk_id)) is None:
                return
        except StoreUnavailable as error:
            log.warning("The bulk action %s waits for the store: %s", bulk_id, error)
            pause = 5 * interval
        time.sleep(min(pause, 5 * interval))


class BulkSweeper:
    """The work of a worker's thread: it helps with the bulk actions that are going, and removes old ones."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._longest = self.pause = 5 * engine_of(app).settings.sweep_interval  # until the next sweep

    def sweep(self) -> bool:
        """Take one step of each action that is going. Return whether another is due."""
        records, self.pause = engine_of(self._app).store.backend.bulk, self._longest
        heads, now = records.heads()
        for head, action in _readable(heads):
            if action.state == "going":
                pause = step(self._app, action.id)
                self.pause = self.pause if pause is None else min(self.pause, pause)
            elif now - action.updated_at > (_PROPOSAL_LASTS if action.state == "proposed" else _REPORT_LASTS):
                records.erase(action.id, head)
        return self.pause <= 0


def order_of(action: BulkAction) -> Order:
    """Return what an action does to each of its runs."""
    return Order(verb=action.verb, tolerated=action.tolerated, reason=action.reason, who=action.who, id=action.id)


def read_action(app: App, bulk_id: str) -> tuple[BulkAction, float]:
    """Return a bulk action, and the store's time."""
    found, now = _read(app, bulk_id, ())
    return load_head(found[HEAD]), now


def list_actions(app: App) -> list[BulkAction]:
    """Return the bulk actions that someone has started, newest first."""
    found = (action for _, action in _readable(engine_of(app).store.backend.bulk.heads()[0]))
    return sorted((one for one in found if one.state != "proposed"), key=lambda one: -one.created_at)


def targets_of(app: App, action: BulkAction, offset: int, limit: int) -> list[Target]:
    """Return some of an action's runs, in the order that it takes them."""
    positions = range(offset, min(offset + limit, action.total))
    stored, _ = _read(app, action.id, set(map(runs_part, positions)))
    parts = {name: json.loads(data) for name, data in stored.items()}
    return [Target(*parts[runs_part(at)][at % RUNS_IN_PART]) for at in positions]


def notes_of(app: App, action: BulkAction, offset: int, limit: int) -> list[Note]:
    """Return some of the lines of an action's report."""
    names = [note_part(number) for number in range(offset, min(offset + limit, action.notes))]
    found = _read(app, action.id, names)[0]
    return [Note(*json.loads(found[name])) for name in names]


def note_on(outcome: RunOutcome) -> Note | None:
    """Return what a report says of a run, unless all that was asked is done."""
    if outcome.error:
        return Note(outcome.id, True, clean_text(outcome.error.removeprefix(f"run {outcome.id!r}").lstrip(":, ")))
    if outcome.left:
        return Note(outcome.id, False, f"Left {format_names(outcome.left)}: {LEFT_BECAUSE}")
    if outcome.failed_parent:
        return Note(outcome.id, False, f"Its parent {outcome.failed_parent!r} has failed, and needs a resume too.")
    unchanged = "Unchanged: it has no need of this, or one of its links needs an answer first."
    return None if outcome.result.changed or outcome.by_parent else Note(outcome.id, False, unchanged)


def _readable(heads: list[str]) -> Iterator[tuple[str, BulkAction]]:
    """Yield each head with its action. One that is damaged must hide no other."""
    for head in heads:
        with suppress(*DAMAGE):
            yield head, load_head(head)


def _with_outcome(taken: BulkAction, outcome: RunOutcome, action: BulkAction, _now: float) -> Update | None:
    """Record the outcome of the run that was `taken`, unless someone who took it over has done so."""
    if action.position != taken.position:
        return None
    note = note_on(outcome)
    after = replace(
        action,
        state="done" if action.position + 1 == action.total else action.state,
        due_at=taken.updated_at + 1 / action.rate,
        position=action.position + 1,
        changed=action.changed + (outcome.result.changed or (outcome.by_parent and not outcome.left)),
        refused=action.refused + bool(outcome.error),
        notes=action.notes + bool(note),
    )
    return after, {note_part(action.notes): json.dumps(note)} if note else {}


def _change(
    app: App, bulk_id: str, change: Callable[[BulkAction, float], Update | None]
) -> tuple[BulkAction, float, bool]:
    """Replace an action's head atomically. Return it as it then is, the time, and whether `change` changed it."""
    while True:
        found, now = _read(app, bulk_id, ())
        if (update := change(action := load_head(found[HEAD]), now)) is None:
            return action, now, False
        action = replace(update[0], updated_at=now)
        if engine_of(app).store.backend.bulk.write(bulk_id, found[HEAD], {HEAD: dump_head(action), **update[1]}):
            return action, now, True


def _read(app: App, bulk_id: str, parts: Collection[str]) -> tuple[dict[str, str], float]:
    found, now = engine_of(app).store.backend.bulk.read(bulk_id, parts) if is_name(bulk_id, 32) else ({}, 0.0)
    if HEAD not in found:
        raise UnknownRun("There is no such bulk action. A proposal is kept for a day, and a report for a week.")
    return found, now

"""Changes a queued link before any worker has had it, by what its task's own `apply_async` did."""

from dataclasses import replace

from celery_ckpt.engine import outbox
from celery_ckpt.engine.core import Engine, current_user
from celery_ckpt.engine.outcomes import failed_unsent
from celery_ckpt.model.records import Event, Link, ValueKey, ValueKind
from celery_ckpt.model.transitions import Moment, enqueue, schedule_send

ACTION = "sent by its task"


def take(engine: Engine, run_id: str, link: Link, now: float) -> Link | None:
    """Keep others from calling a link's `apply_async` for one lease. Return the link, or None if another was first."""
    taken = replace(schedule_send(link, now + engine.settings.lease), epoch=link.epoch + 1)
    return taken if engine.store.change_queued(run_id, (link, taken), {}, None, 0.0) else None


def pass_on(
    engine: Engine,
    run_id: str,
    move: tuple[Link, Link],
    call: tuple[ValueKind, bytes] | None,
    start: tuple[float, float | None],
) -> None:
    """Store the link as it was passed on, with any new `call`, and send it. `start` is its delay and earliest time.

    Nothing happens if the link has moved on, or been taken by another.
    """
    before, after = move
    queued = enqueue(replace(after, lane=None), Moment(engine.store.backend.now(), engine.settings.grace), *start)
    values: dict[ValueKey, bytes] = {(before.name, call[0]): call[1]} if call else {}
    event = Event(ACTION, current_user(), link=before.name)
    if change := engine.store.change_queued(run_id, (before, queued), values, event, engine.settings.grace):
        outbox.deliver(engine, change)


def fail(engine: Engine, run_id: str, link: Link, error: Exception, *, in_pool: bool) -> None:
    """Fail a queued link that its task would not send, unless it has moved on."""
    if link.state != "QUEUED":
        return
    failed, event = failed_unsent(engine, engine.store.run_record(run_id), link, error)
    if change := engine.store.change_queued(run_id, (link, failed), {}, event, engine.settings.grace):
        outbox.send_notices(engine, run_id, change.notices, in_pool=in_pool)

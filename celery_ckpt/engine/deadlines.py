"""Acts on a run's deadline, which is kept as a notice that falls due then."""

from celery_ckpt.engine.core import Engine, current_user
from celery_ckpt.errors import RunOverdue
from celery_ckpt.model.commands import Change, RunUpdate
from celery_ckpt.model.records import Event
from celery_ckpt.payload.failures import Failure

OVERDUE = "overdue"


def is_cancel(event: Event) -> bool:
    """Return whether an event has cancelled its run, as a deadline's may."""
    return event.action == "cancel" or (event.action == OVERDUE and bool(event.error))


def enforce(engine: Engine, run_id: str) -> list[Change]:
    """Mark a run that is overdue and perhaps cancel it, or forget a deadline that was met."""
    while True:
        snapshot = engine.store.read(run_id, ())
        run, pending = snapshot.run, tuple(notice for notice in snapshot.run.notices if notice.kind == "deadline")
        if not pending:
            return []
        if not run.is_overdue(snapshot.now):
            if run.has_ended:
                engine.store.confirm_notices(run_id, pending)
            return []
        cancels = run.on_deadline == "cancel" and not (run.has_ended or run.cancelled)
        error = RunOverdue("It had not ended by its deadline, and was cancelled. Resume it to go on.", run_id=run_id)
        update = RunUpdate(
            expected=run,
            event=Event(
                OVERDUE,
                current_user(),
                "its deadline has passed",
                error=Failure.of(error).encode() if cancels else None,
            ),
            cancelled=run.cancelled or cancels,
            ended_by=run.ended_by,
            if_not_ended=cancels,
            expect={"overdue": False},
            fields={"overdue": True} | ({"on_deadline": "cancelled"} if cancels else {}),
            notices=(("overdue", ""),) if cancels else (),
            retired_notices=pending,
            counter=OVERDUE,
        )
        if change := engine.store.update_run(update, engine.settings.grace):
            return [change]

"""Tells the log, and monitors such as Flower, of links that park or wait. To Celery, both only look ignored."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from celery_ckpt.adapter.protocols import App
from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.engine.core import Engine, log
from celery_ckpt.errors import CheckpointError
from celery_ckpt.model.commands import Change
from celery_ckpt.model.records import Link
from celery_ckpt.payload.failures import Failure

# The name of the worker that this thread works for, if that sends task events.
_worker: ContextVar[str | None] = ContextVar("celery_ckpt.monitored", default=None)
_EVENTS = {"FAILURE": "failed", "RETRY": "retried"}
_MAX_REPORTED = 100


@contextmanager
def sending_events(worker: str | None) -> Iterator[None]:
    """Send events from inside the block in this worker's name. None sends none."""
    previous = _worker.set(worker)
    try:
        yield
    finally:
        _worker.reset(previous)


def report_stops(app: App, engine: Engine, change: Change) -> None:
    """Log a warning for each link that a change has parked, and send an event for each that is parked or waits."""
    run, event = change.run, change.event
    if event is None:
        return
    if event.state == "WAITING":
        text = f"run {run.id!r}, link {event.link!r} waits {event.why or 'for an expired result'}"
        _send(app, event.task_id, "waiting", result=text)
    elif event.state == "PARKED" or event.action == "parked":
        _report_park(app, engine, run.id, event.link or "", event.error, event.task_id)
    elif (run.state, run.state_revision) == ("PARKED", run.revision):
        with suppress(CheckpointError):  # an unmatched member parks in the store, with no event of its own
            for link in _unmatched(engine, run.id)[:_MAX_REPORTED]:
                _report_park(app, engine, run.id, link.name, link.error, link.task_id, name=link.plan.task)


def report_start(app: App, attempt: Attempt) -> None:
    """Tell monitors that a link which may have waited is running. They take Celery's own event for a late one."""
    link = attempt.link
    if link.writes and link.attempts > 1 + link.retries + link.crashes:
        _send(app, link.task_id, "started", state="STARTED")


def _unmatched(engine: Engine, run_id: str) -> list[Link]:
    return [link for link in engine.store.read(run_id).links if (link.state, link.parked_by) == ("PARKED", "unmatched")]


def _report_park(
    app: App, engine: Engine, run_id: str, link: str, error: bytes | None, task_id: str | None, **fields: object
) -> None:
    where = f"run {run_id!r}, link {link!r}"
    why = engine.codec.for_log(Failure.decode(error, engine.codec).message.removeprefix(f"{where}: "))
    log.warning("Run %r, link %r is parked, and needs a person: %r", run_id, link, why)
    state = engine.settings.parked_state
    _send(app, task_id, _EVENTS.get(state, state.lower()), exception=f"RunParked({f'{where}: {why}'!r})", **fields)


def _send(app: App, task_id: str | None, kind: str, **fields: object) -> None:
    if task_id and (worker := _worker.get()):
        try:
            with app.events.default_dispatcher(hostname=worker) as dispatcher:
                dispatcher.send(f"task-{kind}", uuid=task_id, **fields)
        except Exception as error:
            log.info("An event for monitors was not sent: %r", error)

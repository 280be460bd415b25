"""Tells the log, and monitors such as Flower, of links that park or wait. To Celery, both only look ignored."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.adapter.protocols import App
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
    with suppress(CheckpointError):
        if event.state == "PARKED" or event.action == "parked":
            text = _warn_of_park(engine, run.id, event.link or "", event.error)
            for link in _monitored(engine, run.id, event.link):
                _send_park(app, engine, link, text)
        elif event.state == "WAITING":
            text = f"run {run.id!r}, link {event.link!r} waits {event.why or 'for an expired result'}"
            for link in _monitored(engine, run.id, event.link):
                _send(app, link, "waiting", result=text, **_name_if_unsent(engine, link))
        elif (run.state, run.state_revision) == ("PARKED", run.revision):
            # An unmatched member parks in the store, with no event of its own.
            unmatched = [link for link in engine.store.read(run.id).links if link.parked_by == "unmatched"]
            for link in unmatched[:_MAX_REPORTED]:
                _send_park(app, engine, link, _warn_of_park(engine, run.id, link.name, link.error))


def report_start(app: App, link: Link) -> None:
    """Tell monitors that a link which may have waited is running. They take Celery's own event for a late one."""
    if link.writes and link.attempts > 1 + link.retries + link.crashes:
        _send(app, link, "started", state="STARTED")


def _monitored(engine: Engine, run_id: str, name: str | None) -> list[Link]:
    """Read a link if events are being sent, unless it has gone on already."""
    links = engine.store.read(run_id, [name]).links if name and _worker.get() else ()
    return [link for link in links if link.state in ("PARKED", "WAITING")]


def _warn_of_park(engine: Engine, run_id: str, link: str, error: bytes | None) -> str:
    where = f"run {run_id!r}, link {link!r}"
    why = engine.codec.for_log(Failure.decode(error, engine.codec).message.removeprefix(f"{where}: "))
    log.warning("Run %r, link %r is parked, and needs a person: %r", run_id, link, why)
    return f"{where}: {why}"


def _send_park(app: App, engine: Engine, link: Link, text: str) -> None:
    state = engine.settings.parked_state
    kind = _EVENTS.get(state, state.lower())
    _send(app, link, kind, exception=f"RunParked({text!r})", **_name_if_unsent(engine, link))


def _name_if_unsent(engine: Engine, link: Link) -> dict[str, str]:
    """Name the task of a link that may have had no message, from which a monitor would know it."""
    return {"name": link.plan.task} if link.started_at is None or LinkOptions.of(link, engine.codec).fuse else {}


def _send(app: App, link: Link, kind: str, **fields: object) -> None:
    if worker := _worker.get():
        try:
            with app.events.default_dispatcher(hostname=worker) as dispatcher:
                dispatcher.send(f"task-{kind}", uuid=link.task_id, **fields)
        except Exception as error:
            log.info("An event for monitors was not sent: %r", error)

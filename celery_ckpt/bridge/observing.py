"""Turns each change to a run into signals and a log line, and says on every log record which link it came from."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from celery_ckpt import signals
from celery_ckpt.engine.core import log
from celery_ckpt.model.commands import Change

_log_context: ContextVar[tuple[str | None, str | None]] = ContextVar("celery_ckpt.about", default=(None, None))
_ROUTINE_ACTIONS = ("submitted", "started", "checking", "woke", "committed")


@contextmanager
def log_context(run_id: str, link: str | None) -> Iterator[None]:
    previous = _log_context.set((run_id, link))
    try:
        yield
    finally:
        _log_context.reset(previous)


def current_run() -> str | None:
    """Return the id of the run that the calling thread works for."""
    return _log_context.get()[0]


@cache
def label_log_records() -> None:
    make = logging.getLogRecordFactory()

    def labelled(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        # As text that cannot start a line of its own.
        record.ckpt_run, record.ckpt_link = (name and repr(name)[1:-1] for name in _log_context.get())
        return record

    logging.setLogRecordFactory(labelled)


def report_change(app: Any, change: Change) -> None:
    run, event = change.run, change.event
    if event is None:
        return
    with log_context(run.id, event.link):
        level = logging.DEBUG if event.action in _ROUTINE_ACTIONS else logging.INFO
        log.log(
            level, "Run %r, link %r: %s, by %r. The run is %s.", run.id, event.link, event.action, event.who, run.state
        )
        if event.action == "submitted":
            signals.run_submitted.send(app, run_id=run.id)
        elif event.action == "started":
            signals.link_started.send(app, run_id=run.id, link=event.link, attempt=event.attempt, worker=event.who)
        elif event.state is not None:
            details = {"attempt": event.attempt, "state": event.state, "action": event.action}
            signals.link_finished.send(app, run_id=run.id, link=event.link, **details)
        elif event.action not in _ROUTINE_ACTIONS:
            signals.run_acted_on.send(app, run_id=run.id, action=event.action, link=event.link, who=event.who)
        if run.state_revision == run.revision:
            signals.run_state_changed.send(app, run_id=run.id, state=run.state)

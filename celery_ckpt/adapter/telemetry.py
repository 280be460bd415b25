"""Reports what happens to runs through signals, log records and OpenTelemetry spans."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import datetime, timezone
from typing import TYPE_CHECKING

from celery_ckpt import signals
from celery_ckpt.adapter.protocols import App, RequestFields
from celery_ckpt.engine import unsent
from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.engine.core import log
from celery_ckpt.engine.deadlines import OVERDUE
from celery_ckpt.model.commands import Change

if TYPE_CHECKING:
    from opentelemetry.propagators.textmap import TextMapPropagator
    from opentelemetry.trace import Span

_log_context: ContextVar[tuple[str | None, str | None]] = ContextVar("celery_ckpt.about", default=(None, None))
_ROUTINE_ACTIONS = ("submitted", "started", "checking", "blocked", "woke", "adopted", "committed", unsent.ACTION)
_PARENT, _STATE = "traceparent", "tracestate"


@contextmanager
def log_context(run_id: str, link: str | None) -> Iterator[None]:
    """Label the log records made inside the block with a run and a link."""
    previous = _log_context.set((run_id, link))
    try:
        yield
    finally:
        _log_context.reset(previous)


def current_run() -> str | None:
    """Return the id of the run that the calling thread works for."""
    return _log_context.get()[0]


def label_log_records() -> None:
    """Give every log record in this process the attributes `ckpt_run` and `ckpt_link`."""
    make = logging.getLogRecordFactory()

    def labelled(*args: object, **kwargs: object) -> logging.LogRecord:
        record = make(*args, **kwargs)
        # As text that cannot start a line of its own.
        record.ckpt_run, record.ckpt_link = (name and repr(name)[1:-1] for name in _log_context.get())
        return record

    logging.setLogRecordFactory(labelled)


def report_change(app: App, change: Change) -> None:
    """Log a stored change to a run, and send its signals."""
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
        elif event.action == OVERDUE:
            log.warning("Run %r had not ended by its deadline.", run.id)
            deadline = datetime.fromtimestamp(run.deadline or 0.0, timezone.utc)
            signals.run_overdue.send(app, run_id=run.id, deadline=deadline)
        elif event.state is not None:
            details = {"attempt": event.attempt, "state": event.state, "action": event.action}
            signals.link_finished.send(app, run_id=run.id, link=event.link, **details)
        elif event.action not in _ROUTINE_ACTIONS:
            signals.run_acted_on.send(app, run_id=run.id, action=event.action, link=event.link, who=event.who)
        if run.state_revision == run.revision:
            signals.run_state_changed.send(app, run_id=run.id, state=run.state)


def _is_tracing() -> bool:
    """Return whether the app has set up OpenTelemetry. Spans cost time even when they go nowhere."""
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    )


def submission_span(run_id: str, request: RequestFields | None = None) -> tuple[str | None, str | None]:
    """Record a span for a submission, and return its traceparent and tracestate to store with the run."""
    if not _is_tracing():
        return None, None
    with _span("submit run", request or {}, {"ckpt.run": run_id}):
        current = _current_headers()
    return current.get(_PARENT), current.get(_STATE)


@contextmanager
def attempt_span(attempt: Attempt, request: RequestFields) -> Iterator[None]:
    """Record a span around an attempt, as a child of its run's submission."""
    if not _is_tracing():
        yield
        return
    from opentelemetry.trace import StatusCode

    link = attempt.link
    attributes: dict[str, str | int] = {
        "ckpt.run": attempt.run_id,
        "ckpt.link": link.name,
        "ckpt.attempt": link.attempts,
    }
    parent = {_PARENT: attempt.run.trace, _STATE: attempt.run.trace_state} if attempt.run.trace else request
    with _span(f"link {link.plan.task}", parent, attributes) as span:
        # Celery's instrumentation reads these. The message's own belong to whoever resumed or resent the link.
        if current := _current_headers():
            request.pop(_STATE, None)
            request.update(current)
        yield
        if outcome := attempt.outcome:
            span.set_attribute("ckpt.outcome", outcome.event.action)
            if outcome.state in ("FAILURE", "PARKED"):
                span.set_status(StatusCode.ERROR)


def _span(
    name: str, parent: Mapping[str, object], attributes: Mapping[str, str | int]
) -> AbstractContextManager["Span"]:
    from opentelemetry import trace

    headers = {header: text for header in (_PARENT, _STATE) if isinstance(text := parent.get(header), str)}
    context = _propagator().extract(headers) if _PARENT in headers else None
    return trace.get_tracer("celery_ckpt").start_as_current_span(
        name, context, attributes=attributes, record_exception=False, set_status_on_exception=False
    )


def _current_headers() -> dict[str, str]:
    carrier: dict[str, str] = {}
    _propagator().inject(carrier)
    return carrier


def _propagator() -> "TextMapPropagator":
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()

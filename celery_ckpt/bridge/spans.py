"""OpenTelemetry spans, in a process that uses it. A run keeps its first span's context, for all its attempts."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery_ckpt.engine.attempt import Attempt

_PARENT = "traceparent"


def _is_tracing() -> bool:
    """Other libraries import the API too, and its spans cost time even when they go nowhere."""
    trace: Any = sys.modules.get("opentelemetry.trace")
    provider = trace and trace.get_tracer_provider()
    return provider is not None and not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def submission_span(run_id: str, parent: object = None) -> str | None:
    """The context to store with a run."""
    if not _is_tracing():
        return None
    with _span("submit run", parent, {"ckpt.run": run_id}):
        return _current_traceparent()


@contextmanager
def attempt_span(attempt: Attempt, request: dict[str, Any]) -> Iterator[None]:
    if not _is_tracing():
        yield
        return
    from opentelemetry.trace import StatusCode

    link = attempt.link
    attributes = {"ckpt.run": attempt.run_id, "ckpt.link": link.name, "ckpt.attempt": link.attempts}
    with _span(f"link {link.task}", attempt.run.trace or request.get(_PARENT), attributes) as span:
        # Celery's instrumentation reads this. The message's own belongs to whoever resumed or resent the link.
        if current := _current_traceparent():
            request[_PARENT] = current
        yield
        if outcome := attempt.outcome:
            span.set_attribute("ckpt.outcome", outcome.event.action)
            if outcome.state in ("FAILURE", "PARKED"):
                span.set_status(StatusCode.ERROR)


def _span(name: str, parent: object, attributes: dict[str, Any]) -> Any:
    from opentelemetry import trace

    context = _propagator().extract({_PARENT: parent}) if isinstance(parent, str) else None
    return trace.get_tracer("celery_ckpt").start_as_current_span(
        name, context, attributes=attributes, record_exception=False, set_status_on_exception=False
    )


def _current_traceparent() -> str | None:
    carrier: dict[str, str] = {}
    _propagator().inject(carrier)
    return carrier.get(_PARENT)


def _propagator() -> Any:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()

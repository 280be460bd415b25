"""What the add-ons say of the code that is running."""

import sentry_sdk
import structlog
from django.db import connection
from opentelemetry import baggage, trace


def current():
    return {
        "schema": connection.schema_name,
        "request_id": structlog.contextvars.get_contextvars().get("request_id"),
        "sentry_trace": (sentry_sdk.get_traceparent() or "").partition("-")[0],
        "otel_trace": trace.get_current_span().get_span_context().trace_id,
        "otel_baggage": baggage.get_baggage("request"),
    }

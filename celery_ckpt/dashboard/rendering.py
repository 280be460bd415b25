"""Defines the filters with which templates show users' text, values and times."""

import json
from datetime import datetime, timezone
from typing import Any

from rich.pretty import pretty_repr

from celery_ckpt.dashboard.context import redacted
from celery_ckpt.ops import text
from celery_ckpt.ops.causes import masked
from celery_ckpt.ops.failures import FailureGroup
from celery_ckpt.ops.status import time_of

_WIDTH, _DEPTH, _MAX_TEXT = 100, 20, 100_000


def shown(value: object) -> str:
    """Return a run's text as it may be shown."""
    return "" if value is None else text.printable_lines(redacted(str(value)))


def pretty(value: Any) -> str:
    """Lay a user's value out over lines. One that is redacted stays as the hook, which sees its `repr`, gave it."""
    plain = repr(value)
    if (allowed := redacted(plain)) == plain and len(plain) <= _MAX_TEXT:
        allowed = pretty_repr(value, max_width=_WIDTH, indent_size=2, max_depth=_DEPTH)
    return text.printable_lines(allowed if len(allowed) <= 4 * _MAX_TEXT else f"{allowed[:_MAX_TEXT]}…")


def headline(group: FailureGroup) -> str:
    """Return a cause's exception and masked message. The hook sees its sample, as it may not know a masked text."""
    allowed = redacted(group.sample.error)
    whole = ": ".join(filter(None, (group.exception, group.message)))
    return text.printable_lines(whole if allowed == group.sample.error else masked(allowed))


def ago(at: datetime) -> str:
    """Format the time since a moment."""
    return text.format_duration(max(1, (datetime.now(timezone.utc) - at).total_seconds()))


def is_past(at: datetime | None) -> bool:
    """Return whether a moment has come."""
    return at is not None and at <= datetime.now(timezone.utc)


def tag_query(key: str, value: str) -> str:
    """Write a tag as the filter takes it, whatever its characters."""
    plain = f"{key}={value}"
    return plain if plain.isprintable() and "=" not in key and key[0] != "{" else json.dumps({key: value})


def as_hex(name: str) -> str:
    """Write a name so that a form's field or an element's id keeps it exactly."""
    return name.encode().hex()


FILTERS = {
    "printable": text.printable,
    "count_of": text.count_of,
    **{one.__name__: one for one in (shown, pretty, headline, ago, is_past, tag_query, as_hex, time_of)},
}

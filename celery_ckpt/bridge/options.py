"""The Celery options of a link: which are honoured, and how they are stored."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from typing import Any

from kombu import compression

from celery_ckpt.errors import InvalidChain, NotSupported, UnstorableValue
from celery_ckpt.model.records import Link
from celery_ckpt.payload.codec import RECORDS
from celery_ckpt.settings import suggestion

ROUTING = ("queue", "exchange", "routing_key", "priority")
_STORED = (
    *ROUTING,
    *("time_limit", "soft_time_limit", "serializer", "compression", "delivery_mode"),
    *("headers", "shadow", "ignore_result", "argsrepr", "kwargsrepr", "retry", "retry_policy"),
)
_KNOWN = (*_STORED, "countdown", "eta", "ckpt_name", "run_id", "resume")
_UNSUPPORTED = (
    *("link", "link_error", "expires", "stamped_headers", "task_id", "reply_to"),
    *("chain", "chord", "group_id", "group_index", "fuse", "allow_plain", "retention"),
)
_CELERYS_HEADERS = frozenset(("id", "task", "eta", "expires", "timelimit", "retries", "group", "root_id", "parent_id"))
MAX_DELAY = 100 * 365 * 86_400


@dataclass(frozen=True)
class LinkOptions:
    given: dict[str, Any] = field(default_factory=dict)
    # From the task's attributes, for a sweeper that does not know the task.
    defaults: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, link: Link) -> "LinkOptions":
        return cls(**RECORDS.decode(link.retry_options or link.options))

    def encode(self) -> bytes:
        try:
            return RECORDS.encode(asdict(self), "json")[0]
        except UnstorableValue as error:
            raise InvalidChain(f"Options must be JSON of at most {RECORDS.max_size} bytes: {error}") from None


def storable(app: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that travel with the link's message. Refuses one that would not be honoured."""
    kept = {}
    for name, value in options.items():
        if name in _UNSUPPORTED and value is not None and value is not False and value != []:
            raise NotSupported(f"The option {name!r} is not supported in this version. Remove it.")
        if value is None or name in _UNSUPPORTED or name in ("countdown", "eta"):
            continue
        if name in ("run_id", "resume"):
            raise InvalidChain(f"{name!r} belongs to the whole run. Give it to the outermost chain.")
        if name not in _STORED:
            raise InvalidChain(f"Unknown option {name!r}. {suggestion(name, _KNOWN)}")
        kept[name] = getattr(value, "name", value) if name in ("queue", "exchange") else value
    _check(app, kept)
    return kept


def _check(app: Any, options: Mapping[str, Any]) -> None:
    """What would fail every publish fails now, while the caller can still be told."""
    for name in ("time_limit", "soft_time_limit", "priority"):
        _number(name, options.get(name, 0))
    for name, kind in (("queue", str), ("exchange", str), ("routing_key", str), ("headers", dict)):
        if not isinstance(options.get(name, kind()), kind):
            raise InvalidChain(f"The option {name!r} must be a {kind.__name__}, not {options[name]!r}.")
    if options.get("soft_time_limit", 0) > (options.get("time_limit") or math.inf):
        raise InvalidChain("soft_time_limit is greater than time_limit. Lower it.")
    if options.get("delivery_mode", 2) not in (1, 2, "transient", "persistent"):
        raise InvalidChain("The option 'delivery_mode' must be 'transient' or 'persistent'.")
    if taken := _CELERYS_HEADERS.intersection(options.get("headers", ())):
        raise InvalidChain(f"The header {min(taken)!r} is Celery's own. Give yours another name.")
    try:
        if "queue" in options:
            app.amqp.queues[options["queue"]]
        if "compression" in options:
            compression.get_encoder(options["compression"])
    except KeyError as error:
        raise InvalidChain(f"Unknown queue or compression {error}. Check it against the app's settings.") from None


def timing(options: Mapping[str, Any]) -> tuple[float, float | None]:
    """The delay from the moment that the link is queued, and the time before which it does not start."""
    if countdown := options.get("countdown"):
        return max(0.0, _number("countdown", countdown)), None
    eta = options.get("eta")
    if eta is None:
        return 0.0, None
    try:
        when = datetime.fromisoformat(eta.replace("Z", "+00:00")) if isinstance(eta, str) else eta
        return 0.0, (when if when.tzinfo else when.replace(tzinfo=timezone.utc)).timestamp()
    except (ValueError, AttributeError):
        raise InvalidChain(f"The option 'eta' must be a datetime, not {eta!r}.") from None


def _number(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or abs(value) > MAX_DELAY or math.isnan(value):
        raise InvalidChain(f"The option {name!r} must be a number of at most {MAX_DELAY}, not {value!r}.")
    return float(value)

"""Checks which of Celery's execution options a link can honour, and stores them."""

import json
import math
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from difflib import SequenceMatcher, get_close_matches
from functools import lru_cache

from kombu import compression

from celery_ckpt.adapter import run_options
from celery_ckpt.adapter.protocols import App, Canvas, Headers, Options
from celery_ckpt.errors import InvalidChain, UnstorableValue
from celery_ckpt.model.formats import StoredForm, gather_unknown, spread_unknown
from celery_ckpt.model.records import Link
from celery_ckpt.payload.codec import RECORDS, Codec
from celery_ckpt.settings import CENTURY, PREFIX

ROUTING = ("queue", "exchange", "routing_key", "priority")
_CELERYS = (
    *ROUTING,
    *("time_limit", "soft_time_limit", "expires", "serializer", "compression", "delivery_mode", "exchange_type"),
    *("headers", "stamped_headers", "shadow", "ignore_result", "argsrepr", "kwargsrepr", "reply_to", "route_name"),
    *("retry", "retry_policy", "timeout", "confirm_timeout", "mandatory", "immediate", "app_id", "user_id"),
)
# Read elsewhere, or left behind by a stock canvas that was frozen.
_NOT_STORED = (
    *("countdown", "eta", "ckpt_name", "ckpt_undo", "ckpt_tolerate", "ckpt_concurrency", "link", "link_error", "fuse"),
    *("task_id", "retries", "use_link", "replaced_task_nesting"),
    *("chain", "chord", "group_id", "group_index", "root_id", "parent_id", "add_to_parent", "producer", "connection"),
    *("publisher", "result_cls", "task_type"),
)
RUN_OPTIONS = ("run_id", "resume", "allow_plain", "retention", "within", *run_options.NAMES)
LINK_OPTIONS = ("ckpt_name", "ckpt_undo", "ckpt_tolerate", "ckpt_concurrency")
_OURS = (*RUN_OPTIONS, "fuse", *LINK_OPTIONS)
_CELERYS_HEADERS = frozenset(("id", "task", "eta", "expires", "timelimit", "retries", "group", "root_id", "parent_id"))
MAX_DELAY = CENTURY


@dataclass(frozen=True)
class LinkOptions:
    """A link's Celery options, callbacks and errbacks, as they are stored in its plan."""

    given: Options = field(default_factory=dict)
    # From the task's attributes, for a sweeper that does not know the task.
    defaults: Options = field(default_factory=dict)
    callbacks: list[Canvas] = field(default_factory=list)
    errbacks: list[Canvas] = field(default_factory=list)
    # Those of a canvas around the link's group. They fire once, however many members fail.
    shared_errbacks: list[Canvas] = field(default_factory=list)
    allow_plain: bool = False
    fuse: bool = False
    followed: bool = False  # it is the last of its run, and a stock chain goes on after it
    continuation: str | None = None  # a lone task's, which its body can see
    calls_apply_async: bool = False  # its task's own `apply_async` is still to be called
    passed: Options = field(default_factory=dict)  # what that passed on for a first link, which a rewind leaves
    by_name: list[str] = field(default_factory=list)  # the tasks of its callbacks and errbacks that its sender lacked
    undo: Canvas | None = None
    needs_no_undo: bool = False
    child: Options = field(default_factory=dict)  # the options of its child run
    # For its request. The root is here only where it is not the run's, and the parent where no link comes before.
    root_id: str | None = None
    parent_id: str | None = None
    nesting: int = 0
    extra: str | None = None  # a later release's fields

    @classmethod
    def of(cls, link: Link, codec: Codec) -> "LinkOptions":
        """Return a link's options, with any changes that a retry has made."""
        return cls.decode(link.retry_options or link.plan.options, codec)

    @classmethod
    def decode(cls, stored: bytes, codec: Codec) -> "LinkOptions":
        """Decode stored options. Raise `UnreadableValue` if they need a key that this process lacks."""
        if stored in _DECODED:
            return _DECODED[stored]
        options = _FORM.load(gather_unknown(codec.records.decode(stored), _FORM.names))
        is_common = not (options.has_data or options.continuation or options.root_id or options.parent_id)
        if is_common and len(_DECODED) < 1000:
            _DECODED[stored] = options
        return options

    @property
    def headers(self) -> Headers:
        """The headers that were given with the link's signature."""
        return dict(self.given.get("headers", {}))

    @property
    def has_data(self) -> bool:
        """Whether the options may hold the app's data, and not only routing."""
        callbacks = self.callbacks or self.errbacks or self.shared_errbacks
        headers = "headers" in self.given or "stamped_headers" in self.given
        return bool(
            callbacks or self.undo or self.child or self.extra or self.passed or headers or self.has_transport_options
        )

    @property
    def has_transport_options(self) -> bool:
        """Whether it has options that Celery does not know, which become properties of its message."""
        return bool(self._transport_names)

    @property
    def destination(self) -> Options:
        """The options that say where its work is done: its queue, and those for the transport."""
        return {name: self.given[name] for name in (*ROUTING[:3], *self._transport_names) if name in self.given}

    @property
    def _transport_names(self) -> set[str]:
        return self.given.keys() - _CELERYS - set(self.given.get("stamped_headers") or ())

    @property
    def comparable(self) -> "LinkOptions":
        """The options without what differs each time that one canvas is compiled."""
        return replace(self, passed={}, by_name=[], root_id=None, parent_id=None)

    def encode(self, codec: Codec) -> bytes:
        """Encode the options, encrypted if they may hold the app's data."""
        # Routing stays in the clear, so that a process with no key can still send the link.
        try:
            return (codec.records if self.has_data else RECORDS).encode(
                spread_unknown({name: value for name, value in _FORM.dump(self).items() if value}), "json"
            )[0]
        except UnstorableValue as error:
            raise InvalidChain(f"Options must be JSON of at most {RECORDS.max_size} bytes: {error}") from None


_FORM = StoredForm(
    LinkOptions,
    given="given",
    defaults="defaults",
    callbacks="callbacks",
    errbacks="errbacks",
    shared_errbacks="shared_errbacks",
    allow_plain="allow_plain",
    fuse="fuse",
    followed="followed",
    continuation="continuation",
    calls_apply_async="calls_apply_async",
    passed="passed",
    by_name="by_name",
    undo="undo",
    needs_no_undo="needs_no_undo",
    child="child",
    root_id="root_id",
    parent_id="parent_id",
    nesting="nesting",
    extra="extra",
)
# Most links have one of a few.
_DECODED: dict[bytes, LinkOptions] = {}


def storable_options(app: App, options: Options) -> Options:
    """Return the options that travel with a link's message. Refuse a mistyped one of ours, or a bad value."""
    stamps = options.get("stamped_headers") or ()
    kept = {}
    for name, value in options.items():
        if name in stamps:
            kept[name] = value
        elif value is None or name in _NOT_STORED:
            continue
        elif name in RUN_OPTIONS:
            raise InvalidChain(
                f"{name!r} belongs to the whole run. Give it to the outermost celery_ckpt.chain, or beside a run_id."
            )
        elif name not in _CELERYS and (meant := _mistyped(name)):
            raise InvalidChain(f"Unknown option {name!r}. Did you mean {meant!r}?")
        else:
            kept[name] = getattr(value, "name", value) if name in ("queue", "exchange") else value
    if isinstance(expires := kept.get("expires"), int | float):
        _number("expires", expires)
    elif expires is not None:
        kept["expires"] = _datetime("expires", expires)
    _check(app, kept)
    return kept


@lru_cache(maxsize=1000)
def _mistyped(name: str) -> str | None:
    """Return the option of ours that a name was meant to be, or None if it is for the transport."""
    typed = name.lower()
    for ours in _OURS:
        one_letter_off = len(typed) == len(ours) and sum(a != b for a, b in zip(typed, ours, strict=True)) <= 1
        if one_letter_off or SequenceMatcher(None, typed, ours).ratio() >= 0.8:
            return ours
    return get_close_matches(typed, LINK_OPTIONS, 1, 0.0)[0] if typed.startswith(PREFIX) else None


def route_of(lane: str) -> Options:
    """Return the options that send a message to a lane."""
    return {name: value for name, value in zip(ROUTING, json.loads(lane), strict=True) if value is not None}


def _check(app: App, options: Options) -> None:
    """Refuse options that would fail every publish, while the caller can still be told."""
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


def start_time(options: Options) -> tuple[float, float | None]:
    """Read `countdown` and `eta` as a delay from when the link is queued, and an earliest time."""
    if countdown := options.get("countdown"):
        return max(0.0, _number("countdown", countdown)), None
    return 0.0, None if options.get("eta") is None else _datetime("eta", options["eta"]).timestamp()


def seconds_to_expiry(link: Link, expires: float | datetime, now: float) -> float | None:
    """Return how long a link's message may still wait, or None for no limit.

    Seconds count from when the link was due. A date that passed before a resume or a recovery no longer binds.
    """
    if not isinstance(expires, datetime):
        return (link.due_at or now) + expires - now
    passed = link.epoch > 1 and not link.retries and expires.timestamp() <= (link.queued_at or now)
    return None if passed else expires.timestamp() - now


def _datetime(name: str, value: str | datetime) -> datetime:
    try:
        when: datetime = datetime.fromisoformat(value.replace("Z", "+00:00")) if isinstance(value, str) else value
        return when if when.tzinfo else when.replace(tzinfo=timezone.utc)
    except (ValueError, AttributeError):
        raise InvalidChain(f"The option {name!r} must be a datetime, not {value!r}.") from None


def _number(name: str, value: object) -> float:
    if not isinstance(value, int | float) or abs(value) > MAX_DELAY or math.isnan(value):
        raise InvalidChain(f"The option {name!r} must be a number of at most {MAX_DELAY}, not {value!r}.")
    return float(value)

"""Writes out the stored form of each record: the name under which SQL, Redis and exports keep each attribute.

To rename an attribute, change its keyword here and leave the string. A string or a default here is the format.

A run's `format` is the oldest that can work with it. A later release raises it only where it must, so that workers of
two releases can share a store. Until then its new fields are carried along in `extra`.
"""

import base64
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.records import (
    Cost,
    Event,
    Lane,
    Lease,
    Link,
    LinkPlan,
    Membership,
    Notice,
    OutboxEntry,
    Place,
    RestoreMark,
    ResultInfo,
    RunRecord,
)
from celery_ckpt.model.states import LINK_STATES, RUN_STATES
from celery_ckpt.model.tags import decode_tags

R = TypeVar("R")

# Values by their stored names, as a driver or a JSON parser takes and gives them.
Row = dict[str, Any]
# What loading a damaged record raises.
DAMAGE = (TypeError, ValueError, LookupError, AttributeError, OverflowError)


class Field(NamedTuple):
    """A stored name, the value that its absence means, and how to convert what JSON gives back."""

    name: str
    default: object = ...
    load: Callable[..., object] | None = None


class StoredForm(Generic[R]):
    """Converts one kind of record to a flat row and back.

    Each keyword is an attribute of the record. It is given its stored name, a `Field`, or the form of a nested record.
    """

    def __init__(self, kind: type[R], /, **attributes: "str | Field | StoredForm[Any]") -> None:
        self.kind = kind
        self._parts = {key: part for key, part in attributes.items() if isinstance(part, StoredForm)}
        fields = {
            key: Field(field) if isinstance(field, str) else field
            for key, field in attributes.items()
            if not isinstance(field, StoredForm)
        }
        self._keys = {field.name: key for key, field in fields.items()}
        self._loads = [(key, field.load, field.default) for key, field in fields.items() if field.load]
        self.paths = dict(self._keys)
        self.defaults: Row = {field.name: field.default for field in fields.values() if field.default is not ...}
        for key, part in self._parts.items():
            self.paths |= {name: f"{key}.{path}" for name, path in part.paths.items()}
            self.defaults |= part.defaults
        self.names = self.paths.keys()
        self._values = attrgetter(*self.paths.values())

    def dump(self, record: R) -> Row:
        """Return every field of the record under its stored name."""
        return dict(zip(self.names, self._values(record), strict=True))

    def load(self, row: Mapping[Any, object]) -> R:
        """Build a record from a row. Names that are not in this form are ignored."""
        return self._build({**self.defaults, **row})

    def nest(self, row: Row) -> Row:
        """Arrange a row by attribute, with nothing converted, for a validator to build the record from."""
        row = self.defaults | row
        return self._own(row) | {key: part.nest(row) for key, part in self._parts.items()}

    def _own(self, row: Row) -> Row:
        return {key: row[name] for name, key in self._keys.items() if name in row}

    def _build(self, row: Row) -> R:
        values = self._own(row)
        for key, load, default in self._loads:
            if values.get(key, default) is not default:
                try:
                    values[key] = load(values[key])
                except DAMAGE:
                    raise ValueError(f"the field {key!r} has the wrong shape") from None
        for key, part in self._parts.items():
            values[key] = part._build(row)
        return self.kind(**values)


def _names(stored: object) -> tuple[str, ...]:
    if not (stored is None or (isinstance(stored, (list, tuple)) and set(map(type, stored)) <= {str})):
        raise TypeError("it is not a list of names")
    return tuple(stored or ())


def _number(stored: object) -> object:
    if not (stored is None or isinstance(stored, (int, float))):
        raise TypeError("it is not a number")
    return stored


def _one_of(known: Sequence[str]) -> Callable[[str], str]:
    return lambda stored: known[known.index(stored)]


def _tally(stored: Mapping[str, int]) -> dict[str, int]:
    # In one order, whichever the store keeps.
    return {**dict.fromkeys(LINK_STATES, 0), **stored, **{state: int(stored[state]) for state in LINK_STATES}}


def _tags(stored: bytes | None) -> bytes | None:
    decode_tags(stored)
    return stored


def _notices(stored: Iterable[Sequence[Any]]) -> tuple[Notice, ...]:
    # A notice is stored as a list, in the order of its fields. A newer release's may be longer, and is only read.
    return tuple(Notice(kind, int(at), subject, float(due), *rest[:1]) for kind, at, subject, due, *rest in stored)


# Redis leaves out a link's fields while they have these defaults.
LINK_PLAN = StoredForm(
    LinkPlan,
    task=Field("task", ""),
    kind=Field("kind", "checkpointed"),
    parent=Field("parent", None),
    after=Field("after", (), _names),
    successors=Field("successors", (), _names),
    immutable=Field("immutable", False),
    options=Field("options", b""),
    delay=Field("delay", 0.0),
    not_before=Field("not_before", None),
    has_callbacks=Field("has_callbacks", False),
    has_errbacks=Field("has_errbacks", False),
    groups=Field("groups", (), lambda stored: tuple(Membership(*one[:5]) for one in stored or ())),
    child=Field("child", None),
    undoes=Field("undoes", None),
)

LINK = StoredForm(
    Link,
    name="name",
    plan=LINK_PLAN,
    state=Field("state", "PENDING", _one_of(LINK_STATES)),
    blockers=Field("blockers", 0, _number),
    lease=StoredForm(
        Lease, token=Field("token", None), holder=Field("holder", None), until=Field("lease_until", None, _number)
    ),
    result=StoredForm(
        ResultInfo,
        fingerprint=Field("fingerprint", None),
        offered=Field("offered", None),
        attempt=Field("result_attempt", None),
        renewable=Field("renewable", False),
        transient=Field("transient", None),
        dropped=Field("dropped", False),
        lost=Field("result_lost", None),
    ),
    cost=StoredForm(
        Cost,
        stored_bytes=Field("stored_bytes", 0),
        work_seconds=Field("work_seconds", 0.0),
        checkpoint_seconds=Field("checkpoint_seconds", 0.0),
    ),
    epoch=Field("epoch", 0, _number),
    task_id=Field("task_id", ""),
    lane=Field("lane", None),
    retry_options=Field("retry_options", None),
    outbox=StoredForm(
        OutboxEntry,
        sends=Field("sends", 0, _number),
        send_failures=Field("send_failures", 0),
        send_at=Field("send_at", None, _number),
        sent_at=Field("sent_at", None, _number),
        resend_at=Field("resend_at", None, _number),
    ),
    queued_at=Field("queued_at", None),
    due_at=Field("due_at", None, _number),
    attempts=Field("attempts", 0, _number),
    retries=Field("retries", 0),
    crashes=Field("crashes", 0),
    crash_limit=Field("crash_limit", 0),
    park_on_crash=Field("park_on_crash", False),
    worker=Field("worker", None),
    started_at=Field("started_at", None),
    finished_at=Field("finished_at", None),
    error=Field("error", None),
    parked_by=Field("parked_by", None),
    skipped=Field("skipped", False),
    ends_run=Field("ends_run", False),
    replaced_by=Field("replaced_by", None),
    revisit=Field("revisit", None),
    awaits=Field("awaits", None),
    needs=Field("needs", None),
    asked_at=Field("asked_at", None),
    writes=Field("writes", 0, _number),
    doubt=Field("doubt", None),
    begun=Field("begun", None),
    done=Field("done", None),
    total=Field("total", None),
    spent=Field("spent", None),
    redelivered=Field("redelivered", None),
    unmatched=Field("unmatched", None),
    rerun_at=Field("rerun_at", None),
    suspect=Field("suspect", None),
    resolved=Field("resolved", None),
    last_write=Field("last_write", None),
    blocked_by=Field("blocked_by", None),
    blocked_at=Field("blocked_at", None),
    ended_member=Field("ended_member", None),
    extra=Field("extra", None),
)
LINK_STATE = tuple(name for name in LINK.names if name not in LINK_PLAN.names and name != "name")
_state_values = attrgetter(*(LINK.paths[name] for name in LINK_STATE))

RUN = StoredForm(
    RunRecord,
    id="id",
    state=Field("state", load=_one_of(RUN_STATES)),
    tally=Field("tally", load=_tally),
    revision=Field("revision", load=int),
    state_revision="state_revision",
    cancelled="cancelled",
    last_link="last_link",
    ended_by="ended_by",
    root_id="root_id",
    reply_to="reply_to",
    delivery="delivery",
    size=Field("size", load=int),
    shares_errbacks="shares_errbacks",
    created_at=Field("created_at", load=float),
    updated_at=Field("updated_at", load=float),
    doubts="doubts",
    checks="checks",
    guarded="guarded",
    transients="transients",
    reshaped="reshaped",
    fused=Field("fused", load=dict),
    named="named",
    trace="trace",
    retention=Field("retention", load=lambda stored: stored if stored is None else float(stored)),
    pruned="pruned",
    continuations=Field("continuations", load=_names),
    notices=Field("notices", load=_notices),
    # Format 1 lacks these.
    format=Field("format", 1, int),
    context=Field("context", None),
    trace_state=Field("trace_state", None),
    told=Field("told", (), _names),
    trusted_since=Field("trusted_since", None),
    plan_version=Field("plan_version", 0),
    checked_at=Field("checked_at", None),
    parent_run=Field("parent_run", None),
    tags=Field("tags", None, _tags),
    watched=Field("watched", False, bool),
    blocked=Field("blocked", 0, int),
    exclusive=Field("exclusive", None),
    has_children=Field("has_children", False, bool),
    parent_link=Field("parent_link", None),
    parent_task=Field("parent_task", None),
    places=Field("places", (), lambda stored: tuple(Place(*one[:4]) for one in stored or ())),
    texts_above=Field("texts_above", (), _names),
    tolerated=Field("tolerated", 0, int),
    tolerated_in=Field("tolerated_in", None, lambda stored: dict(stored or ()) or None),
    undo_on_failure=Field("undo_on_failure", False, bool),
    undo=Field("undo", None),
    redos=Field("redos", 0, int),
    resumed_at=Field("resumed_at", None, _number),
    redone_at=Field("redone_at", None, _number),
    deadline=Field("deadline", None, _number),
    on_deadline=Field("on_deadline", None),
    overdue=Field("overdue", False, bool),
    damage=Field("damage", None),
    extra="extra",
)

EVENT = StoredForm(
    Event,
    action="action",
    who="who",
    why="why",
    link="link",
    attempt="attempt",
    error="error",
    at="at",
    state="state",
    task_id="task_id",
    detail="detail",
    request_id=Field("request_id", None),
    extra="extra",
)

BOUNDARY = StoredForm(
    Boundary,
    link="link",
    name="name",
    kind="kind",
    state="state",
    digest="digest",
    generation="generation",
    at="at",
    began_at=Field("began_at", None),
    until="until",
    database="database",
    place="place",
    data="data",
    extra="extra",
)

LANE = StoredForm(Lane, name="name", mark="mark", probes="probes", probe_at="probe_at", credit="credit")

RESTORE_MARK = StoredForm(RestoreMark, at="at", who="who", is_set="is_set")


def differences(before: Row, after: Row) -> Row:
    """Return the fields of `after` that have another value in `before`."""
    return {name: value for name, value in after.items() if before[name] is not value and before[name] != value}


def state_row(link: Link) -> Row:
    """Return a link's stored fields, leaving out its name and its plan."""
    return dict(zip(LINK_STATE, _state_values(link), strict=True))


def state_changes(before: Link, after: Link) -> Row:
    """Return the stored fields of a link that have changed, leaving out its plan."""
    return differences(state_row(before), state_row(after))


def gather_unknown(row: Row, known: Collection[str]) -> Row:
    """Move the fields that are not `known` into the field `extra`, as JSON text."""
    unknown = {name: row.pop(name) for name in row.keys() - known}
    return row | {"extra": json.dumps(unknown, sort_keys=True, default=bytes_as_json)} if unknown else row


def spread_unknown(row: Row) -> Row:
    """Put the fields in `extra` back beside the others."""
    known = dict(row)
    extra = known.pop("extra", None)
    return json.loads(extra) | known if extra else known


def bytes_as_json(data: bytes) -> dict[str, str]:
    """Wrap bytes as an export writes them."""
    return {"base64": base64.b64encode(data).decode()}


def bytes_from_json(value: object) -> object:
    """Unwrap what `bytes_as_json` made, and return anything else as it is."""
    return base64.b64decode(value["base64"]) if isinstance(value, dict) and "base64" in value else value

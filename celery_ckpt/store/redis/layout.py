"""Where each record lives in Redis, and how it is written. This is a stored format.

A run is one hash, so it is lost whole or not at all. Sorted sets index it. No key has a TTL.
"""

import base64
import json
from collections.abc import Collection
from typing import Any, TypeVar

from celery_ckpt.model.boundaries import Boundary, BoundaryKey
from celery_ckpt.model.copying import built, differences
from celery_ckpt.model.formats import gather_unknown, spread_unknown
from celery_ckpt.model.records import PLAN_FIELDS, Event, Link, Notice, RunRecord
from celery_ckpt.store.backend import LinkKey, ValueKey

T = TypeVar("T")

RUN = "run"  # the field of a run's hash that holds its record

BOUNDARY = "boundary:"
# A link's fields are left out while they have their defaults, which are thus part of the format.
_UNSET = vars(Link(name="", task=""))
_PLAN = {name: _UNSET[name] for name in PLAN_FIELDS}
_PROGRESS = [(name, usual) for name, usual in _UNSET.items() if name not in (*PLAN_FIELDS, "name")]
_encode = json.JSONEncoder(separators=(",", ":"), default=lambda data: base64.b64encode(data).decode()).encode
_BYTES = ("options", "retry_options", "error", "unmatched", "context")


class Keys:
    def __init__(self, namespace: str) -> None:
        # The braces put a namespace in one slot of a cluster, so that a run and its indexes change together.
        self._prefix = f"ckpt:{{{namespace}}}:"
        self.meta = self._prefix + "meta"
        self.lanes = self._prefix + "lanes"
        self.tasks = self._prefix + "tasks"
        self.counts = self._prefix + "counts"
        self.pulses = self._prefix + "pulses"
        self.notices = self._prefix + "notice_at"

    def run(self, run_id: str) -> str:
        return f"{self._prefix}run:{run_id}"

    def runs(self, state: str | None) -> str:
        return f"{self._prefix}runs:{state or 'all'}"

    def timer(self, name: str, lane: str | None = None) -> str:
        return self._prefix + name + ("" if lane is None else f":{lane}")

    def timers_of(self, link: Link) -> dict[str, float]:
        """The indexes that hold a link, and its score in each."""
        scores = {
            self.timer("lease_until"): link.lease_until,
            self.timer("send_at"): link.send_at,
            self.timer("sent_at", link.lane): link.sent_at,
            self.timer("resend_at", link.lane): link.resend_at,
        }
        return {key: score for key, score in scores.items() if score is not None}

    def shelf(self, name: str | None) -> str:
        return f"{self._prefix}shelf:{name}"

    def indexes_of(self, run: RunRecord) -> dict[str, float]:
        scores = {
            self.runs(None): None if run.pruned else run.created_at,
            self.runs(run.listing): run.created_at,
            self.notices: run.notice_at,
            self.shelf(run.shelf): run.shelved_at,
        }
        return {key: score for key, score in scores.items() if score is not None}


def member(key: LinkKey) -> str:
    return "\0".join(key)


def link_key(stored: bytes) -> LinkKey:
    run_id, _, name = stored.decode().partition("\0")
    return run_id, name


def position_field(position: int) -> str:
    return f"at:{position}"


def plan_field(name: str) -> str:
    return f"plan:{name}"


def progress_field(name: str) -> str:
    return f"link:{name}"


def value_field(key: ValueKey) -> str:
    return f"{key[1]}:{key[0]}"


def boundary_field(key: BoundaryKey) -> str:
    return BOUNDARY + member(key)


def boundary_data_field(key: BoundaryKey) -> str:
    return f"kept:{member(key)}"


def event_field(revision: int) -> str:
    return f"event:{revision}"


def ending_field(token: str) -> str:
    return f"ending:{token}"


def dump(record: dict[str, Any]) -> bytes:
    return _encode(spread_unknown(record) if "extra" in record else record).encode()


def _decoded(record: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    record = gather_unknown(record, known)
    for name in _BYTES:
        if record.get(name) is not None:
            record[name] = base64.b64decode(record[name])
    return record


def dump_plan(link: Link, position: int) -> bytes:
    return dump(differences(_PLAN, {name: getattr(link, name) for name in _PLAN}) | {"position": position})


def dump_progress(link: Link) -> bytes:
    found = vars(link)
    return dump({name: value for name, usual in _PROGRESS if (value := found[name]) is not usual and value != usual})


def load_link(name: str, plan: bytes, progress: bytes) -> tuple[int, Link]:
    """The link, after its position."""
    stored = json.loads(plan.decode()) | json.loads(progress.decode())
    position = stored.pop("position")
    found = _UNSET | _decoded(stored, _UNSET)
    found.update(name=name, after=tuple(found["after"]), successors=tuple(found["successors"]))
    return position, built(Link, found)


def dump_record(record: Any) -> bytes:
    return dump(vars(record))


def load_run(stored: bytes) -> RunRecord:
    found = _decoded(json.loads(stored.decode()), RunRecord.__dataclass_fields__)
    found.update(continuations=tuple(found["continuations"]), told=tuple(found.get("told", ())))
    found.update(notices=tuple(map(Notice.of, found["notices"])))
    return RunRecord(**found)


def load_boundary(stored: bytes, data: bytes | None = None) -> Boundary:
    return Boundary(**_decoded(json.loads(stored) | {"data": data}, Boundary.__dataclass_fields__))


def load_event(stored: bytes) -> Event:
    return Event(**_decoded(json.loads(stored), Event.__dataclass_fields__))


def load_shared(usual: T, stored: bytes | None) -> T:
    """A lane or the mark of a restored store: what is stored of it, over its defaults."""
    found = json.loads(stored or b"{}")
    return type(usual)(**{name: found.get(name, value) for name, value in vars(usual).items()})


def dump_shared(record: object, stored: bytes | None) -> bytes:
    """Over what is stored, which may have a later release's fields."""
    return dump(json.loads(stored or b"{}") | vars(record))

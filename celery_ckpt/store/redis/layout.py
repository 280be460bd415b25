"""Says where each record lives in Redis, and how it is encoded. This is a stored format.

A run is one hash, so it is lost whole or not at all. Sorted sets index it. No key has a TTL.
"""

import base64
import json
from typing import TypeVar

from celery_ckpt.model import formats
from celery_ckpt.model.boundaries import Boundary, BoundaryKey
from celery_ckpt.model.formats import LINK, LINK_PLAN, Row, StoredForm, differences, gather_unknown, spread_unknown
from celery_ckpt.model.records import Event, Link, RunRecord, ValueKey
from celery_ckpt.store.backend import LinkKey

T = TypeVar("T")

RUN = "run"  # the field of a run's hash that holds its record

BOUNDARY = "boundary:"
_STATE = [name for name in LINK.names if name not in LINK_PLAN.names and name != "name"]
_encode = json.JSONEncoder(separators=(",", ":"), default=lambda data: base64.b64encode(data).decode()).encode
_BYTES = ("options", "retry_options", "error", "unmatched", "context")


class Keys:
    """The Redis keys of one namespace."""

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
        """Return the key of a run's hash."""
        return f"{self._prefix}run:{run_id}"

    def runs(self, state: str | None) -> str:
        """Return the key of the index of runs in a listing, or of all runs."""
        return f"{self._prefix}runs:{state or 'all'}"

    def timer(self, name: str, lane: str | None = None) -> str:
        """Return the key of the index of links by one of their times."""
        return self._prefix + name + ("" if lane is None else f":{lane}")

    def timers_of(self, link: Link) -> dict[str, float]:
        """Return the indexes that hold a link, and its score in each."""
        scores = {
            self.timer("lease_until"): link.lease.until,
            self.timer("send_at"): link.outbox.send_at,
            self.timer("sent_at", link.lane): link.outbox.sent_at,
            self.timer("resend_at", link.lane): link.outbox.resend_at,
        }
        return {key: score for key, score in scores.items() if score is not None}

    def shelf(self, name: str | None) -> str:
        """Return the key of the index of runs in a retention class."""
        return f"{self._prefix}shelf:{name}"

    def indexes_of(self, run: RunRecord) -> dict[str, float]:
        """Return the indexes that hold a run, and its score in each."""
        scores = {
            self.runs(None): None if run.pruned else run.created_at,
            self.runs(run.listing): run.created_at,
            self.notices: run.notice_at,
            self.shelf(run.shelf): run.shelved_at,
        }
        return {key: score for key, score in scores.items() if score is not None}


def member(key: LinkKey) -> str:
    """Return a link's name in an index."""
    return "\0".join(key)


def link_key(stored: bytes) -> LinkKey:
    """Split a member of an index into its run id and link name."""
    run_id, _, name = stored.decode().partition("\0")
    return run_id, name


def position_field(position: int) -> str:
    """Return the hash field that names the link at a position."""
    return f"at:{position}"


def plan_field(name: str) -> str:
    """Return the hash field of a link's plan."""
    return f"plan:{name}"


def state_field(name: str) -> str:
    """Return the hash field of a link's state."""
    return f"link:{name}"


def value_field(key: ValueKey) -> str:
    """Return the hash field of a link's arguments, result or other value."""
    return f"{key[1]}:{key[0]}"


def boundary_field(key: BoundaryKey) -> str:
    """Return the hash field of a boundary's record."""
    return BOUNDARY + member(key)


def boundary_data_field(key: BoundaryKey) -> str:
    """Return the hash field of a boundary's data."""
    return f"kept:{member(key)}"


def event_field(revision: int) -> str:
    """Return the hash field of a revision's event."""
    return f"event:{revision}"


def ending_field(token: str) -> str:
    """Return the hash field that says how the attempt with this fencing token ended."""
    return f"ending:{token}"


def dump(row: Row) -> bytes:
    """Encode a row as JSON, with its bytes in base64."""
    return _encode(spread_unknown(row) if "extra" in row else row).encode()


def load(form: StoredForm[T], row: Row) -> T:
    """Build a record from its parsed JSON."""
    row = gather_unknown(row, form.names)
    return form.load(row | {name: base64.b64decode(row[name]) for name in _BYTES if row.get(name) is not None})


def dump_plan(link: Link, position: int) -> bytes:
    """Encode a link's plan and its position in the run, leaving out the fields that have their defaults."""
    return dump(differences(LINK_PLAN.defaults, LINK_PLAN.dump(link.plan)) | {"position": position})


def dump_state(link: Link) -> bytes:
    """Encode a link's state, leaving out the fields that have their defaults."""
    row = LINK.dump(link)
    return dump(differences(LINK.defaults, {name: row[name] for name in _STATE}))


def load_link(name: str, plan: bytes, state: bytes) -> tuple[int, Link]:
    """Decode a link, and return its position in the run with it."""
    row = json.loads(plan.decode()) | json.loads(state.decode()) | {"name": name}
    return row.pop("position"), load(LINK, row)


def load_run(stored: bytes) -> RunRecord:
    """Decode a run's record."""
    return load(formats.RUN, json.loads(stored.decode()))


def load_boundary(stored: bytes, data: bytes | None = None) -> Boundary:
    """Decode a boundary, whose data has a field of its own."""
    return load(formats.BOUNDARY, json.loads(stored) | {"data": data})


def load_event(stored: bytes) -> Event:
    """Decode a line of history."""
    return load(formats.EVENT, json.loads(stored))


def load_over(form: StoredForm[T], default: T, stored: bytes | None) -> T:
    """Decode a lane or a restore mark. What is not stored comes from `default`."""
    return form.load(form.dump(default) | json.loads(stored or b"{}"))


def dump_over(form: StoredForm[T], record: T, stored: bytes | None) -> bytes:
    """Encode a lane or a restore mark over what is stored, which may have a later release's fields."""
    return dump(json.loads(stored or b"{}") | form.dump(record))

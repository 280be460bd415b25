"""Says where each record lives in Redis, and how it is encoded. This is a stored format.

A run is one hash, so it is lost whole or not at all. Sorted sets index it. No key has a TTL. The Lua
scripts beside this file name the same keys and fields.
"""

import base64
import json
from typing import TypeVar

from pydantic_core import from_json

from celery_ckpt.model import formats
from celery_ckpt.model.boundaries import Boundary, BoundaryKey
from celery_ckpt.model.damage import loading, stand_in
from celery_ckpt.model.formats import (
    DAMAGE,
    LINK,
    LINK_PLAN,
    Row,
    StoredForm,
    differences,
    gather_unknown,
    spread_unknown,
    state_row,
)
from celery_ckpt.model.records import Event, Link, Progress, RestoreMark, RunRecord, ValueKey, progress_of
from celery_ckpt.model.tags import Term
from celery_ckpt.store.backend import LinkKey

T = TypeVar("T")

RUN = "run"  # the field of a run's hash that holds its record

BOUNDARY = "boundary:"
_encode = json.JSONEncoder(separators=(",", ":"), default=lambda data: base64.b64encode(data).decode()).encode
_BYTES = ("options", "retry_options", "error", "unmatched", "context", "tags")


class Keys:
    """The Redis keys of one namespace."""

    def __init__(self, namespace: str) -> None:
        # The braces put a namespace in one slot of a cluster, so that a run and its indexes change together.
        self.prefix = f"ckpt:{{{namespace}}}:"
        self.meta = self.prefix + "meta"
        self.lanes = self.prefix + "lanes"
        self.tasks = self.prefix + "tasks"
        self.counts = self.prefix + "counts"
        self.pulses = self.prefix + "pulses"
        self.notices = self.prefix + "notice_at"
        self.changes = self.prefix + "changed_minute"
        self.semaphores = self.prefix + "semaphores"
        self.semaphore_checks = self.prefix + "check_at"
        self.bulk = self.prefix + "bulk"

    def bulk_parts(self, bulk_id: str) -> str:
        """Return the key of a bulk action's runs and report."""
        return f"{self.prefix}bulk:{bulk_id}"

    def index(self, run_id: str) -> str:
        """Return the key of the index of a run's own links, boundaries and events. `index.lua` has its entries."""
        return f"{self.prefix}index:{run_id}"

    def waiters(self, semaphore: str) -> str:
        """Return the key of a semaphore's line."""
        return f"{self.prefix}waiters:{semaphore}"

    def run(self, run_id: str) -> str:
        """Return the key of a run's hash."""
        return f"{self.prefix}run:{run_id}"

    def runs(self, state: str | None) -> str:
        """Return the key of the index of runs in a listing, or of all runs."""
        return f"{self.prefix}runs:{state or 'all'}"

    def term(self, term: Term) -> str:
        """Return the key of the index of runs that have a tag, a task or a parent."""
        return f"{self.prefix}runs:{term[0]}:{term[1]}"

    def timer(self, name: str, lane: str | None = None) -> str:
        """Return the key of the index of links by one of their times."""
        return self.prefix + name + ("" if lane is None else f":{lane}")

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
        return f"{self.prefix}shelf:{name}"

    def indexes_of(self, run: RunRecord) -> dict[str, float]:
        """Return the indexes that hold a run, and its score in each."""
        scores = {
            self.runs(None): None if run.pruned else run.created_at,
            self.runs(run.listing): run.created_at,
            self.notices: run.notice_at,
            self.changes: run.changed_minute,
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


def dump_run(run: RunRecord) -> bytes:
    """Encode a run's record."""
    return dump(formats.RUN.dump(run))


def dump_plan(link: Link) -> str:
    """Encode a link's plan, leaving out the fields that have their defaults. The server adds its `position`."""
    return _encode(differences(LINK_PLAN.defaults, LINK_PLAN.dump(link.plan)))


def state_of(link: Link) -> Row:
    """Return a link's state as it is stored, leaving out the fields that have their defaults."""
    return spread_unknown(differences(LINK.defaults, state_row(link)))


def dump_state(link: Link) -> bytes:
    """Encode a link's state."""
    return dump(state_of(link))


def boundary_of(boundary: Boundary) -> Row:
    """Return a boundary's record as it is stored. Its data has a field of its own."""
    return spread_unknown(formats.BOUNDARY.dump(boundary) | {"data": None})


def load_link(run_id: str, name: bytes, plan: bytes, state: bytes) -> tuple[int, Link]:
    """Decode a link, and return its position in the run with it."""
    with loading(run_id):
        row = from_json(plan) | from_json(state) | {"name": name.decode()}
        return int(row.pop("position")), load(LINK, row)


def load_progress(run_id: str, state: bytes) -> Progress | None:
    """Decode the progress report in a link's state."""
    with loading(run_id):
        row = json.loads(state.decode())
        return progress_of(row.get("done"), row.get("total"))


def load_run(run_id: str, stored: bytes) -> RunRecord:
    """Decode a run's record. For a damaged one, return a stand-in that lacks its state and its age."""
    row = None
    try:
        return load(formats.RUN, dict(row := from_json(stored)))
    except DAMAGE as error:
        return stand_in(run_id, error, None, 0.0, row.get("format") if isinstance(row, dict) else None)


def load_boundary(run_id: str, stored: bytes, data: bytes | None = None) -> Boundary:
    """Decode a boundary, whose data has a field of its own."""
    with loading(run_id):
        return load(formats.BOUNDARY, json.loads(stored) | {"data": data})


def load_event(run_id: str, stored: bytes) -> Event:
    """Decode a line of history."""
    with loading(run_id):
        return load(formats.EVENT, json.loads(stored))


def load_mark(stored: bytes | None) -> RestoreMark:
    """Decode the restore mark."""
    return load_over(formats.RESTORE_MARK, RestoreMark(), stored) if stored else RestoreMark()


def load_over(form: StoredForm[T], default: T, stored: bytes | None) -> T:
    """Decode a lane or a restore mark. What is not stored comes from `default`."""
    return form.load(form.dump(default) | json.loads(stored or b"{}"))


def dump_over(form: StoredForm[T], record: T, stored: bytes | None) -> bytes:
    """Encode a lane or a restore mark over what is stored, which may have a later release's fields."""
    return dump(json.loads(stored or b"{}") | form.dump(record))

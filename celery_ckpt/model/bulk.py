"""Defines the record of a bulk action: a resume or a cancel of many runs, one after another.

Its head says how far it has got. Its runs are in parts of a hundred, and each line of its report is a part.
"""

import json
from dataclasses import dataclass
from typing import Literal, NamedTuple

from celery_ckpt.model.formats import StoredForm, gather_unknown, spread_unknown

Verb = Literal["resume", "cancel"]
BulkState = Literal["proposed", "going", "stopped", "done"]

HEAD = "head"
RUNS_IN_PART = 100


class Target(NamedTuple):
    """A run, and the revision at which it was chosen."""

    run: str
    revision: int


class Note(NamedTuple):
    """A line of the report, about a run that was refused or was not resumed whole."""

    run: str
    is_refusal: bool
    text: str


@dataclass(frozen=True, kw_only=True)
class BulkAction:
    """The head of a bulk action."""

    id: str
    verb: Verb
    about: str  # how its runs were chosen
    who: str
    created_at: float
    updated_at: float
    total: int
    # What its runs had when they were chosen.
    committed: int  # links
    stopped: int  # links
    doubts: int  # runs
    cancelled: int  # runs
    tolerated: bool = False  # a resume runs tolerated members again

    state: BulkState = "proposed"
    reason: str | None = None
    rate: float = 0.0  # runs a second
    due_at: float = 0.0  # when anyone may take the next run, or take over the one that is taken
    position: int = 0  # how many runs it has dealt with
    changed: int = 0
    refused: int = 0
    notes: int = 0
    stops: int = 0  # how often it has been stopped
    stopped_by: str | None = None
    extra: str | None = None  # a later release's fields


_FORM = StoredForm(
    BulkAction,
    id="id",
    verb="verb",
    about="about",
    who="who",
    created_at="created_at",
    updated_at="updated_at",
    total="total",
    committed="committed",
    stopped="stopped",
    doubts="doubts",
    cancelled="cancelled",
    tolerated="tolerated",
    state="state",
    reason="reason",
    rate="rate",
    due_at="due_at",
    position="position",
    changed="changed",
    refused="refused",
    notes="notes",
    stops="stops",
    stopped_by="stopped_by",
    extra="extra",
)


def dump_head(action: BulkAction) -> str:
    """Encode a bulk action's head."""
    return json.dumps(spread_unknown(_FORM.dump(action)))


def load_head(stored: str) -> BulkAction:
    """Decode a bulk action's head."""
    return _FORM.load(gather_unknown({"extra": None} | json.loads(stored), _FORM.names))


def runs_part(position: int) -> str:
    """Return the name of the part that has the run at this position."""
    return f"runs {position // RUNS_IN_PART}"


def note_part(number: int) -> str:
    """Return the name of the part that has this line of the report."""
    return f"note {number}"

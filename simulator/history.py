"""Defines what a simulation records, which is all that the model is told."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Entry(NamedTuple):
    """One thing that happened. `about` is a run, a path or a piece of business, or is empty."""

    at: float
    who: str
    kind: str
    about: str
    facts: dict

    @property
    def run(self) -> str:
        return self.about.partition(".")[0]


class FinalLink(NamedTuple):
    """A link as `status()` shows it at the end. A chunk has several paths."""

    name: str
    paths: tuple[str, ...]
    task_id: str
    state: str
    skipped: bool
    parked_by: str | None
    error: str | None


class FinalRun(NamedTuple):
    """A run as `status()` and `history()` show it at the end. An event is its action, link and attempt."""

    state: str
    reason: str | None
    links: tuple[FinalLink, ...]
    events: tuple[tuple[str, str | None, int | None], ...]
    resent: int = 0  # how often sending its id has resumed it
    bulk_actions: tuple[str, ...] = ()  # the id of the one behind each event that has one


@dataclass
class History:
    entries: list[Entry] = field(default_factory=list)
    runs: dict[str, FinalRun] = field(default_factory=dict)
    unfinished: dict[str, str] = field(default_factory=dict)  # the runs that never came to rest, and why

"""Works out the cause of each failed link: its task, its name, its exception, and its masked message."""

import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from celery_ckpt.engine.core import Engine
from celery_ckpt.model.records import Link
from celery_ckpt.model.states import RunState
from celery_ckpt.payload.failures import Failure
from celery_ckpt.store.backend import StoppedLink
from celery_ckpt.store.store import Store

# The states of a run whose failed links nobody has dealt with.
UNRESOLVED: tuple[RunState, ...] = ("FAILURE", "STARTED", "WAITING", "PARKED")
CAUSE_ID = re.compile("cause-[0-9a-f]{10}")

_PARTICULAR = re.compile(
    r"""\b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b  # a UUID
    | (?<![\w.+-])[\w.+-]+@\w[\w.-]*  # an address
    | \b[^\W\d]*\d\w*  # any word with a digit
    | \b[a-f]{8,}\b  # hex that happens to have none
    | \b[a-z]{2,8}_(?=[a-z]*[A-Z])[A-Za-z]{12,}\b  # the same for an id such as cus_NffrFeUfNVdHib
    """,
    re.VERBOSE,
)
# A number's sign, and the parts of an amount, a time or a list.
_PARTS = re.compile(r"(?:(?<![\w#])[-+])?#(?:[-.,:/ +]{1,2}#)*")
_MAX_REMEMBERED = 100_000


@dataclass(frozen=True)
class Cause:
    """What several failures can have in common."""

    id: str
    task: str
    link: str
    exception: str
    message: str


class FailedLink(NamedTuple):
    """One failure, with its cause, and its `error` as it was raised."""

    run: str
    link: str
    at: float
    cause: Cause
    error: str
    is_undo: bool

    def matches(self, wanted: str) -> bool:
        """Return whether this is its cause's id, or is part of its error, with or without the particulars."""
        if CAUSE_ID.fullmatch(wanted):
            return wanted == self.cause.id
        texts = (self.error, f"{self.cause.exception}: {self.cause.message}")
        return any(wanted.casefold() in text.casefold() for text in texts)


# Decoding errors is most of the work, and a failure never changes.
_remembered: WeakKeyDictionary[Store, dict[StoppedLink, FailedLink]] = WeakKeyDictionary()


def failed_links(
    engine: Engine, states: Collection[RunState], limit: int | None = None
) -> tuple[list[FailedLink], bool]:
    """Return the latest failed links of the runs in these states, or all, and whether `limit` was reached.

    It leaves out those that were tolerated, and those of a run that is on its way to REVOKED or UNDONE.
    """
    backend, known = engine.store.backend, _remembered.setdefault(engine.store, {})
    listed = {one: known.get(one) for one in backend.stopped_links("failed", states, limit)}
    new = {one[:2]: one for one, failed in listed.items() if failed is None}
    if len(known) > _MAX_REMEMBERED:
        known.clear()
    for key, link in backend.read_links(new).items():
        if link.state == "FAILURE":
            listed[new[key]] = known[new[key]] = _failed_link(engine, new[key], link)
    going = backend.records({one.run for one in listed if one.run_state in UNRESOLVED[1:]})
    found = [failed for failed in listed.values() if failed]
    cancelled = {run.id for run in going if run.cancelled and "REVOKED" not in states}
    undoing = {run.id for run in going if run.undo} | {one.run for one in found if one.is_undo}
    found = [one for one in found if one.run not in cancelled and (one.is_undo or one.run not in undoing)]
    return found, len(listed) == limit


def masked(text: str) -> str:
    """Put # for each number and id in a text."""
    return _PARTS.sub("#", _PARTICULAR.sub("#", text))


def _failed_link(engine: Engine, stopped: StoppedLink, link: Link) -> FailedLink:
    failure = Failure.decode(link.error, engine.codec)
    # The members of a group are `pay`, `pay#2` and so on, and a child run's link is named after its id.
    name = "#" if link.plan.child else masked(re.sub(r"#\d+", "", link.name))
    message = failure.message.replace(repr(stopped.run), "'#'").replace(repr(link.name), repr(name))
    cause = _cause(link.plan.task, name, failure.type, masked(message))
    return FailedLink(*stopped[:3], cause, failure.summary, link.plan.undoes is not None)


@lru_cache(1000)
def _cause(task: str, link: str, exception: str, message: str) -> Cause:
    parts = (task, link, exception, message)
    return Cause(f"cause-{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:10]}", *parts)

"""Defines the records of boundaries, which are checkpoints inside a link, and of signals."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Literal, Protocol

from celery_ckpt.model.immutable import record

BoundaryKind = Literal[
    "step",
    "effect",
    "atomic",
    "loop",
    "sleep",
    "wait",
    "signal",
    "send",
    "addition",
    "kept addition",
    "question",
    "child",
    "key",
]
BoundaryState = Literal[
    "open",  # an effect's intent, a block that may have committed, a loop's cursor, or a wait's deadline
    "done",
    "timed out",
    "void",  # an effect or block that is known not to have happened. Its next try has the same key
    "refused",  # one that raised an error in `not_applied`, which the body caught before it made another write
    "forgotten",  # one that happened, and may happen again under the key of a new generation
]
BoundaryKey = tuple[str, str]  # link, name

# These changed the world, so they survive a rewind.
KEPT_ON_REWIND: tuple[BoundaryKind, ...] = ("effect", "atomic")
CLEARED_ON_REWIND: tuple[BoundaryKind, ...] = ("step", "loop", "sleep", "wait", "addition", "question")
# A run that a link has sent survives it too, and has keys of its own.
WRITES: tuple[BoundaryKind, ...] = (*KEPT_ON_REWIND, "send")
OTHER_KINDS: tuple[BoundaryKind, ...] = (*CLEARED_ON_REWIND, "kept addition", "signal", "child", "key")
ALL_KINDS: tuple[BoundaryKind, ...] = (*WRITES, *OTHER_KINDS)
# The name under which a link asks whether what it sends is new. A person's `rerun` makes it done.
QUESTION = "#is what it sends new?"
# The names under which a link notes that its child run exists, and the generation that a redo has given its key.
CHILD_SENT, KEY = "#child run", "#key"
# Signals for the whole run are kept under this, which is no link's name.
SIGNALS = "#signals"
# One for a single link is kept under that link, with this before its name.
_FOR_LINK = "#signal "
# The types that a wait can say that it expects, by name.
ANSWER_TYPES: dict[str, type] = {kind.__name__: kind for kind in (bool, str, int, float, list, dict)}
ATOMIC_TABLE = "ckpt_atomic_records"
TOMBSTONE = "tombstone"


@record(kw_only=True)
class Boundary:
    """What is stored under one name in a link."""

    link: str
    name: str
    kind: BoundaryKind
    state: BoundaryState
    digest: str = ""  # of its arguments. For a wait, the name of the signal's record. For a send, its id
    generation: int = 0
    at: float = 0.0  # when it was written; the store fills it in
    began_at: float | None = None  # of an effect or block that has its result, the `at` of its intent
    until: float | None = None  # a wait's deadline, or when an effect's call can no longer be in flight
    database: str | None = None  # where a block's record is
    place: str | None = None  # the loops that it was in, and their items
    data: bytes | None = None
    extra: str | None = None  # a later release's fields

    @property
    def key(self) -> BoundaryKey:
        """The link's name and the boundary's."""
        return self.link, self.name


def signal_key(awaited: str, link: str | None = None) -> BoundaryKey:
    """Return where the signal for a wait with this digest is kept: the run's, or the one for a single link."""
    return (SIGNALS, awaited) if link is None else (link, _FOR_LINK + awaited)


def address_of(signal: Boundary) -> tuple[str, str | None]:
    """Return what `signal_key` was given for a signal."""
    return signal.name.removeprefix(_FOR_LINK), None if signal.link == SIGNALS else signal.link


def answers_to(wait: Boundary) -> list[BoundaryKey]:
    """Return where the signals that can answer a wait are kept."""
    return [signal_key(wait.digest), signal_key(wait.digest, wait.link)]


def is_answer(signal: Boundary, wait: Boundary) -> bool:
    """Return whether a signal is one for this wait."""
    return wait.kind == "wait" and signal.key in answers_to(wait)


class HookFailed(Exception):
    """An atomic block has committed, and then one of the app's own hooks raised the exception in `args[0]`."""


@record()
class AtomicRecord:
    """The row that an atomic block commits in the app's database."""

    key: str
    run: str  # the run's own key
    digest: str  # of the block's arguments, or TOMBSTONE
    result: bytes | None = None

    @property
    def is_tombstone(self) -> bool:
        """Whether an operator put it there, so that no block can commit under its key."""
        return self.digest == TOMBSTONE


class AppDatabase(Protocol):
    """What an atomic block needs of the app's own database."""

    label: str  # names the database to other processes, and holds no secret

    def prepare(self, *, eager: bool) -> None:
        """Check that a block would commit, and that the table of records exists or can be created."""

    def transaction(
        self, record: AtomicRecord | None
    ) -> AbstractContextManager[tuple[object, Callable[[AtomicRecord], None]]]:
        """Open a transaction and insert the record, which raises if its key is taken.

        It yields the connection, and a function that adds the result to the record.
        """

    def lost_connection(self, error: Exception) -> bool:
        """Return whether the error that has just ended a transaction was the loss of its connection."""

    def has_table(self) -> bool:
        """Return whether the table of records exists."""

    def find(self, key: str) -> AtomicRecord | None:
        """Return the committed record with this key, if there is one."""

    def evict(self, key: str) -> None:
        """End a frozen process's transaction on this key, where the server's own timeout can miss it."""

    def delete(self, keys: Sequence[str]) -> None:
        """Delete the records with these keys."""

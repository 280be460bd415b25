"""The record of an atomic block, which lives in the app's own database."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

ATOMIC_TABLE = "ckpt_atomic_records"
TOMBSTONE = "tombstone"


class HookFailed(Exception):
    """The block has committed, and then one of the app's own hooks raised the argument."""


@dataclass(frozen=True, slots=True)
class AtomicRecord:
    key: str
    run: str  # the run's own key
    digest: str  # of the block's arguments, or TOMBSTONE
    result: bytes | None = None

    @property
    def is_tombstone(self) -> bool:
        return self.digest == TOMBSTONE


class AppDatabase(Protocol):
    label: str  # names the database to other processes, and holds no secret

    def prepare(self, *, eager: bool) -> None:
        """Check that a block would commit, and that the table of records exists or can be created."""

    def transaction(
        self, record: AtomicRecord | None
    ) -> AbstractContextManager[tuple[Any, Callable[[AtomicRecord], None]]]:
        """Insert the record first, which raises if its key is taken. Gives a connection, and a way to add a result."""

    def lost_connection(self, error: Exception) -> bool:
        """Whether the error that has just ended a transaction was the loss of its connection."""

    def has_table(self) -> bool: ...

    def find(self, key: str) -> AtomicRecord | None: ...

    def evict(self, key: str) -> None:
        """End a frozen process's transaction on this key, where the server's own timeout can miss it."""

    def delete(self, keys: Sequence[str]) -> None: ...

"""Runs `iterate`: a loop that saves its position."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from typing import Any, Generic, NoReturn, TypeVar

from celery_ckpt.boundaries.journal import Journal, LoopPosition
from celery_ckpt.boundaries.parks import park_if_in_doubt
from celery_ckpt.errors import UnstorableValue
from celery_ckpt.model.boundaries import Boundary, BoundaryState
from celery_ckpt.model.items import BegunItem
from celery_ckpt.payload.compare import difference
from celery_ckpt.payload.envelope import header_of
from celery_ckpt.payload.versions import Schema

T = TypeVar("T")
Items = Iterable[T] | Callable[[Any], Iterable[T]]

_READ_AHEAD = 500
_MISSING = "An attempt began {item}, which no longer comes. It may be half done, and so may an unsaved one after it"


class Loop(Generic[T]):
    """The items of `self.ckpt.iterate`. Iterate over it once.

    `state` is saved with the loop's position. Change it in place, or assign to it.
    """

    def __init__(self, items: Items[T], state: Any) -> None:
        self.state = state
        self._items = items

    def __iter__(self) -> Iterator[T]:
        return iter(self._items if isinstance(self._items, Iterable) else self._items(None))


class SavedLoop(Loop[T]):
    """A loop inside a link, which starts after the last position that an attempt saved."""

    def __init__(
        self,
        journal: Journal,
        name: str,
        items: Items[T],
        key: Callable[[T], Any],
        every: int,
        state: Any,
        schema: Schema,
        on_save: Callable[[int, int | None], None],
    ) -> None:
        self._journal, self._name, self._key, self._every, self._on_save = journal, name, key, every, on_save
        with journal.boundary(name, "loop") as (stored, _):
            stored = stored if stored and stored.kind == "loop" else None
            cursor: list[Any] = (
                journal.decode(name, stored.data) if stored else [0, None, journal.encode(name, state)[1]]
            )
        self._count, self._last, state = cursor
        if stored and header_of(stored.data or b"").get("tuple"):
            self._last = tuple(self._last)
        self._version = schema.version
        if stored:
            with journal.parking_if_unreadable(name):
                state = schema.upgrade(state, stored.data or b"", name)
        self._keys_digest = stored.digest if stored else ""  # stands for every key so far, in order
        self._finished = stored is not None and stored.state == "done"
        super().__init__(items, state)
        self._begun = False

    def __iter__(self) -> Iterator[T]:
        if self._begun:
            raise self._journal.usage_error(f"The loop {self._name!r} was begun twice. Go through it in one `for`.")
        self._begun = True
        return self._run()

    def _run(self) -> Iterator[T]:
        rest, saved = self._remaining(), self._count
        resumed = saved > 0
        if self._finished:
            return
        writes = -1
        for item in self._checking_unfinished(rest):
            # Before the body, which may change the item.
            key = self._key(item)
            keys_digest = self._extend_digest(self._keys_digest, key)
            position = LoopPosition(self._name, self._journal.digest(self._name, key), resumed)
            outer_items = len(self._journal.items)
            # The item may drop out before its first boundary. Loops that have none pay for one write a batch.
            self._begin(key, position.key, records=self._count == saved or self._journal.writes > writes)
            writes = self._journal.writes
            self._journal.loops.append(position)
            try:
                yield item
            finally:
                self._journal.loops.remove(position)
            del self._journal.items[outer_items:]
            self._count, self._last, self._keys_digest = self._count + 1, key, keys_digest
            if self._count - saved >= self._every:
                self._save(finished=False)
                saved = self._count
        park_if_item_missing(self._journal, self._name)
        self._save(finished=True)

    def _checking_unfinished(self, rest: Iterator[T]) -> Iterator[T]:
        """Yield the items, but park before the cursor passes the place of one that was begun and no longer comes."""
        journal, ahead = self._journal, deque[T]()
        for item in rest:
            ahead.append(item)
            while ahead:
                for unfinished in journal.unfinished_items:
                    is_due = (
                        unfinished.loop == self._name
                        and unfinished.position is not None
                        and unfinished.position <= self._count
                    )
                    if is_due and not self._finds_ahead(unfinished, ahead, rest):
                        _park_missing(journal, unfinished)
                yield ahead.popleft()

    def _finds_ahead(self, unfinished: BegunItem, ahead: deque[T], rest: Iterator[T]) -> bool:
        """Read ahead for the item, as new ones may have come before it."""

        def is_unfinished(item: T) -> bool:
            return self._journal.digest(self._name, self._key(item)) == unfinished.key

        if any(map(is_unfinished, ahead)):
            return True
        for item in islice(rest, _READ_AHEAD - len(ahead)):
            ahead.append(item)
            if is_unfinished(item):
                return True
        return False

    def _begin(self, key: Any, digest: str, *, records: bool) -> None:
        """Note the item as begun. The items may come from a query that leaves out what the loop has touched."""
        journal, name = self._journal, self._name
        if unfinished := next(
            (item for item in journal.unfinished_items if (item.loop, item.key) == (name, digest)), None
        ):
            if self.state is not None and self._count < (unfinished.position or 0):
                _park_missing(
                    journal,
                    unfinished,
                    "Items that were done before {item} no longer come, so the loop's state lacks them",
                )
            journal.unfinished_items.remove(unfinished)
        label = None if journal.engine.codec.cipher else repr(key)[:80]
        journal.items.append(BegunItem(name, digest, self._count, label))
        if records:
            with journal.exclusively(name, may_be_in_transaction=True):  # an item is begun even if that rolls back
                journal.write_begun()

    def _remaining(self) -> Iterator[T]:
        if not isinstance(self._items, Iterable):
            return iter(() if self._finished else self._items(self._last))
        rest, keys_digest = iter(self._items), ""
        for item in islice(rest, self._count):
            keys_digest = self._extend_digest(keys_digest, self._key(item))
        if keys_digest != self._keys_digest:
            self._journal.park(
                "changed",
                f"The first {self._count} items of {self._name!r}, which are done, no longer have the same keys. "
                f"Put them back and resume, or start the loop again with rewind({self._journal.link!r}).",
            )
        return rest

    def _extend_digest(self, keys_digest: str, key: Any) -> str:
        return hashlib.sha256(f"{keys_digest}{self._journal.digest(self._name, key)}".encode()).hexdigest()

    def _save(self, *, finished: bool) -> None:
        journal, name = self._journal, self._name
        with journal.exclusively(name):
            # Past this item, no attempt would meet the write again. After a rewind, a doubt may still lie ahead.
            if journal.doubt is not None and journal.doubt in journal.used:
                park_if_in_doubt(journal, f" So the loop {name!r} may not go on.")
            last = None if isinstance(self._items, Iterable) else self._last
            data, (_, _, state) = journal.encode(
                name, [self._count, last, self.state], version=self._version, tuple=isinstance(last, tuple)
            )
            if found := difference(self.state, state, "state"):
                message = f"{name!r} would resume with another state than it has: {found}. Use text keys."
                raise UnstorableValue(message, run_id=journal.attempt.run_id, link=journal.link)
            kept: BoundaryState = "done" if finished else "open"
            cursor = Boundary(
                link=journal.link, name=name, kind="loop", state=kept, digest=self._keys_digest, data=data
            )
            read = journal.write(cursor, is_progress=True)
            self._on_save(self._count, len(self._items) if isinstance(self._items, Sized) else None)
            if not finished:
                journal.stop_if_halted(read)
                if journal.engine.publisher.shutting_down():
                    journal.requeue("handed over", "its worker is shutting down")


def park_if_item_missing(journal: Journal, loop: str | None = None) -> None:
    """Park if this loop, or any, is at its end without an item that an earlier attempt began."""
    for item in journal.unfinished_items:
        if loop in (None, item.loop):
            _park_missing(journal, item)


def _park_missing(journal: Journal, item: BegunItem, trouble: str = _MISSING) -> NoReturn:
    which = f"the item {item.label} of" if item.label else "an item of"
    journal.park(
        "missing",
        f"{trouble.format(item=f'{which} {item.loop!r}')}. Have the loop given what it had, and resume. Or put "
        f"that right by hand, and go on with rerun({journal.link!r}, attempt={journal.attempt.link.attempts}).",
    )

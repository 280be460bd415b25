"""Keeps semaphores in one hash, and each line in a sorted set. A change applies only if its semaphores are as read."""

import random
import time
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import TypeVar

from celery_ckpt.model.semaphores import Entry, Semaphore, dump_entry, dump_semaphore, load_entry, load_semaphore
from celery_ckpt.store.redis.layout import Keys
from celery_ckpt.store.redis.server import Server, Write

T = TypeVar("T")
_LONGEST_BACKOFF = 0.05


class Semaphores:
    """The semaphores of one namespace."""

    def __init__(self, server: Server, keys: Keys) -> None:
        self._server = server
        self._keys = keys

    def change(self, names: Sequence[str], apply: Callable[[list[Semaphore], float], T]) -> T:
        """Apply a change to semaphores, again and again until nobody else has come between."""
        table = self._keys.semaphores
        for tries in count():
            now, stored = self._server.read({table: [*names, *map(_version_field, names)]})
            found = [load_semaphore(stored[table, name], partial(self._first_waiters, name)) for name in names]
            answer = apply(found, now)
            write = Write({(table, _version_field(name)): stored[table, _version_field(name)] for name in names})
            for name, semaphore in zip(names, found, strict=True):
                write.commands += self._commands(name, semaphore)
            if all(self._server.write(write)):
                return answer
            time.sleep(random.uniform(0, min(0.001 * 2 ** min(tries, 10), _LONGEST_BACKOFF)))
        raise AssertionError("count() has no end")

    def read(self, name: str) -> tuple[Semaphore, float]:
        """Return a semaphore, and the time."""
        now, stored = self._server.read({self._keys.semaphores: [name]})
        return load_semaphore(stored[self._keys.semaphores, name], partial(self._first_waiters, name)), now

    def all_keys(self) -> list[str]:
        """Return every key that the semaphores use."""
        with self._server.client() as client:
            names = client.zrangebyscore(self._keys.semaphore_checks, "-inf", "+inf", 0, -1)
        return [self._keys.semaphores, self._keys.semaphore_checks, *(self._keys.waiters(n.decode()) for n in names)]

    def _first_waiters(self, name: str, limit: int) -> list[tuple[Entry, float]]:
        with self._server.client() as client:
            found = client.zrange(self._keys.waiters(name), 0, limit - 1, withscores=True)
        return [(load_entry(entry), position) for entry, position in found]

    def _commands(self, name: str, semaphore: Semaphore) -> list[tuple[str, ...]]:
        table, checks, line = self._keys.semaphores, self._keys.semaphore_checks, self._keys.waiters(name)
        # The write that adds comes first, so that a full server refuses all of it.
        commands: list[tuple[str, ...]] = (
            [("HDEL", table, name, _version_field(name)), ("ZREM", checks, name)]
            if semaphore.is_unused
            else [
                ("HSET", table, name, dump_semaphore(semaphore), _version_field(name), uuid.uuid4().hex),
                ("ZADD", checks, repr(semaphore.check_at), name),
            ]
        )
        commands += [("ZREM", line, dump_entry(entry)) for entry in semaphore.left]
        return commands + [("ZADD", line, repr(at), dump_entry(entry)) for entry, at in semaphore.joined.items()]


def _version_field(name: str) -> str:
    """Return the field that changes with every write to a semaphore or its line."""
    return f"{name}:version"

"""Runs the Lua scripts that read and write atomically, and turns Redis's errors into `StoreUnavailable`."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import redis
from redis.exceptions import RedisClusterException

from celery_ckpt.errors import StoreRefused, StoreUnavailable
from celery_ckpt.settings import Settings
from celery_ckpt.store.redis.clients import Client, Reply, connector


def _lua(*names: str) -> bytes:
    return b"".join(files(__package__).joinpath(f"{name}.lua").read_bytes() for name in names)


_SCRIPTS = {
    **{name: _lua(name) for name in ("read", "links", "running", "write", "due", "close", "find", "listed", "stopped")},
    "upgrade": _lua("index", "upgrade"),
    "claim": _lua("index", "run", "claim") + b"return operate(claim_link)",
    "save_boundary": _lua("index", "run", "save_boundary") + b"return operate(save_boundary)",
    "change_run": _lua("index", "run", "claim", "change_run") + b"return operate(change_run)",
}
# Waiting does not mend these: a full server, a missing right, a failing disk, or a key of another type.
_REFUSALS = (redis.exceptions.OutOfMemoryError, redis.exceptions.NoPermissionError)
_REFUSED = ("MISCONF", "WRONGTYPE", "The user executing the script", "ACL failure in script")
_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode

TOO_LARGE = 0


def _sha1(data: bytes) -> str:
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()


@dataclass
class Write:
    """Commands that run only if some hash fields still are as they were read."""

    guards: dict[tuple[str, str], bytes | None] = field(default_factory=dict)
    commands: list[tuple[str, ...]] = field(default_factory=list)  # name, key, arguments

    def reindex(self, member: str, before: Mapping[str, float], after: Mapping[str, float]) -> None:
        """Add the commands that move a member from one set of indexes and scores to another."""
        self.commands += [("ZREM", key, member) for key in before if key not in after]
        self.commands += [
            ("ZADD", key, repr(score), member) for key, score in after.items() if before.get(key) != score
        ]


class Server:
    """A Redis server or cluster, with one client for each process."""

    def __init__(self, settings: Settings) -> None:
        self.label, self.connect = connector(settings)
        # By process: a forked child must share neither sockets nor locks with its parent.
        self._clients: dict[int, Client] = {}

    @contextmanager
    def client(self) -> Iterator[Client]:
        """Yield this process's client. A Redis error inside the block becomes `StoreUnavailable`."""
        with self.errors_mapped():
            if os.getpid() not in self._clients:
                self._clients[os.getpid()] = self.connect()
            yield self._clients[os.getpid()]

    @contextmanager
    def errors_mapped(self) -> Iterator[None]:
        """Turn a Redis error inside the block into `StoreUnavailable`."""
        try:
            yield
        except (redis.RedisError, RedisClusterException, OSError) as error:
            # Some of redis-py's messages show a whole connection pool, with its arguments.
            cause = str(error).partition("<")[0].strip(" .:") or type(error).__name__
            advice = "Check that Redis is up and has room, that its ACL allows this, and that ckpt_store_url is right."
            kind = StoreRefused if isinstance(error, _REFUSALS) or cause.startswith(_REFUSED) else StoreUnavailable
            raise kind(f"Cannot use the store {self.label}: {cause}. {advice}") from None

    def close(self) -> None:
        """Close this process's client."""
        if client := self._clients.pop(os.getpid(), None):
            client.close()

    def read(
        self, wanted: Mapping[str, Sequence[str]], limit: int | None = None
    ) -> tuple[float, dict[tuple[str, str], Any]]:
        """Return the time, and the wanted fields of each hash: bytes, None, or TOO_LARGE above `limit` bytes."""
        arguments = [part for names in wanted.values() for part in (str(len(names)), *names)]
        now, *found = self.run("read", list(wanted), [-1 if limit is None else limit, *arguments])
        places = [(key, name) for key, names in wanted.items() for name in names]
        return float(now), dict(zip(places, found, strict=True))

    def write(self, *writes: Write) -> list[bool]:
        """Apply each write whose guards hold, and return which were applied."""
        # As one JSON text, because the client is slow to send many arguments.
        keys: dict[str, int] = {}
        orders = [
            [
                [
                    (keys.setdefault(key, len(keys) + 1), name, "" if value is None else _sha1(value))
                    for (key, name), value in write.guards.items()
                ],
                [(name, keys.setdefault(key, len(keys) + 1), *rest) for name, key, *rest in write.commands],
            ]
            for write in writes
        ]
        return [bool(applied) for applied in self.run("write", list(keys), [_encode(orders)])] if writes else []

    def run(self, script: str, keys: Sequence[str], arguments: Sequence[bytes | str | int]) -> Reply:
        """Run a script, and return its reply."""
        with self.client() as client:
            try:
                return client.evalsha(_DIGESTS[script], len(keys), *keys, *arguments)
            except redis.exceptions.NoScriptError:
                # Unlike SCRIPT LOAD, this reaches only the node that has the keys.
                return client.eval(_SCRIPTS[script], len(keys), *keys, *arguments)


_DIGESTS = {name: _sha1(script) for name, script in _SCRIPTS.items()}

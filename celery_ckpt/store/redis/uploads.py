"""Uploads a large value once, ahead of its transaction, which may have to be tried many times."""

import hashlib
import uuid
from contextlib import suppress
from typing import Any

from celery_ckpt.errors import StoreUnavailable
from celery_ckpt.store.redis.server import Server, Write

LARGE = 256 * 1024


class Uploads:
    """The large values of one transaction, kept in spare fields of its run's hash until it ends."""

    def __init__(self, server: Server, key: str) -> None:
        self._server = server
        self._key = key
        self._staged: dict[bytes, str] = {}

    def upload_large_values(self, write: Write) -> Write:
        """Upload a write's large values, and return a write that copies them into place."""
        return Write(write.guards, [self._upload_if_large(command) for command in write.commands])

    def _upload_if_large(self, command: tuple[Any, ...]) -> tuple[Any, ...]:
        if command[0] != "HSET" or len(command[3]) < LARGE:
            return command
        _, key, name, data = command
        digest = hashlib.sha256(data).digest()
        if digest not in self._staged:
            self._staged[digest] = f"staged:{uuid.uuid4().hex}"
            self._server.write(Write(commands=[("HSET", key, self._staged[digest], data)]))
        return ("copy", key, self._staged[digest], name)

    def __enter__(self) -> "Uploads":
        return self

    def __exit__(self, *_: object) -> None:
        # A copy that is left behind only takes room, until its run is deleted.
        if self._staged:
            with suppress(StoreUnavailable):
                self._server.write(Write(commands=[("HDEL", self._key, *self._staged.values())]))

"""Keeps the heads of bulk actions in one hash, and each one's other parts in a hash of their own."""

from collections.abc import Collection, Mapping

from typing_extensions import override

from celery_ckpt.model.bulk import HEAD
from celery_ckpt.store.backend import BulkRecords
from celery_ckpt.store.redis.layout import Keys
from celery_ckpt.store.redis.server import Server, Write


class RedisBulkRecords(BulkRecords):
    """The bulk actions of one namespace."""

    def __init__(self, server: Server, keys: Keys) -> None:
        self._server = server
        self._keys = keys

    @override
    def heads(self) -> tuple[list[str], float]:
        now, found = self._server.read({self._keys.bulk: self._ids()})
        return [head.decode() for head in found.values() if head], now

    @override
    def read(self, bulk_id: str, parts: Collection[str]) -> tuple[dict[str, str], float]:
        now, found = self._server.read({self._keys.bulk: [bulk_id], self._keys.bulk_parts(bulk_id): list(parts)})
        named = ((HEAD if key == self._keys.bulk else name, data) for (key, name), data in found.items())
        return {part: data.decode() for part, data in named if data}, now

    @override
    def write(self, bulk_id: str, head: str | None, parts: Mapping[str, str]) -> bool:
        others = [("HSET", self._keys.bulk_parts(bulk_id), part, data) for part, data in parts.items() if part != HEAD]
        return self._if_unchanged(bulk_id, head, ("HSET", self._keys.bulk, bulk_id, parts[HEAD]), *others)

    @override
    def erase(self, bulk_id: str, head: str) -> None:
        self._if_unchanged(bulk_id, head, ("HDEL", self._keys.bulk, bulk_id), ("DEL", self._keys.bulk_parts(bulk_id)))

    def all_keys(self) -> list[str]:
        """Return every key that bulk actions use."""
        return [self._keys.bulk, *map(self._keys.bulk_parts, self._ids())]

    def _ids(self) -> list[str]:
        with self._server.client() as client:
            return [bulk_id.decode() for bulk_id in client.hgetall(self._keys.bulk)]

    def _if_unchanged(self, bulk_id: str, head: str | None, *commands: tuple[str, ...]) -> bool:
        guard = {(self._keys.bulk, bulk_id): None if head is None else head.encode()}
        return all(self._server.write(Write(guard, list(commands))))

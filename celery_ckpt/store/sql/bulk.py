"""Keeps bulk actions in SQL, with a row for each part."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import sqlalchemy as sa
from typing_extensions import override

from celery_ckpt.model.bulk import HEAD
from celery_ckpt.store.backend import BulkRecords
from celery_ckpt.store.sql.dialects.base import Access, Database
from celery_ckpt.store.sql.tables import bulk_actions

T = TypeVar("T")


class SqlBulkRecords(BulkRecords):
    """The bulk actions of one namespace. A write locks its action's head."""

    def __init__(self, database: Database, namespace: str, prepare: Callable[[], object]) -> None:
        """Open them. `prepare` checks or migrates the schema."""
        self._database = database
        self._namespace = namespace
        self._prepare = prepare
        self._rows = sa.select(bulk_actions.c.data, bulk_actions.c.part).filter_by(namespace=namespace)

    @override
    def heads(self) -> tuple[list[str], float]:
        found, now = self._select(self._rows.filter_by(part=HEAD))
        return [data for _, data in found], now

    @override
    def read(self, bulk_id: str, parts: Collection[str]) -> tuple[dict[str, str], float]:
        found, now = self._select(self._rows.filter_by(id=bulk_id).where(bulk_actions.c.part.in_([HEAD, *parts])))
        return dict(found), now

    @override
    def write(self, bulk_id: str, head: str | None, parts: Mapping[str, str]) -> bool:
        def write(connection: sa.Connection) -> bool:
            if head is not None and not self._lock(connection, bulk_id, head):
                return False
            owner = {"namespace": self._namespace, "id": bulk_id}
            for part, data in parts.items():
                if part == HEAD and head is not None:
                    connection.execute(bulk_actions.update().filter_by(**owner, part=HEAD), {"data": data.encode()})
                else:
                    connection.execute(bulk_actions.insert(), owner | {"part": part, "data": data.encode()})
            return True

        return self._run("write", write)

    @override
    def erase(self, bulk_id: str, head: str) -> None:
        def erase(connection: sa.Connection) -> None:
            if self._lock(connection, bulk_id, head):
                connection.execute(bulk_actions.delete().filter_by(namespace=self._namespace, id=bulk_id))

        self._run("write", erase)

    def _lock(self, connection: sa.Connection, bulk_id: str, head: str) -> bool:
        stored = connection.scalar(self._rows.filter_by(part=HEAD, id=bulk_id).with_for_update())
        return bool(stored == head.encode())

    def _select(self, query: sa.Executable) -> tuple[list[tuple[str, str]], float]:
        def read(connection: sa.Connection) -> tuple[list[tuple[str, str]], float]:
            return [(part, data.decode()) for data, part in connection.execute(query)], self._database.now(connection)

        return self._run("read", read)

    def _run(self, access: Access, work: Callable[[sa.Connection], T]) -> T:
        self._prepare()
        return self._database.run(access, work)

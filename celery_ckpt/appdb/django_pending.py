"""Keeps pending runs in the database of a Django alias."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from django.db import Error, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from typing_extensions import override

from celery_ckpt.appdb.django import is_in_memory, private_connection
from celery_ckpt.appdb.pending import FIND_SCHEMA, reaching
from celery_ckpt.errors import InvalidSetting
from celery_ckpt.model.pending import PENDING_TABLE, AppTransaction, PendingRow, PendingTable


class DjangoPendingTable(PendingTable):
    """The table, on a new connection for each call. The thread's own may have rows that it has not committed."""

    def __init__(self, name: str, alias: str) -> None:
        self.name, self.alias = name, alias
        self.table: str | None = None  # with its schema, once it has been found

    @override
    def is_in_memory(self) -> bool:
        return is_in_memory(self.alias)

    @override
    def create(self) -> None:
        """Do nothing: `manage.py migrate` creates it."""

    @override
    def prepare(self) -> None:
        if self.table is None:
            with self._cursor() as cursor:
                if not self._exists(cursor):
                    raise InvalidSetting(
                        f"The table {PENDING_TABLE} is missing. Run: manage.py migrate --database {self.alias}"
                    )

    @override
    def rows(self, namespace: str, limit: int, *, run: str | None = None, after: str = "") -> list[PendingRow]:
        with self._cursor() as cursor:
            if not self._exists(cursor):
                return []
            cursor.execute(
                f"SELECT id, namespace, run, data FROM {self.table} WHERE namespace = %s AND id > %s "
                f"{'AND run = %s' if run else ''} ORDER BY id LIMIT {limit:d}",
                [namespace, after, *([run] if run else [])],
            )
            return [PendingRow(row[0], row[1], row[2], bytes(row[3])) for row in cursor.fetchall()]

    @override
    def delete(self, ids: Sequence[str]) -> None:
        with self._cursor() as cursor:
            cursor.execute(f"DELETE FROM {self.table} WHERE id IN ({', '.join(['%s'] * len(ids))})", list(ids))

    def _exists(self, cursor: CursorWrapper) -> bool:
        if self.table is None:
            cursor.execute(FIND_SCHEMA[cursor.db.vendor])
            for (schema,) in cursor.fetchall():
                self.table = f"{cursor.db.ops.quote_name(schema).replace('%', '%%')}.{PENDING_TABLE}"
        return self.table is not None

    @contextmanager
    def _cursor(self) -> Iterator[CursorWrapper]:
        with reaching(self.name, (Error,)), self._connection() as connection, connection.cursor() as cursor:
            yield cursor

    @contextmanager
    def _connection(self) -> Iterator[BaseDatabaseWrapper]:
        with private_connection(self.alias) as connection:
            if connection.vendor == "mysql":
                with connection.cursor() as cursor:
                    cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
            yield connection


class _OnThreadsConnection(DjangoPendingTable):
    """The table for a hook, whose thread's connection has just committed, or stands in for that in a `TestCase`."""

    @override
    def _connection(self) -> AbstractContextManager[BaseDatabaseWrapper]:  # type: ignore[override]
        return nullcontext(connections[self.alias])


class DjangoTransaction(AppTransaction):
    """This thread's transaction on an alias."""

    def __init__(self, table: DjangoPendingTable) -> None:
        self.name, self._table = table.name, table

    @override
    def add(self, row: PendingRow, on_commit: Callable[[PendingTable], None]) -> None:
        alias, connection = self._table.alias, connections[self._table.alias]
        own = _OnThreadsConnection(self.name, alias)
        # SQLite has one schema, and this transaction may have locked other connections out.
        found = own if connection.vendor == "sqlite" else self._table
        found.prepare()
        own.table = found.table
        with connection.cursor() as cursor:
            cursor.execute(f"INSERT INTO {own.table} (id, namespace, run, data) VALUES (%s, %s, %s, %s)", list(row))
        if connection.in_atomic_block or connection.get_autocommit():  # Django has no hook for a commit by hand
            transaction.on_commit(partial(on_commit, own), using=alias)

"""Runs atomic blocks on a Django database alias."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from django.apps import apps
from django.db import Error, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from typing_extensions import override

from celery_ckpt.appdb import limits
from celery_ckpt.errors import InvalidBoundary, InvalidSetting
from celery_ckpt.model.boundaries import ATOMIC_TABLE, AppDatabase, AtomicRecord, HookFailed

PREFIX = "django:"
_prepared: set[str] = set()


@contextmanager
def private_connection(alias: str) -> Iterator[BaseDatabaseWrapper]:
    """Yield a new connection that commits each statement, and close it. A database in memory has only the one.

    It is not from the alias's pool, which its caller may have used up, and which must not cross a worker's fork.
    """
    own = connections[alias]
    if is_in_memory(alias):
        yield own
        return
    options = {name: value for name, value in own.settings_dict["OPTIONS"].items() if name != "pool"}
    with closing(type(own)(own.settings_dict | {"OPTIONS": options, "AUTOCOMMIT": True}, alias)) as connection:
        yield connection


def is_in_memory(alias: str) -> bool:
    """Return whether an alias is SQLite in memory, as in a test."""
    return bool(connections[alias].vendor == "sqlite" and connections[alias].is_in_memory_db())


class DjangoDatabase(AppDatabase):
    """The app's database behind a Django alias."""

    def __init__(self, alias: str, timeout: float) -> None:
        if alias not in connections:
            raise InvalidSetting(f"Django has no database {alias!r}. Its aliases are {', '.join(connections)}.")
        if not apps.is_installed("celery_ckpt.django"):
            raise InvalidSetting("Add 'celery_ckpt.django' to INSTALLED_APPS, then run: manage.py migrate")
        self.label = PREFIX + alias
        self.alias = alias
        self._timeout = timeout
        self._last_used = None
        self._records = apps.get_model("celery_ckpt", "AtomicRecord").objects.using(alias)

    @property
    def _connection(self) -> BaseDatabaseWrapper:
        return connections[self.alias]  # each thread has its own

    @override
    def prepare(self, *, eager: bool) -> None:
        # There Django's `atomic` is only a savepoint. In eager mode the caller's transaction, or a test's, will do.
        if not (eager and self._connection.in_atomic_block) and not self._connection.get_autocommit():
            raise self._would_not_commit()
        if self.alias not in _prepared and not self.has_table():
            raise InvalidSetting(f"The table {ATOMIC_TABLE} is missing. Run: manage.py migrate --database {self.alias}")
        _prepared.add(self.alias)

    @override
    @contextmanager
    def transaction(self, record: AtomicRecord | None) -> Iterator[tuple[object, Callable[[AtomicRecord], None]]]:
        vendor = self._connection.vendor
        committed: list[bool] = []
        if record and not self._connection.settings_dict["AUTOCOMMIT"]:
            raise self._would_not_commit()
        try:
            with limits.limited_session(self._execute, vendor, self._timeout), transaction.atomic(using=self.alias):
                self._last_used = self._connection.connection
                if record:
                    transaction.on_commit(lambda: committed.append(True), using=self.alias)
                    limits.limit_transaction(self._execute, vendor, record.key, self._timeout)
                    self._records.create(id=record.key, run=record.run, digest=record.digest)
                yield self._connection, self._keep
        except Exception as error:
            if committed:
                raise HookFailed(error) from error
            raise

    @override
    def lost_connection(self, error: Exception) -> bool:
        # Django replaces a connection that it could not roll back.
        return isinstance(error, Error) and self._connection.connection is not self._last_used

    @override
    def has_table(self) -> bool:
        if self._connection.vendor == "postgresql":
            # Along the whole search path: django-tenants lists only the tenant's own tables.
            return any(self._execute(f"SELECT to_regclass('{ATOMIC_TABLE}')") or ())
        return ATOMIC_TABLE in self._connection.introspection.table_names()

    @override
    def find(self, key: str) -> AtomicRecord | None:
        if not self._connection.in_atomic_block:
            self._connection.close_if_unusable_or_obsolete()
        for run, digest, result in self._records.filter(id=key).values_list("run", "digest", "result"):
            return AtomicRecord(key, run, digest, None if result is None else bytes(result))
        return None

    @override
    def evict(self, key: str) -> None:
        limits.evict(self._execute, self._connection.vendor, key, self._timeout)

    @override
    def delete(self, keys: Sequence[str]) -> None:
        with private_connection(self.alias) as connection, connection.cursor() as cursor:
            cursor.execute(f"DELETE FROM {ATOMIC_TABLE} WHERE id IN ({', '.join(['%s'] * len(keys))})", list(keys))

    def _would_not_commit(self) -> InvalidBoundary:
        return InvalidBoundary(
            f"An atomic block would not commit on the database {self.alias!r}, which has AUTOCOMMIT off or a "
            "transaction left open. Use an alias with AUTOCOMMIT on, outside any transaction."
        )

    def _keep(self, record: AtomicRecord) -> None:
        # Also raises if the function caught a database error, after which Django would roll back in silence.
        if not self._records.filter(id=record.key).update(result=record.result):
            raise InvalidBoundary(
                "The block's transaction was rolled back, and its function went on. Let the error out."
            )

    def _execute(self, statement: str) -> Sequence[object] | None:
        with self._connection.cursor() as cursor:
            cursor.execute(statement)
            return cursor.fetchone() if cursor.description else None

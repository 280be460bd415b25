"""Manages connections and transactions. A subclass holds what is particular to one database."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar
from weakref import WeakSet

import sqlalchemy as sa

from celery_ckpt.errors import InvalidSetting, StoreUnavailable, UnknownRun
from celery_ckpt.model.formats import Row
from celery_ckpt.settings import Settings
from celery_ckpt.store.backend import Shortcut

_databases: "WeakSet[Database]" = WeakSet()


class RolledBack(StoreUnavailable):
    """The server ended a transaction that had begun, as it does if this process stalls. Nothing was written."""


class Database(ABC):
    """A SQLAlchemy engine, set up for the store."""

    clock: ClassVar[sa.TextClause]
    install_hint: ClassVar[str]
    skew = 0.0  # a test's, in seconds
    discards_connections = True  # not where the connection is the database
    shortcut: Shortcut | None = None
    has_schemas: ClassVar[bool] = False
    # What to set, and a query that says whether it needs setting.
    lax_settings: ClassVar[Mapping[str, str]] = {}

    def __init__(self, url: sa.URL, settings: Settings, defaults: Mapping[str, Any]) -> None:
        # A query string may hold a password too.
        self.label = url.set(query={}).render_as_string(hide_password=True)
        given = dict(settings.store_options)
        self.release_connection: Callable[[], None] = lambda: None  # to the pool, what the shortcut has kept
        self.lock_timeout = 0.0  # for ever
        nested = [*url.query, *given, *given.get("execution_options", ()), *given.get("connect_args", ())]
        if unsafe := {"isolation_level", "autocommit"}.intersection(nested):
            raise InvalidSetting(f"The store runs its own transactions. Remove {unsafe.pop()} from its settings.")
        self.schema: str | None = given.pop("schema", None)
        if self.schema is not None:
            if not (self.has_schemas and isinstance(self.schema, str) and re.fullmatch(r"[\w -]{1,63}", self.schema)):
                raise InvalidSetting(
                    "The store option 'schema' is for PostgreSQL, and is up to 63 letters, digits, spaces, _ or -."
                )
            given["execution_options"] = {
                **given.get("execution_options", {}),
                "schema_translate_map": {None: self.schema},
            }
        try:
            connect_args = {**defaults["connect_args"], **given.get("connect_args", {})}
            options = {**defaults, **given, "connect_args": connect_args, "hide_parameters": True}
            self.engine = sa.create_engine(url, **options)
        except ImportError as error:
            raise InvalidSetting(
                f"{self.label} needs the module {error.name}. Install it, or use the usual driver. {self.install_hint}"
            ) from None
        except (TypeError, ValueError, sa.exc.ArgumentError) as error:
            raise InvalidSetting(f"Bad ckpt_store_url or ckpt_store_options: {error}") from None
        if self.engine.dialect.is_async:
            raise InvalidSetting(f"ckpt_store_url names an asyncio driver, {url.drivername}. Use a blocking one.")
        _databases.add(self)

    @abstractmethod
    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        """Open a transaction. One that only reads sees a single point in time."""

    @abstractmethod
    def lock_schema(self, connection: sa.Connection) -> None:
        """Keep other migrations out until this transaction ends."""

    @abstractmethod
    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        """Return an INSERT that does nothing if the row's key is taken."""

    def insert_many(self, connection: sa.Connection, table: sa.Table, rows: Sequence[Row]) -> None:
        """Insert rows that all have the same columns."""
        connection.execute(table.insert(), rows)

    def now(self, connection: sa.Connection) -> float:
        """Return the server's time, in seconds since 1970."""
        return float(connection.execute(self.clock).scalar_one()) + self.skew

    def end(self, connection: sa.Connection, *, write: bool) -> None:
        """Commit the transaction."""
        connection.commit()

    def free_frozen_locks(self) -> None:  # noqa: B027
        """End what a frozen process holds, where the server's own timeouts can miss it."""

    def advice(self, error: str) -> str:
        """Say what to do about a driver's error."""
        if "permission denied" in error or "command denied" in error:
            return "Run `celery ckpt db upgrade` as a role that may create tables, and grant this one their use."
        return "Check that the database is up and that ckpt_store_url is right."

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[sa.Connection]:
        """Yield a connection in a transaction, and commit it. A driver's error becomes `StoreUnavailable`."""
        working = False
        try:
            with self._connect(write) as connection:
                try:
                    working = True
                    yield connection
                    working = False
                    self.end(connection, write=write)
                except UnknownRun:
                    self.end(connection, write=write)  # nothing has been written
                    raise
                except BaseException:
                    # A signal handler may have raised in the middle of a round trip.
                    if self.discards_connections:
                        connection.invalidate()
                    raise
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            cause = " ".join(str(getattr(error, "orig", error)).split())
            ended = (working and getattr(error, "connection_invalidated", False)) or "idle-in-transaction" in cause
            kind = RolledBack if ended else StoreUnavailable
            raise kind(f"Cannot use the store {self.label}: {cause}. {self.advice(cause)}") from None

    def _connect(self, write: bool, *, reconnect: bool = True) -> sa.Connection:
        self.release_connection()
        try:
            connection = self.engine.connect()
        except TypeError as error:
            raise InvalidSetting(f"The driver refuses an option in ckpt_store_url or its options: {error}") from None
        try:
            self.begin(connection, write=write)
        except BaseException as error:
            connection.invalidate()
            connection.close()
            # The server cut a pooled connection while it was idle. Nothing has been written yet.
            if reconnect and isinstance(error, sa.exc.DBAPIError) and error.connection_invalidated:
                return self._connect(write, reconnect=False)
            raise
        return connection

    def close(self) -> None:
        """Close this process's connections."""
        self.release_connection()
        self.engine.dispose()


def _leave_connections_to_the_parent() -> None:
    for database in _databases:
        if database.discards_connections:
            database.engine.dispose(close=False)


os.register_at_fork(after_in_child=_leave_connections_to_the_parent)

"""Manages connections and transactions. A subclass holds what is particular to one database."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Literal, TypeVar
from weakref import WeakSet

import sqlalchemy as sa

from celery_ckpt.errors import InvalidSetting, RunDamaged, StoreRefused, StoreUnavailable, UnknownRun
from celery_ckpt.settings import Settings
from celery_ckpt.store.backend import Locked, Subscriber

T = TypeVar("T")
# A statement needs no transaction around it. One that reads sees a single point in time.
Access = Literal["statement", "read", "write"]

_databases: "WeakSet[Database]" = WeakSet()


class RolledBack(StoreUnavailable):
    """The connection was cut or given up before a transaction's commit, or in a lone statement."""


class Deadlocked(StoreUnavailable):
    """The server rolled a transaction back, so that another could go on."""


class Database(ABC):
    """A SQLAlchemy engine, set up for the store."""

    server_clock: ClassVar[sa.ColumnElement[float]]  # in seconds since 1970
    skew = 0.0  # the sandbox's, in seconds
    install_hint: ClassVar[str]
    discards_connections = True  # not where the connection is the database
    prefix = ""  # its schema, as it goes before a name in SQL text
    has_schemas: ClassVar[bool] = False
    # What to set, and a query that says whether it needs setting.
    lax_settings: ClassVar[Mapping[str, str]] = {}

    def __init__(self, url: sa.URL, settings: Settings, defaults: Mapping[str, Any]) -> None:
        # A query string may hold a password too.
        self.label = url.set(query={}).render_as_string(hide_password=True)
        given = dict(settings.store_options)
        self.lock_timeout = 0.0  # no limit of its own
        self.claim_wait = settings.lease / 2 + 1  # for a lock. By then the server has ended a frozen client's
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
            options["json_deserializer"] = _json_or_text
            self.engine = sa.create_engine(url, **options)
        except ImportError as error:
            raise InvalidSetting(
                f"{self.label} needs the module {error.name}. Install it, or use the usual driver. {self.install_hint}"
            ) from None
        except (TypeError, ValueError, sa.exc.ArgumentError) as error:
            raise InvalidSetting(f"Bad ckpt_store_url or ckpt_store_options: {error}") from None
        if self.engine.dialect.is_async:
            raise InvalidSetting(f"ckpt_store_url names an asyncio driver, {url.drivername}. Use a blocking one.")
        self.clock = self.server_clock + sa.bindparam("skew", callable_=lambda: self.skew, type_=sa.Double)
        self._now = sa.select(self.clock)
        sa.event.listen(self.engine, "handle_error", self._leave_replica)
        _databases.add(self)

    @abstractmethod
    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        """Open a transaction."""

    @abstractmethod
    def classify(self, error: BaseException | None) -> type[StoreUnavailable]:
        """Return what a driver's error means: a lock, a refusal that waiting does not mend, or an outage."""

    @abstractmethod
    def lock_schema(self, connection: sa.Connection) -> None:
        """Keep other migrations out until this transaction ends."""

    @abstractmethod
    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        """Return an INSERT that does nothing if the row's key is taken."""

    def is_read_only(self, error: BaseException) -> bool:
        """Return whether a driver's error says that the server takes no writes, as a former primary does."""
        return False

    def _leave_replica(self, context: sa.engine.ExceptionContext) -> None:
        # SQLAlchemy then replaces all of the pool's connections, and `run` tries again.
        context.is_disconnect |= self.is_read_only(context.original_exception)

    def insert_to_change(self, table: sa.Table) -> sa.Insert:
        """Return such an INSERT for a row that the transaction will then lock or update."""
        return self.insert_if_absent(table)

    def now(self, connection: sa.Connection) -> float:
        """Return the server's time, in seconds since 1970."""
        return float(connection.execute(self._now).scalar_one())

    def end(self, connection: sa.Connection, access: Access, *, commit: bool = True) -> None:
        """Commit the transaction, or roll it back."""
        (connection.commit if commit else connection.rollback)()

    def free_frozen_locks(self) -> None:  # noqa: B027
        """End what a frozen process holds, where the server's own timeouts can miss it."""

    def announce(self, channel: str) -> None:  # noqa: B027
        """Wake a channel's subscribers, where the server has a way to."""

    def subscriber(self) -> Subscriber | None:
        """Open a connection that hears announcements, where there can be one."""
        return None

    def known_bugs(self) -> list[str]:
        """Return a warning for each bug of this version of the database that can lose commits."""
        return []

    def advice(self, error: str, kind: type[StoreUnavailable]) -> str:
        """Say what to do about a driver's error."""
        if re.search(r"read[- _]only", error):
            return "It is not the primary. After a failover, check that ckpt_store_url leads to the new one."
        if "permission denied" in error or "command denied" in error:
            return "Run `celery ckpt db upgrade` as a role that may create tables, and grant this one their use."
        if "ckpt_" in error and ("does not exist" in error or "doesn't exist" in error):
            return "Restore what is missing of its tables and procedures."
        if kind is Locked:
            return "Another session holds a lock on its rows. End that transaction."
        if kind is StoreRefused:
            return "Waiting does not mend this. Look for a full disk or a trigger, and run `celery ckpt check`."
        return "Check that the database is up and that ckpt_store_url is right."

    def run(self, access: Access, work: Callable[[sa.Connection], T]) -> T:
        """Do `work` in a transaction: again after each deadlock, and once more if its connection is cut."""
        with suppress(RolledBack):
            return self._run_past_deadlocks(access, work)
        return self._run_past_deadlocks(access, work)

    def _run_past_deadlocks(self, access: Access, work: Callable[[sa.Connection], T]) -> T:
        while True:
            with suppress(Deadlocked), self.transaction(access) as connection:
                return work(connection)

    @contextmanager
    def transaction(self, access: Access) -> Iterator[sa.Connection]:
        """Yield a connection in a transaction, and commit it. A driver's error becomes `StoreUnavailable`."""
        working = False
        try:
            with self._connect(access) as connection:
                try:
                    working = True
                    yield connection
                    working = False
                    self.end(connection, access)
                except (UnknownRun, RunDamaged):
                    self.end(connection, access, commit=False)
                    raise
                except BaseException:
                    # A signal handler may have raised in the middle of a round trip.
                    if self.discards_connections:
                        connection.invalidate()
                    raise
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            is_cut = working and getattr(error, "connection_invalidated", False)
            raise self.unavailable(getattr(error, "orig", error), is_cut=is_cut) from None

    def unavailable(self, error: BaseException, *, is_cut: bool = False) -> StoreUnavailable:
        """Return our own error for a driver's or the pool's. `is_cut` says that it cost the work its connection."""
        # What follows may quote a row.
        cause = " ".join(re.split(r"\n(?:DETAIL|CONTEXT):", str(error))[0].split())
        kind = RolledBack if is_cut or "idle-in-transaction" in cause else self.classify(error)
        return kind(f"Cannot use the store {self.label}: {cause}. {self.advice(cause, kind)}")

    def _connect(self, access: Access, *, reconnect: bool = True) -> sa.Connection:
        try:
            connection = self.engine.connect()
        except TypeError as error:
            raise InvalidSetting(f"The driver refuses an option in ckpt_store_url or its options: {error}") from None
        try:
            if access != "statement":
                self.begin(connection, write=access == "write")
        except BaseException as error:
            connection.invalidate()
            connection.close()
            # The server cut a pooled connection while it was idle. Nothing has been written yet.
            if reconnect and isinstance(error, sa.exc.DBAPIError) and error.connection_invalidated:
                return self._connect(access, reconnect=False)
            raise
        return connection

    def close(self) -> None:
        """Close this process's connections."""
        self.engine.dispose()


def _json_or_text(text: str | bytes) -> object:
    """Parse a JSON column. What does not parse stays as it is, so that it spoils one record, not a whole query."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def _leave_connections_to_the_parent() -> None:
    for database in _databases:
        if database.discards_connections:
            database.engine.dispose(close=False)


os.register_at_fork(after_in_child=_leave_connections_to_the_parent)

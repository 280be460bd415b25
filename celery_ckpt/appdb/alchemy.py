"""Runs atomic blocks on a SQLAlchemy engine or sessionmaker."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakSet

import sqlalchemy as sa
from typing_extensions import override

from celery_ckpt.appdb import limits
from celery_ckpt.appdb.table import atomic_table
from celery_ckpt.errors import InvalidBoundary, InvalidSetting
from celery_ckpt.model.boundaries import ATOMIC_TABLE, AppDatabase, AtomicRecord

if TYPE_CHECKING:
    from sqlalchemy.orm import Session, sessionmaker

_records = atomic_table(sa.MetaData())
_prepared: "WeakSet[sa.Engine]" = WeakSet()


def label_of(engine: sa.Engine) -> str:
    """Return an engine's URL without secrets. It ends in # if that is not enough to reach the same table."""
    url = engine.url.set(query={name: engine.url.query[name] for name in ("host", "port") if name in engine.url.query})
    incomplete = url.password or url.query != engine.url.query or schema_of(engine)
    if engine.dialect.name == "sqlite" and url.database:
        url = url.set(database=os.path.abspath(url.database))
    return url.render_as_string(hide_password=True) + ("#" if incomplete else "")


def schema_of(engine: sa.Engine) -> str | None:
    """Return the schema in which an engine's options put tables that name none."""
    return (engine.get_execution_options().get("schema_translate_map") or {}).get(None)


def create_table(table: sa.Table, engine: sa.Engine) -> None:
    """Create a table, unless another process has just done so."""
    try:
        table.create(engine)
    except sa.exc.DBAPIError:
        if not sa.inspect(engine).has_table(table.name, schema_of(engine)):
            raise


class AlchemyDatabase(AppDatabase):
    """The app's database behind a SQLAlchemy engine. With `sessions`, a block gets a session."""

    def __init__(
        self, engine: sa.Engine, sessions: "sessionmaker[Session] | None", timeout: float, *, create: bool
    ) -> None:
        self.label = label_of(engine)
        self.engine = engine
        self._sessions = sessions
        self._timeout = timeout
        self._create = create

    @override
    def prepare(self, *, eager: bool) -> None:
        if self.engine not in _prepared and not self.has_table():
            if not self._create:
                raise InvalidSetting(
                    f"{self.label} has no table {ATOMIC_TABLE}. "
                    "Add celery_ckpt.atomic_table(metadata) to your migrations."
                )
            create_table(_records, self.engine)
        _prepared.add(self.engine)

    @override
    @contextmanager
    def transaction(self, record: AtomicRecord | None) -> Iterator[tuple[object, Callable[[AtomicRecord], None]]]:
        vendor = self.engine.dialect.name
        with self.engine.connect() as connection, ExitStack() as stack:
            stack.enter_context(limits.limited_session(partial(_execute_alone, connection), vendor, self._timeout))
            stack.enter_context(connection.begin())
            if autocommits(connection) and not (record and record.is_tombstone):
                raise InvalidBoundary("This engine commits each statement. Pass one without AUTOCOMMIT as `using`.")
            if record:
                limits.limit_transaction(partial(_execute, connection), vendor, record.key, self._timeout)
                connection.execute(_records.insert(), {"id": record.key, "run": record.run, "digest": record.digest})
            sa.event.listen(connection, "commit", _refuse_commit)
            stack.callback(sa.event.remove, connection, "commit", _refuse_commit)
            if self._sessions is None:
                yield connection, partial(_keep, connection)
                return
            # The session's own commit() only flushes, so code that calls it can move into a block as it is.
            with self._sessions(bind=connection, join_transaction_mode="rollback_only") as session:
                if session.get_bind() is not connection:
                    raise InvalidBoundary("This kind of session picks its own connection. Pass the engine as `using`.")
                yield session, partial(_keep, connection)
                session.commit()

    @override
    def lost_connection(self, error: Exception) -> bool:
        return isinstance(error, sa.exc.DBAPIError) and error.connection_invalidated

    @override
    def find(self, key: str) -> AtomicRecord | None:
        with self.engine.connect() as connection:
            row = connection.execute(sa.select(_records).filter_by(id=key)).first()
        return None if row is None else AtomicRecord(*row)

    @override
    def evict(self, key: str) -> None:
        with self.engine.connect() as connection:
            limits.evict(partial(_execute, connection), self.engine.dialect.name, key, self._timeout)

    @override
    def delete(self, keys: Sequence[str]) -> None:
        # This runs in a worker's main process. A connection left in the app's own pool would be shared by its children.
        options = self.engine.get_execution_options()
        own = sa.create_engine(self.engine.url, pool=self.engine.pool.recreate(), execution_options=options)
        try:
            with own.begin() as connection:
                if sa.inspect(connection).has_table(ATOMIC_TABLE, schema_of(own)):
                    connection.execute(_records.delete().where(_records.c.id.in_(keys)))
        finally:
            own.dispose()

    @override
    def has_table(self) -> bool:
        return sa.inspect(self.engine).has_table(ATOMIC_TABLE, schema_of(self.engine))


def _execute(connection: sa.Connection, statement: str) -> Sequence[object] | None:
    result = connection.exec_driver_sql(statement)
    return result.first() if result.returns_rows else None


def _execute_alone(connection: sa.Connection, statement: str) -> Sequence[object] | None:
    with connection.begin():
        return _execute(connection, statement)


def _keep(connection: sa.Connection, record: AtomicRecord) -> None:
    if not connection.execute(_records.update().filter_by(id=record.key), {"result": record.result}).rowcount:
        raise InvalidBoundary("The block's transaction was rolled back, and its function went on. Let the error out.")


def _refuse_commit(connection: sa.Connection) -> NoReturn:
    # SQLAlchemy would count the transaction as over, and hand the connection to the next user with it still open.
    connection.invalidate()
    raise InvalidBoundary("An atomic block commits when its function returns. Remove the call to commit().")


def autocommits(connection: sa.Connection) -> bool:
    """Return whether the connection's driver commits each statement by itself."""
    if connection.invalidated:
        return False
    driver: Any = connection.connection.dbapi_connection
    if connection.dialect.name == "sqlite":
        driver = connection.connection.driver_connection  # an asyncio driver's adapter lacks `in_transaction`
        manual = driver.isolation_level is None or getattr(driver, "autocommit", None) is True
        return manual and not driver.in_transaction
    return (
        bool(driver.get_autocommit()) if hasattr(driver, "get_autocommit") else getattr(driver, "autocommit", 0) is True
    )

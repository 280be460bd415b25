"""Keeps pending runs in a SQLAlchemy engine's database."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakSet

import sqlalchemy as sa
from typing_extensions import override

from celery_ckpt.appdb.alchemy import autocommits, create_table, schema_of
from celery_ckpt.appdb.commit_hooks import after_commit
from celery_ckpt.appdb.pending import FIND_SCHEMA, reaching
from celery_ckpt.appdb.table import pending_table
from celery_ckpt.errors import InvalidChain, InvalidSetting, StoreUnavailable
from celery_ckpt.model.pending import PENDING_TABLE, AppTransaction, PendingRow, PendingTable

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

T = TypeVar("T")

_pending = pending_table(sa.MetaData())
_ERRORS = (sa.exc.DBAPIError, sa.exc.TimeoutError)
_TO_CREATE = "Add celery_ckpt.atomic_table(metadata) to your migrations, or run: celery -A app ckpt db upgrade"
_own_engines: "WeakSet[sa.Engine]" = WeakSet()


class AlchemyPendingTable(PendingTable):
    """The table, on connections of its own.

    The app's pool may be used up by callers that each want a second connection, and its isolation level may show what
    is not committed.
    """

    def __init__(self, name: str, engine: sa.Engine, *, create: bool) -> None:
        self.name, self.engine = name, engine
        self._create = create
        self._schema: str | None = None
        self._is_sqlite = engine.dialect.name == "sqlite"
        self._own = engine
        if not self.is_in_memory():
            level = {} if self._is_sqlite else {"isolation_level": "READ COMMITTED"}
            options = {"schema_translate_map": {None: schema_of(engine)}}
            self._own = sa.create_engine(engine.url, pool=engine.pool.recreate(), execution_options=options, **level)
            _own_engines.add(self._own)

    @override
    def is_in_memory(self) -> bool:
        url = self.engine.url
        return self._is_sqlite and (":memory:" in (url.database or ":memory:") or url.query.get("mode") == "memory")

    @override
    def prepare(self) -> None:
        if self._schema or self._run(self._find_schema):
            return
        if not self._create:
            raise InvalidSetting(f"The database {self.name!r} has no table {PENDING_TABLE}. {_TO_CREATE}")
        try:
            self.create()
        except StoreUnavailable as error:  # as when the caller's transaction holds SQLite's one write lock
            raise InvalidSetting(
                f"{error}. The table is missing, and cannot be created from here. {_TO_CREATE}"
            ) from None

    @override
    def create(self) -> None:
        if not self._run(self._find_schema):
            with self._using_own_engine():
                create_table(_pending, self._own)
            self._run(self._find_schema)

    @override
    def rows(self, namespace: str, limit: int, *, run: str | None = None, after: str = "") -> list[PendingRow]:
        query = _rows(namespace, limit, run, after)

        def read(connection: sa.Connection) -> list[PendingRow]:
            exists = self._schema or self._find_schema(connection)
            return [PendingRow(*row) for row in connection.execute(query)] if exists else []

        return self._run(read)

    @override
    def delete(self, ids: Sequence[str]) -> None:
        self._run(lambda connection: connection.execute(_pending.delete().where(_pending.c.id.in_(ids))))

    def insert(self, connection: sa.Connection, row: PendingRow) -> None:
        """Insert a row on the caller's connection."""
        if not self.is_in_memory():
            self.prepare()
        elif not self._find_schema(connection):  # which is the only one
            raise InvalidSetting(f"Call celery_ckpt.atomic_table(metadata) before {self.name!r} gets its tables.")
        options = {"schema_translate_map": {None: self._schema}}
        connection.execute(_pending.insert(), row._asdict(), execution_options=options)

    def _find_schema(self, connection: sa.Connection) -> str | None:
        if schema := schema_of(self.engine):
            self._schema = schema if sa.inspect(connection).has_table(PENDING_TABLE, schema) else None
        else:
            self._schema = connection.exec_driver_sql(FIND_SCHEMA[connection.dialect.name]).scalar()
        return self._schema

    def _run(self, work: Callable[[sa.Connection], T]) -> T:
        """Do `work` in a transaction, and once more if the server has cut the connection while it was idle."""

        def once() -> T:
            with self._own.begin() as connection:
                return work(connection)

        with self._using_own_engine():
            try:
                return once()
            except sa.exc.DBAPIError as error:
                if not error.connection_invalidated:
                    raise
            return once()

    @contextmanager
    def _using_own_engine(self) -> Iterator[None]:
        is_reusable = False  # after an error, the server may have become a replica
        try:
            with reaching(self.name, _ERRORS):
                yield
            is_reusable = not self._is_sqlite  # whose connections must not cross a fork
        finally:
            if not (is_reusable or self.is_in_memory()):
                self._own.dispose()


def _rows(namespace: str, limit: int, run: str | None, after: str) -> sa.Executable:
    query = sa.select(_pending).filter_by(namespace=namespace).where(_pending.c.id > after)
    return (query if run is None else query.filter_by(run=run)).order_by(_pending.c.id).limit(limit)


@dataclass(frozen=True)
class _Transaction(AppTransaction):
    name: str
    table: AlchemyPendingTable
    connection: sa.Connection
    session: "Session | None"

    @override
    def add(self, row: PendingRow, on_commit: Callable[[PendingTable], None]) -> None:
        self.table.insert(self.connection, row)
        if autocommits(self.connection):
            on_commit(self.table)
        else:
            after_commit(self.connection, self.session, partial(on_commit, self.table))


def alchemy_transaction(within: object, tables: Sequence[AlchemyPendingTable]) -> AppTransaction:
    """Return the transaction of a session or a connection, which must be on one of these tables' databases."""
    session = _session_of(within)
    try:
        # As for any write, since the session may send reads to a replica.
        bind = session and session.get_bind(clause=_pending.insert())
        connection = within if session is None else session.connection(bind_arguments={"bind": bind})
    except sa.exc.UnboundExecutionError:
        raise InvalidChain("This session has several binds. Pass session.connection(bind_arguments=...).") from None
    if not isinstance(connection, sa.Connection):
        advice = " Send from inside its run_sync()." if hasattr(within, "run_sync") else ""
        raise InvalidChain(
            f"`within` is a SQLAlchemy session or connection, or a Django alias, not {type(within).__name__}.{advice}"
        )
    engine = connection.engine
    same = [table for table in tables if table.engine.pool is engine.pool]
    # An asyncio app has one engine for its views, and a blocking one for the workers.
    same += [table for table in tables if engine.url.database and _address(table.engine) == _address(engine)]
    if not same:
        raise InvalidSetting(
            f"`within` needs a named database, and ckpt_databases has no engine for {engine.url.set(query={})}. "
            "Set it as in ckpt_databases = {'books': 'shop.db:engine'}, for the workers too."
        )
    # A session that is bound to a connection may leave the commit to that.
    return _Transaction(same[0].name, same[0], connection, session if isinstance(bind, sa.Engine) else None)


def _session_of(within: object) -> "Session | None":
    orm = sys.modules.get("sqlalchemy.orm")
    within = within() if orm and isinstance(within, orm.scoped_session) else within
    return within if orm and isinstance(within, orm.Session) else None


def _address(engine: sa.Engine) -> object:
    url = engine.url
    if engine.dialect.name == "sqlite":
        return os.path.abspath(url.database or "")
    return url.host, url.port, url.database, [url.query.get(name) for name in ("host", "port", "unix_socket")]


def _leave_connections_to_the_parent() -> None:
    for engine in _own_engines:
        engine.dispose(close=False)


os.register_at_fork(after_in_child=_leave_connections_to_the_parent)

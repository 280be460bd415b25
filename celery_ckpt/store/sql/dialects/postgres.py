"""Adapts the store to PostgreSQL."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert
from typing_extensions import override

from celery_ckpt.model.formats import Row
from celery_ckpt.settings import Settings
from celery_ckpt.store.sql.dialects.base import Database

if TYPE_CHECKING:
    import psycopg

_MIGRATION_LOCK = int.from_bytes(b"ckpt", "big")
_WRITER = "celery_ckpt write "

# These last for the transaction only, so they are safe behind PgBouncer.
_LIMIT = sa.text(
    "SELECT set_config('idle_in_transaction_session_timeout', :ms, true), set_config('application_name', :name, true),"
    " set_config('lock_timeout', :lock_ms, true)"
)
# A client that froze halfway through sending or receiving a statement is not idle, and no timeout ends it.
# This touches only our own write transactions, and only after the limit that each put in its name.
_END_FROZEN = sa.text(
    f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE usename = session_user AND datname = current_database()
      AND state = 'active' AND wait_event IN ('ClientRead', 'ClientWrite')
      AND clock_timestamp() - query_start
          > CAST(substring(application_name FROM '^{_WRITER}([0-9]+)$') AS bigint) * interval '1 millisecond'
    """
)


class Postgres(Database):
    """A PostgreSQL database, which may be behind PgBouncer."""

    clock = sa.text("SELECT CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS double precision)")
    has_schemas = True
    lax_settings: ClassVar[Mapping[str, str]] = {
        f"{name} = on": f"SELECT current_setting('{name}') = 'off'" for name in ("fsync", "synchronous_commit")
    }
    install_hint = "Install celery_ckpt's `postgres` extra, or run: pip install 'psycopg[binary]'"

    def __init__(self, url: sa.URL, settings: Settings) -> None:
        if url.drivername == "postgresql":
            url = url.set(drivername="postgresql+psycopg")
        # Without these, a server that vanishes blocks a heartbeat for as long as TCP keeps trying.
        timeout = max(2, round(settings.lease / 3))
        timeouts = {
            "connect_timeout": timeout,
            "keepalives_idle": timeout,
            "keepalives_interval": 1,
            "tcp_user_timeout": timeout * 1000,
        }
        connect_args = {name: value for name, value in timeouts.items() if name not in url.query}
        super().__init__(url, settings, {"connect_args": connect_args, "isolation_level": "READ COMMITTED"})
        # The server frees the locks of a frozen process well before anyone else's lease runs out.
        self._idle_ms = max(1, round(settings.lease * 500))
        schema = self.engine.get_execution_options().get("schema_translate_map", {}).get(None)
        self._prefix = "" if schema is None else f"{self.engine.dialect.identifier_preparer.quote_identifier(schema)}."
        if url.get_driver_name() == "psycopg":
            if "prepare_threshold" not in settings.store_options.get("connect_args", ()):
                sa.event.listen(self.engine, "connect", _prepare_unless_pooled)
            from celery_ckpt.store.sql.dialects.libpq import StatementRunner
            from celery_ckpt.store.sql.dialects.postgres_shortcut import PostgresShortcut

            runner = StatementRunner(self.engine)
            self.release_connection = runner.release_connection
            self.shortcut = PostgresShortcut(runner, self._prefix, settings.namespace)

    @override
    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        if write:
            connection.execute(
                _LIMIT,
                {
                    "ms": str(self._idle_ms),
                    "name": f"{_WRITER}{self._idle_ms}",
                    "lock_ms": str(round(self.lock_timeout * 1000)),
                },
            )
        else:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")

    @override
    def lock_schema(self, connection: sa.Connection) -> None:
        # Alembic loads its scripts inside the transaction, which a short lease would not allow for.
        connection.execute(_LIMIT, {"ms": str(self._idle_ms + 10_000), "name": "celery_ckpt migration", "lock_ms": "0"})
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))

    @override
    def free_frozen_locks(self) -> None:
        with self.transaction(write=False) as connection:
            connection.execute(_END_FROZEN)

    @override
    def insert_many(self, connection: sa.Connection, table: sa.Table, rows: Sequence[Row]) -> None:
        # As one parameter: drivers take far longer over thousands.
        names = ", ".join(f'"{name}"' for name in rows[0])
        found = f"json_populate_recordset(NULL::{self._prefix}{table.name}, CAST(:rows AS json))"
        statement = sa.text(f"INSERT INTO {self._prefix}{table.name} ({names}) SELECT {names} FROM {found}")
        given = [{name: value for name, value in row.items() if value is not None} for row in rows]
        connection.execute(statement, {"rows": json.dumps(given, default=lambda data: f"\\x{data.hex()}")})

    @override
    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        return insert(table).on_conflict_do_nothing()


def _prepare_unless_pooled(connection: "psycopg.Connection[tuple[int]]", _record: object) -> None:
    """Turn prepared statements off behind a pooler, which shows itself by a made-up process id."""
    threshold, connection.prepare_threshold = connection.prepare_threshold, None
    [(pid,)] = connection.execute("SELECT pg_backend_pid()").fetchall()
    connection.commit()
    if pid == connection.info.backend_pid:
        connection.prepare_threshold = threshold

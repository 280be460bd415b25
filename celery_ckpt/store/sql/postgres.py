"""PostgreSQL."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from celery_ckpt.settings import Settings
from celery_ckpt.store.sql.database import Database

_MIGRATION_LOCK = int.from_bytes(b"ckpt", "big")


class Postgres(Database):
    clock = sa.text("SELECT CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS double precision)")
    install_hint = "Install celery_ckpt's `postgres` extra, or run: pip install 'psycopg[binary]'"

    def __init__(self, url: sa.URL, settings: Settings) -> None:
        if url.drivername == "postgresql":
            url = url.set(drivername="postgresql+psycopg")
        # Without these, a server that vanishes blocks a heartbeat for as long as TCP keeps trying.
        patience = max(2, round(settings.lease / 3))
        timeouts = {
            "connect_timeout": patience,
            "keepalives_idle": patience,
            "keepalives_interval": 1,
            "tcp_user_timeout": patience * 1000,
        }
        connect_args = {name: value for name, value in timeouts.items() if name not in url.query}
        super().__init__(url, settings, {"connect_args": connect_args, "isolation_level": "READ COMMITTED"})
        # The server frees the locks of a frozen process well before anyone else's lease runs out.
        self._idle_ms = max(1, round(settings.lease * 500))

    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        if write:
            connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = {self._idle_ms}")
        else:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")

    def lock_schema(self, connection: sa.Connection) -> None:
        # Alembic loads its scripts inside the transaction, which a short lease would not allow for.
        connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = {self._idle_ms + 10_000}")
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))

    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        return insert(table).on_conflict_do_nothing()

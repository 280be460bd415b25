"""Adapts the store to PostgreSQL."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.pool import ConnectionPoolEntry
from typing_extensions import override

from celery_ckpt.errors import StoreRefused, StoreUnavailable
from celery_ckpt.settings import Settings
from celery_ckpt.store.backend import CONNECTION_LIFETIME, Locked, Subscriber
from celery_ckpt.store.sql.dialects.base import Access, Database

if TYPE_CHECKING:
    import psycopg

_MIGRATION_LOCK = int.from_bytes(b"ckpt", "big")
# SQLSTATEs: bad data, a constraint, a missing schema, object or right, a full disk, a limit, a trigger, corruption.
_REFUSALS = ("22", "23", "3F", "42", "53100", "54", "P0", "XX001", "XX002")
_KEPT_BY_A_CURSOR = 256 * 1024
_WRITER = "celery_ckpt write "

# These last for the transaction only, so they are safe behind PgBouncer.
_LIMIT = sa.text(
    "SELECT set_config('idle_in_transaction_session_timeout', :ms, true), set_config('application_name', :name, true),"
    " set_config('lock_timeout', :lock_ms, true)"
)
# A commit that notifies takes a lock that the whole server shares. The app's own may hold that for long.
_NOTIFY = "SELECT set_config('lock_timeout', '50', true), pg_notify(%s, '')"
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

    server_clock = sa.literal_column("date_part('epoch', clock_timestamp())", sa.Double)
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
        defaults: dict[str, object] = {
            "connect_timeout": timeout,
            "keepalives_idle": timeout,
            "keepalives_interval": 1,
            "tcp_user_timeout": timeout * 1000,
        }
        if "," in ",".join(url.normalized_query.get("host") or [url.host or ""]):
            defaults["target_session_attrs"] = "read-write"  # or the first host that answers would do
        connect_args = {name: value for name, value in defaults.items() if name not in url.query}
        # AUTOCOMMIT, so that the driver puts no BEGIN and COMMIT around a lone statement.
        options = {"isolation_level": "AUTOCOMMIT", "pool_recycle": CONNECTION_LIFETIME, "pool_reset_on_return": None}
        super().__init__(url, settings, {"connect_args": connect_args, **options})
        self._cuts = 0
        sa.event.listen(self.engine, "checkout", self._replace_if_older_than_a_cut)
        # The server frees the locks of a frozen process well before anyone else's lease runs out.
        self._idle_ms = max(1, round(settings.lease * 500))
        schema = self.engine.get_execution_options().get("schema_translate_map", {}).get(None)
        self.prefix = "" if schema is None else f"{self.engine.dialect.identifier_preparer.quote_identifier(schema)}."
        if url.get_driver_name() == "psycopg":
            has_threshold = "prepare_threshold" in settings.store_options.get("connect_args", ())
            sa.event.listen(self.engine, "connect", partial(_look_for_pooler, has_threshold=has_threshold))

    def call(self, statement: str, parameters: Sequence[str | bytes | None]) -> Sequence[str | None]:
        """Run a lone statement and return its row. It goes straight to the driver, which is quicker."""
        dialect, is_cut = self.engine.dialect, False
        try:
            with closing(self.engine.raw_connection()) as connection:
                try:
                    cursor = connection.info.pop("cursor", None) or connection.cursor()
                    cursor.execute(statement, parameters)
                    row: Sequence[str | None] = cursor.fetchone() or ()
                    # A cursor is quicker the second time, but holds on to what it last sent and got.
                    if sum(len(value or "") for value in (*parameters, *row)) < _KEPT_BY_A_CURSOR:
                        connection.info["cursor"] = cursor
                    return row
                except BaseException as error:
                    if isinstance(error, dialect.loaded_dbapi.Error):
                        is_cut = self.is_read_only(error) or dialect.is_disconnect(error, connection, None)
                        self._cuts += is_cut
                    connection.invalidate()  # a signal handler may have raised in the middle of a round trip
                    raise
        except (dialect.loaded_dbapi.Error, sa.exc.TimeoutError) as error:
            raise self.unavailable(error, is_cut=is_cut) from None

    def _replace_if_older_than_a_cut(self, _connection: object, entry: ConnectionPoolEntry, _proxy: object) -> None:
        # What cut one connection has most likely cut all. SQLAlchemy sees to this only for its own statements.
        if entry.info.setdefault("cuts", self._cuts) != self._cuts:
            raise sa.exc.DisconnectionError

    @override
    def announce(self, channel: str) -> None:
        self.call(_NOTIFY, (channel,))

    @override
    def subscriber(self) -> Subscriber | None:
        if self.engine.driver != "psycopg":
            return None
        from celery_ckpt.store.sql.dialects.postgres_listen import Listening

        with self.transaction("statement") as connection:
            if connection.info.get("is_pooled", True):  # LISTEN would stay with a connection that others get next
                return None
        return Listening(self)

    @override
    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        if write:
            connection.exec_driver_sql("BEGIN ISOLATION LEVEL READ COMMITTED")
            connection.execute(
                _LIMIT,
                {
                    "ms": str(self._idle_ms),
                    "name": f"{_WRITER}{self._idle_ms}",
                    "lock_ms": str(round(self.lock_timeout * 1000)),
                },
            )
        else:
            connection.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY")

    @override
    def end(self, connection: sa.Connection, access: Access, *, commit: bool = True) -> None:
        if access != "statement":
            connection.exec_driver_sql("COMMIT" if commit else "ROLLBACK")
        connection.commit()

    @override
    def classify(self, error: BaseException | None) -> type[StoreUnavailable]:
        code = _sqlstate(error)
        return Locked if code == "55P03" else StoreRefused if code.startswith(_REFUSALS) else StoreUnavailable

    @override
    def is_read_only(self, error: BaseException) -> bool:
        return _sqlstate(error) == "25006"

    @override
    def lock_schema(self, connection: sa.Connection) -> None:
        # Alembic loads its scripts inside the transaction, which a short lease would not allow for.
        connection.execute(_LIMIT, {"ms": str(self._idle_ms + 10_000), "name": "celery_ckpt migration", "lock_ms": "0"})
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))

    @override
    def free_frozen_locks(self) -> None:
        with self.transaction("read") as connection:
            connection.execute(_END_FROZEN)

    @override
    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        return insert(table).on_conflict_do_nothing()


def _sqlstate(error: BaseException | None) -> str:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


def _look_for_pooler(
    connection: "psycopg.Connection[tuple[int]]", entry: ConnectionPoolEntry, *, has_threshold: bool
) -> None:
    """Note a pooler, which shows itself by a made-up process id. Behind one, prepare nothing unless the app says so."""
    threshold, connection.prepare_threshold = connection.prepare_threshold, None
    [(pid,)] = connection.execute("SELECT pg_backend_pid()").fetchall()
    connection.commit()
    # One that passes the id on is known by the app's turning prepared statements off.
    entry.info["is_pooled"] = pid != connection.info.backend_pid or threshold is None
    if has_threshold or not entry.info["is_pooled"]:
        connection.prepare_threshold = threshold

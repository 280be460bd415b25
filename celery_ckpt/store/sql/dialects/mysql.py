"""Adapts the store to MySQL and MariaDB."""

import math
from collections.abc import Mapping
from typing import ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects.mysql import insert
from typing_extensions import override

from celery_ckpt.errors import InvalidSetting, StoreRefused, StoreUnavailable
from celery_ckpt.settings import Settings
from celery_ckpt.store.backend import CONNECTION_LIFETIME, Locked
from celery_ckpt.store.sql.dialects.base import Access, Database, Deadlocked

_LOCK_ERRORS: dict[object, type[StoreUnavailable]] = {1205: Locked, 1213: Deadlocked}
# Error numbers: a missing right, a missing table or column, a full disk or table, bad data, a trigger or constraint.
_REFUSALS = (1044, 1142, 1143, 1054, 1146, 1021, 1114, 1048, 1153, 1264, 1366, 1406, 1644, 3819, 4025)
# The option read_only, a read-only session, a read-only InnoDB, and a Galera node that is cut off.
_READ_ONLY = (1290, 1792, 1836, 1047)
_TAKE_MIGRATION_LOCK = sa.text("SELECT GET_LOCK(LEFT(CONCAT('ckpt ', DATABASE()), 64), 5)")


class MySql(Database):
    """A MySQL or MariaDB database."""

    # NOW() and UNIX_TIMESTAMP() go through the session's time zone, in which one hour a year happens twice.
    server_clock = sa.literal_column("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6", sa.Double)
    lax_settings: ClassVar[Mapping[str, str]] = {
        "innodb_flush_log_at_trx_commit = 1": "SELECT @@innodb_flush_log_at_trx_commit IN (0, 2)"
    }
    install_hint = "Install celery_ckpt's `mysql` extra, or run: pip install 'PyMySQL[rsa]'"

    def __init__(self, url: sa.URL, settings: Settings) -> None:
        if not url.database:
            raise InvalidSetting("ckpt_store_url names no database. Write it as mysql://user:password@host/database.")
        if "+" not in url.drivername:
            url = url.set(drivername="mysql+pymysql")
        self._idle = max(1, math.floor(settings.lease / 2))
        defaults = {
            "charset": "utf8mb4",
            "connect_timeout": max(2, round(settings.lease / 3)),
            "read_timeout": max(10, math.ceil(settings.lease)),
            "write_timeout": max(10, math.ceil(settings.lease)),
        }
        connect_args = {name: value for name, value in defaults.items() if name not in url.query}
        options = {"isolation_level": "READ COMMITTED", "pool_recycle": CONNECTION_LIFETIME}
        super().__init__(url, settings, {"connect_args": connect_args, **options})

    @override
    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        if write:
            # MySQL has no timeout for an idle transaction, so the connection's own is lent to it.
            _set_timeouts(connection, self._idle, math.ceil(self.lock_timeout or self.claim_wait))
        else:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")

    @override
    def end(self, connection: sa.Connection, access: Access, *, commit: bool = True) -> None:
        super().end(connection, access, commit=commit)
        if access == "write":
            _set_timeouts(connection, "DEFAULT")

    @override
    def classify(self, error: BaseException | None) -> type[StoreUnavailable]:
        code = error.args[0] if error and error.args else None
        return _LOCK_ERRORS.get(code, StoreRefused if code in _REFUSALS else StoreUnavailable)

    @override
    def is_read_only(self, error: BaseException) -> bool:
        return bool(error.args) and error.args[0] in _READ_ONLY

    @override
    def lock_schema(self, connection: sa.Connection) -> None:
        _set_timeouts(connection, self._idle + 10)
        # Each DDL statement commits, so this lock is the session's. It goes when the connection is closed.
        connection.detach()
        while not connection.scalar(_TAKE_MIGRATION_LOCK):
            pass

    @override
    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        return table.insert().prefix_with("IGNORE")

    @override
    def insert_to_change(self, table: sa.Table) -> sa.Insert:
        # INSERT IGNORE takes a shared lock on a row that is there, and two that then change it deadlock.
        key = next(iter(table.primary_key))
        return insert(table).on_duplicate_key_update({key.name: key})


def _set_timeouts(connection: sa.Connection, seconds: int | str, lock_seconds: int | str = "DEFAULT") -> None:
    names = ("wait_timeout", "net_read_timeout", "net_write_timeout")
    timeouts = dict.fromkeys(names, seconds) | {"innodb_lock_wait_timeout": lock_seconds}
    connection.exec_driver_sql("SET " + ", ".join(f"SESSION {name} = {value}" for name, value in timeouts.items()))

"""Defines column types that mean the same on every database."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from typing_extensions import override

_MYSQL = ("mysql", "mariadb")


# MySQL's other engines have no transactions.
TABLE_OPTIONS: dict[str, Any] = {"mysql_engine": "InnoDB", "mariadb_engine": "InnoDB"}


class Utf8Bytes(sa.TypeDecorator[str]):
    """Text kept as bytes. MySQL's collations ignore case, accents or trailing spaces, and vary by server."""

    impl = mysql.VARBINARY
    cache_ok = True

    @override
    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> bytes | None:
        return None if value is None else value.encode()

    @override
    def process_result_value(self, value: bytes | None, dialect: sa.Dialect) -> str | None:
        return None if value is None else bytes(value).decode()


def _exact(characters: int, bytes_each: int) -> sa.String:
    return sa.String(characters).with_variant(Utf8Bytes(characters * bytes_each), *_MYSQL)


# SQLite numbers rows by itself only for a key declared as INTEGER.
KEY = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
NAME = _exact(200, 4)
WORD = _exact(64, 1)
LANE = _exact(1000, 1)
TEXT = sa.Text().with_variant(mysql.TEXT(charset="utf8mb4"), *_MYSQL)
BYTES = sa.LargeBinary().with_variant(mysql.LONGBLOB(), *_MYSQL)

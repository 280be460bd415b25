"""Fixes the column types that released migrations create, so that editing `sql/columns.py` cannot rewrite history.

Never change one. A migration that needs another type adds it under a new name.
"""

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

_MYSQL = ("mysql", "mariadb")

KEY = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
NAME = sa.String(200).with_variant(mysql.VARBINARY(800), *_MYSQL)
WORD = sa.String(64).with_variant(mysql.VARBINARY(64), *_MYSQL)
LANE = sa.String(1000).with_variant(mysql.VARBINARY(1000), *_MYSQL)
TEXT = sa.Text().with_variant(mysql.TEXT(charset="utf8mb4"), *_MYSQL)
BYTES = sa.LargeBinary().with_variant(mysql.LONGBLOB(), *_MYSQL)

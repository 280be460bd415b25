"""Defines the table of atomic records. It is a stored format, and Django's migration makes the same."""

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from celery_ckpt.model.boundaries import ATOMIC_TABLE


def atomic_table(metadata: sa.MetaData) -> sa.Table:
    """Add the table of atomic records to your SQLAlchemy metadata, so that your own migrations create it.

    An atomic block commits a row there together with its own writes. That row is how a later attempt knows that the
    block is done.
    """
    return sa.Table(
        ATOMIC_TABLE,
        metadata,
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("run", sa.String(36), nullable=False),
        sa.Column("digest", sa.String(64), nullable=False),
        sa.Column("result", sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql", "mariadb")),
        sa.Index("ckpt_atomic_records_by_run", "run"),
        keep_existing=True,
        mysql_engine="InnoDB",
        mariadb_engine="InnoDB",
    )

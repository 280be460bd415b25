"""Defines our tables in the app's database. They are a stored format, and Django's migrations make the same."""

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from celery_ckpt.model.boundaries import ATOMIC_TABLE
from celery_ckpt.model.pending import PENDING_TABLE

_BYTES = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql", "mariadb")


def atomic_table(metadata: sa.MetaData) -> sa.Table:
    """Add the table of atomic records to your SQLAlchemy metadata, so that your own migrations create it.

    An atomic block commits a row there together with its own writes. That row is how a later attempt knows that the
    block is done. This also adds the table in which `within` commits a run.
    """
    pending_table(metadata)
    return sa.Table(
        ATOMIC_TABLE,
        metadata,
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("run", sa.String(36), nullable=False),
        sa.Column("digest", sa.String(64), nullable=False),
        sa.Column("result", _BYTES),
        sa.Index("ckpt_atomic_records_by_run", "run"),
        keep_existing=True,
        mysql_engine="InnoDB",
        mariadb_engine="InnoDB",
    )


def pending_table(metadata: sa.MetaData) -> sa.Table:
    """Add the table of pending runs to some metadata."""
    return sa.Table(
        PENDING_TABLE,
        metadata,
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("namespace", sa.String(36), nullable=False),
        sa.Column("run", sa.String(36), nullable=False),
        sa.Column("data", _BYTES, nullable=False),
        sa.Index("ckpt_pending_runs_by_run", "run"),
        keep_existing=True,
        mysql_engine="InnoDB",
        mariadb_engine="InnoDB",
    )

"""Adds what fan-outs, loops, contexts and restored stores need, and room for later releases' fields."""

import sqlalchemy as sa

from celery_ckpt.store.sql.migrations.column_types import BYTES, NAME, TEXT, WORD
from celery_ckpt.store.sql.migrations.steps import add_columns, create_procedures, create_table

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    """Take the schema from format 1 to format 2."""
    add_columns(
        "ckpt_runs",
        sa.Column("format", sa.Integer, nullable=False, server_default="1"),
        sa.Column("context", BYTES),
        sa.Column("told", sa.JSON),
        sa.Column("trusted_since", sa.Double),
        sa.Column("plan_version", sa.Integer, nullable=False, server_default="0"),
        sa.Column("checked_at", sa.Double),
        sa.Column("parent_run", NAME),
        sa.Column("damage", TEXT),
        sa.Column("extra", TEXT),
    )
    add_columns(
        "ckpt_links",
        sa.Column("spent", sa.Boolean),
        sa.Column("redelivered", sa.Boolean),
        sa.Column("result_lost", sa.Boolean),
        sa.Column("unmatched", BYTES),
        sa.Column("begun", TEXT),
        sa.Column("rerun_at", sa.Double),
        sa.Column("suspect", sa.Boolean),
        sa.Column("resolved", TEXT),
        sa.Column("last_write", TEXT),
        sa.Column("result_attempt", sa.Integer),
        sa.Column("extra", TEXT),
    )
    add_columns("ckpt_boundaries", sa.Column("extra", TEXT))
    add_columns("ckpt_events", sa.Column("extra", TEXT))
    create_table(
        "ckpt_restores",
        sa.Column("namespace", WORD, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("who", TEXT, nullable=False),
        sa.Column("is_set", sa.Boolean, nullable=False),
    )
    create_procedures()

"""Adds what fan-outs, loops, restored stores, limits, child runs and undo need, and room for later fields."""

import sqlalchemy as sa

from celery_ckpt.store.sql.migrations.column_types import BYTES, NAME, TEXT, WORD
from celery_ckpt.store.sql.migrations.steps import add_columns, create_index, create_procedures, create_table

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
        *(sa.Column(name, NAME) for name in ("parent_link", "parent_task", "exclusive")),
        *(sa.Column(name, sa.JSON) for name in ("places", "texts_above", "tolerated_in")),
        *(
            sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())
            for name in ("watched", "has_children", "undo_on_failure", "overdue")
        ),
        *(
            sa.Column(name, sa.Integer, nullable=False, server_default="0")
            for name in ("blocked", "tolerated", "redos")
        ),
        sa.Column("undo", WORD),
        *(sa.Column(name, sa.Double) for name in ("deadline", "resumed_at", "redone_at")),
        sa.Column("on_deadline", WORD),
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
        sa.Column("groups", sa.JSON),
        sa.Column("child", NAME),
        sa.Column("undoes", NAME),
        sa.Column("blocked_by", TEXT),
        sa.Column("blocked_at", sa.Double),
        sa.Column("ended_member", TEXT),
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
    create_table(
        "ckpt_semaphores",
        sa.Column("namespace", WORD, primary_key=True),
        sa.Column("name", WORD, primary_key=True),
        sa.Column("check_at", sa.Double, nullable=False),
        sa.Column("data", BYTES, nullable=False),
    )
    create_index("ckpt_semaphores_due", "ckpt_semaphores", ["namespace", "check_at"])
    create_table(
        "ckpt_waiters",
        sa.Column("namespace", WORD, nullable=False),
        sa.Column("semaphore", WORD, nullable=False),
        sa.Column("id", WORD, primary_key=True),
        sa.Column("position", sa.Double, nullable=False),
        sa.Column("entry", TEXT, nullable=False),
    )
    create_index("ckpt_waiters_in_line", "ckpt_waiters", ["namespace", "semaphore", "position"])
    create_procedures()

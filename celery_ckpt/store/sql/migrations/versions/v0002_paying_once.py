"""Adds what fan-outs, restored stores, limits, child runs, undo, tags and operators need, and room for later fields."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from celery_ckpt.store.sql.migrations.column_types import BYTES, KEY, NAME, TEXT, WORD
from celery_ckpt.store.sql.migrations.steps import (
    add_columns,
    create_index,
    create_procedures,
    create_table,
    in_ranges,
    partial_index,
    sweep_index,
    table,
    use_innodb_for_version,
)

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    """Take the schema from format 1 to format 2."""
    use_innodb_for_version()
    add_columns(
        "ckpt_runs",
        sa.Column("format", sa.Integer, nullable=False, server_default="1"),
        sa.Column("context", BYTES),
        sa.Column("trace_state", TEXT),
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
        sa.Column("tags", BYTES),
        sa.Column("changed_minute", sa.Integer),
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
    add_columns("ckpt_boundaries", sa.Column("began_at", sa.Double), sa.Column("extra", TEXT))
    add_columns("ckpt_events", sa.Column("request_id", WORD), sa.Column("extra", TEXT))
    add_columns("ckpt_lanes", sa.Column("credit", sa.Integer, nullable=False, server_default="0"))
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
    create_table(
        "ckpt_terms",
        sa.Column("run_pk", KEY, primary_key=True, autoincrement=False),
        sa.Column("kind", WORD, primary_key=True),
        sa.Column("name", NAME, primary_key=True),
        sa.Column("namespace", WORD, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
    )
    create_table(
        "ckpt_bulk_actions",
        *(sa.Column(name, WORD, primary_key=True) for name in ("namespace", "part", "id")),
        sa.Column("data", BYTES, nullable=False),
    )
    partial_index("ckpt_links_by_state", "ckpt_links", ["state", "run_pk", "position"], "task <> ''")
    partial_index("ckpt_links_failed", "ckpt_links", ["state", "namespace", "finished_at"], "state = 'FAILURE'")
    partial_index("ckpt_boundaries_waits", "ckpt_boundaries", ["kind", "state", "at"], "kind = 'wait'")
    partial_index("ckpt_events_by_link", "ckpt_events", ["link", "run_pk", "revision"], "link IS NOT NULL")
    _index_stored_runs()
    create_index("ckpt_terms_by_age", "ckpt_terms", ["name", "kind", "namespace", "created_at", "run_pk"])
    sweep_index("ckpt_runs_by_change", "ckpt_runs", "changed_minute")
    create_procedures()


def _index_stored_runs() -> None:
    """Index format 1's runs by their tasks and their last change."""
    runs = table("ckpt_runs", "pk", "namespace", "created_at", "updated_at", "pruned", "changed_minute")
    links = table("ckpt_links", "pk", "run_pk", "task")
    terms = table("ckpt_terms", "run_pk", "kind", "name", "namespace", "created_at")
    # MySQL would take names that differ in case for one.
    task = sa.cast(links.c.task, sa.Text().with_variant(sa.LargeBinary(), "mysql", "mariadb"))
    is_indexed = sa.exists().where(terms.c.run_pk == runs.c.pk, terms.c.kind == "task", terms.c.name == task)
    tasks: sa.Select[Any, Any, Any, Any, Any] = (
        sa.select(runs.c.pk, sa.literal_column("'task'"), task, runs.c.namespace, runs.c.created_at)
        .where(links.c.run_pk == runs.c.pk, sa.func.char_length(links.c.task).between(1, 200), ~is_indexed)
        .distinct()
    )
    for some in in_ranges(links.c.pk):
        op.execute(terms.insert().from_select(list(terms.c), tasks.where(some)))
    created, changed = (sa.func.floor(at.op("/")(60)) for at in (runs.c.created_at, runs.c.updated_at))
    for some in in_ranges(runs.c.pk):
        op.execute(runs.update().where(some, changed > created, runs.c.pruned.is_(None)).values(changed_minute=changed))

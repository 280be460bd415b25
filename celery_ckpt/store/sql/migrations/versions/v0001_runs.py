"""Creates the tables of runs, links, values, boundaries, history, lanes, task names and counts."""

import sqlalchemy as sa

from celery_ckpt.store.sql.migrations.column_types import BYTES, KEY, LANE, NAME, TEXT, WORD
from celery_ckpt.store.sql.migrations.steps import create_index, create_table, sweep_index

revision = "0001"
down_revision = None


def upgrade() -> None:
    """Create the schema of format 1."""
    create_table("ckpt_identity", sa.Column("slot", WORD, primary_key=True), sa.Column("id", WORD, nullable=False))

    create_table(
        "ckpt_runs",
        sa.Column("pk", KEY, primary_key=True),
        sa.Column("namespace", WORD, nullable=False),
        sa.Column("id", NAME, nullable=False),
        sa.Column("state", WORD, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("state_revision", sa.BigInteger, nullable=False),
        sa.Column("cancelled", sa.Boolean, nullable=False),
        sa.Column("last_link", NAME, nullable=False),
        sa.Column("root_id", NAME, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("updated_at", sa.Double, nullable=False),
        sa.Column("links_pending", sa.Integer, nullable=False),
        sa.Column("links_queued", sa.Integer, nullable=False),
        sa.Column("links_started", sa.Integer, nullable=False),
        sa.Column("links_waiting", sa.Integer, nullable=False),
        sa.Column("links_parked", sa.Integer, nullable=False),
        sa.Column("links_failure", sa.Integer, nullable=False),
        sa.Column("links_ignored", sa.Integer, nullable=False),
        sa.Column("links_success", sa.Integer, nullable=False),
        sa.Column("ended_by", NAME),
        sa.Column("reply_to", NAME),
        sa.Column("delivery", WORD),
        sa.Column("notice_at", sa.Double),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("shares_errbacks", sa.Boolean, nullable=False),
        sa.Column("continuations", sa.JSON, nullable=False),
        sa.Column("notices", sa.JSON, nullable=False),
        sa.Column("doubts", sa.Integer, nullable=False),
        sa.Column("checks", sa.Integer, nullable=False),
        sa.Column("guarded", sa.Boolean, nullable=False),
        sa.Column("transients", sa.Boolean, nullable=False),
        sa.Column("named", sa.Boolean, nullable=False),
        sa.Column("listing", WORD, nullable=False),
        sa.Column("reshaped", sa.Boolean, nullable=False),
        sa.Column("fused", sa.JSON, nullable=False),
        sa.Column("version", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("trace", WORD),
        sa.Column("retention", sa.Double),
        sa.Column("pruned", WORD),
        sa.Column("shelf", WORD),
        sa.Column("shelved_at", sa.Double),
    )
    create_index("ckpt_runs_by_id", "ckpt_runs", ["id", "namespace"], unique=True)
    create_index("ckpt_runs_by_age", "ckpt_runs", ["namespace", "created_at"])
    create_index("ckpt_runs_by_state", "ckpt_runs", ["namespace", "listing", "created_at"])
    sweep_index("ckpt_runs_shelved", "ckpt_runs", "shelf", "shelved_at")
    sweep_index("ckpt_runs_with_notices", "ckpt_runs", "notice_at")

    create_table(
        "ckpt_links",
        sa.Column("pk", KEY, primary_key=True),
        sa.Column("run_pk", KEY, nullable=False),
        sa.Column("namespace", WORD, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("version", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("name", NAME, nullable=False),
        sa.Column("task", TEXT, nullable=False),
        sa.Column("kind", WORD, nullable=False),
        sa.Column("immutable", sa.Boolean, nullable=False),
        sa.Column("has_callbacks", sa.Boolean, nullable=False),
        sa.Column("has_errbacks", sa.Boolean, nullable=False),
        sa.Column("ends_run", sa.Boolean, nullable=False),
        sa.Column("parent", NAME),
        sa.Column("replaced_by", NAME),
        sa.Column("delay", sa.Double, nullable=False),
        sa.Column("state", WORD, nullable=False),
        sa.Column("blockers", sa.Integer, nullable=False),
        sa.Column("epoch", sa.BigInteger, nullable=False),
        sa.Column("task_id", NAME, nullable=False),
        sa.Column("skipped", sa.Boolean, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("retries", sa.Integer, nullable=False),
        sa.Column("crashes", sa.Integer, nullable=False),
        sa.Column("sends", sa.Integer, nullable=False),
        sa.Column("send_failures", sa.Integer, nullable=False),
        sa.Column("crash_limit", sa.Integer, nullable=False),
        sa.Column("park_on_crash", sa.Boolean, nullable=False),
        sa.Column("not_before", sa.Double),
        sa.Column("retry_options", BYTES),
        sa.Column("error", BYTES),
        sa.Column("parked_by", WORD),
        sa.Column("queued_at", sa.Double),
        sa.Column("due_at", sa.Double),
        sa.Column("started_at", sa.Double),
        sa.Column("finished_at", sa.Double),
        sa.Column("doubt", NAME),
        sa.Column("awaits", NAME),
        sa.Column("done", sa.Double),
        sa.Column("total", sa.Double),
        sa.Column("writes", sa.BigInteger, nullable=False),
        sa.Column("stored_bytes", sa.BigInteger, nullable=False),
        sa.Column("work_seconds", sa.Double, nullable=False),
        sa.Column("checkpoint_seconds", sa.Double, nullable=False),
        sa.Column("renewable", sa.Boolean, nullable=False),
        sa.Column("dropped", sa.Boolean, nullable=False),
        sa.Column("fingerprint", WORD),
        sa.Column("offered", WORD),
        sa.Column("revisit", WORD),
        sa.Column("needs", NAME),
        sa.Column("asked_at", sa.Double),
        sa.Column("transient", WORD),
        sa.Column("worker", TEXT),
        sa.Column("token", WORD),
        sa.Column("holder", WORD),
        sa.Column("lease_until", sa.Double),
        sa.Column("send_at", sa.Double),
        sa.Column("sent_at", sa.Double),
        sa.Column("resend_at", sa.Double),
        sa.Column("lane", LANE),
        sa.Column("options", BYTES, nullable=False),
        sa.Column("successors", sa.JSON, nullable=False),
        sa.Column("after", sa.JSON, nullable=False),
    )
    create_index("ckpt_links_by_name", "ckpt_links", ["run_pk", "name"], unique=True)
    sweep_index("ckpt_links_leased", "ckpt_links", "lease_until")
    sweep_index("ckpt_links_to_send", "ckpt_links", "send_at")
    sweep_index("ckpt_links_sent", "ckpt_links", "lane", "resend_at")

    create_table(
        "ckpt_values",
        sa.Column("run_pk", KEY, nullable=False),
        sa.Column("link", NAME, nullable=False),
        sa.Column("kind", WORD, nullable=False),
        sa.Column("part", sa.Integer, nullable=False),
        sa.Column("data", BYTES, nullable=False),
        sa.PrimaryKeyConstraint("run_pk", "link", "kind", "part"),
    )
    create_table(
        "ckpt_boundaries",
        sa.Column("run_pk", KEY, nullable=False),
        sa.Column("link", NAME, nullable=False),
        sa.Column("name", NAME, nullable=False),
        sa.Column("part", sa.Integer, nullable=False),
        sa.Column("kind", WORD, nullable=False),
        sa.Column("state", WORD, nullable=False),
        sa.Column("digest", WORD, nullable=False),
        sa.Column("generation", sa.Integer, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("until", sa.Double),
        sa.Column("database", TEXT),
        sa.Column("place", WORD),
        sa.Column("data", BYTES),
        sa.PrimaryKeyConstraint("run_pk", "link", "name", "part"),
    )
    create_table(
        "ckpt_events",
        sa.Column("run_pk", KEY, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("action", WORD, nullable=False),
        sa.Column("who", TEXT, nullable=False),
        sa.Column("why", TEXT),
        sa.Column("link", NAME),
        sa.Column("attempt", sa.Integer),
        sa.Column("error", BYTES),
        sa.Column("token", WORD),
        sa.Column("state", WORD),
        sa.Column("task_id", NAME),
        sa.Column("detail", TEXT),
        sa.PrimaryKeyConstraint("run_pk", "revision"),
    )
    create_table(
        "ckpt_lanes",
        sa.Column("namespace", WORD, nullable=False),
        sa.Column("name", LANE, nullable=False),
        sa.Column("mark", sa.Double, nullable=False),
        sa.Column("probes", sa.Integer, nullable=False),
        sa.Column("probe_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("namespace", "name"),
    )
    create_table(
        "ckpt_tasks",
        sa.Column("namespace", WORD, nullable=False),
        sa.Column("name", NAME, nullable=False),
        sa.Column("checkpointed", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint("namespace", "name"),
    )
    create_table(
        "ckpt_counts",
        sa.Column("pk", KEY, primary_key=True),
        sa.Column("namespace", WORD, nullable=False),
        sa.Column("name", WORD, nullable=False),
        sa.Column("amount", sa.BigInteger, nullable=False),
    )
    create_table(
        "ckpt_pulses",
        sa.Column("slot", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("at", sa.Double, nullable=False),
    )

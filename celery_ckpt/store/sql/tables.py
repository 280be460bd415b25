"""Defines the schema as the code sees it. A change here needs a migration; a test compares the two."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.schema import SchemaItem
from sqlalchemy.types import TypeEngine

from celery_ckpt.model.states import LINK_STATES
from celery_ckpt.store.sql.columns import BYTES, KEY, LANE, NAME, TABLE_OPTIONS, TEXT, WORD

ColumnType = TypeEngine[Any] | type[TypeEngine[Any]]

metadata = sa.MetaData()


def _table(name: str, *parts: SchemaItem) -> sa.Table:
    return sa.Table(name, metadata, *parts, **TABLE_OPTIONS)


def _required(**types: ColumnType) -> list[SchemaItem]:
    return [sa.Column(name, type_, nullable=False) for name, type_ in types.items()]


def _optional(**types: ColumnType) -> list[SchemaItem]:
    return [sa.Column(name, type_) for name, type_ in types.items()]


def _version() -> sa.Column[int]:
    """Return a column that grows with every update, so that a write can tell that the row is as it was read."""
    return sa.Column("version", sa.BigInteger, nullable=False, server_default="0", onupdate=sa.text("version + 1"))


def _sweep_index(name: str, *columns: str) -> sa.Index:
    """Return an index of only the rows that a sweep may want, so that a sweep's cost does not grow with history."""
    unfinished = sa.text(f"{columns[-1]} IS NOT NULL")
    return sa.Index(name, "namespace", *columns, postgresql_where=unfinished, sqlite_where=unfinished)


def _page_index(name: str, *columns: str, where: str) -> sa.Index:
    """Return an index for an operator's pages. Only a query with its condition can use it, so no other plan changes."""
    return sa.Index(name, *columns, postgresql_where=sa.text(where), sqlite_where=sa.text(where))


# The slot "store" is added by the first process that uses the store: a migration script may be run on many.
# A later schema names in the slot "oldest schema" the oldest one whose code can still use it.
identity = _table("ckpt_identity", *_required(slot=WORD, id=WORD), sa.PrimaryKeyConstraint("slot"))

runs = _table(
    "ckpt_runs",
    sa.Column("pk", KEY, primary_key=True),
    _version(),
    *_required(namespace=WORD, id=NAME, state=WORD, revision=sa.BigInteger, state_revision=sa.BigInteger),
    *_required(cancelled=sa.Boolean, last_link=NAME, root_id=NAME),
    *_required(created_at=sa.Double, updated_at=sa.Double),
    *_required(**{f"links_{state.lower()}": sa.Integer for state in LINK_STATES}),
    *_optional(ended_by=NAME, reply_to=NAME, delivery=WORD, notice_at=sa.Double),
    *_required(size=sa.Integer, shares_errbacks=sa.Boolean, continuations=sa.JSON, notices=sa.JSON),
    *_required(doubts=sa.Integer, checks=sa.Integer, guarded=sa.Boolean, transients=sa.Boolean, named=sa.Boolean),
    *_required(listing=WORD, reshaped=sa.Boolean, fused=sa.JSON),
    *_optional(trace=WORD, retention=sa.Double, pruned=WORD, shelf=WORD, shelved_at=sa.Double),
    sa.Column("format", sa.Integer, nullable=False, server_default="1"),
    *_optional(context=BYTES, told=sa.JSON, trusted_since=sa.Double, checked_at=sa.Double, damage=TEXT, extra=TEXT),
    *_optional(parent_run=NAME, parent_link=NAME, parent_task=NAME, places=sa.JSON, texts_above=sa.JSON),
    *_optional(exclusive=NAME, tolerated_in=sa.JSON, undo=WORD, deadline=sa.Double, on_deadline=WORD),
    *_optional(resumed_at=sa.Double, redone_at=sa.Double, tags=BYTES, changed_minute=sa.Integer, trace_state=TEXT),
    *(
        sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())
        for name in ("watched", "has_children", "undo_on_failure", "overdue")
    ),
    *(sa.Column(name, sa.Integer, nullable=False, server_default="0") for name in ("blocked", "tolerated", "redos")),
    sa.Column("plan_version", sa.Integer, nullable=False, server_default="0"),
    sa.Index("ckpt_runs_by_id", "id", "namespace", unique=True),
    sa.Index("ckpt_runs_by_age", "namespace", "created_at"),
    sa.Index("ckpt_runs_by_state", "namespace", "listing", "created_at"),
    _sweep_index("ckpt_runs_by_change", "changed_minute"),
    _sweep_index("ckpt_runs_shelved", "shelf", "shelved_at"),
    _sweep_index("ckpt_runs_with_notices", "notice_at"),
)

# Finds runs by tag, task and parent, newest first.
terms = _table(
    "ckpt_terms",
    *_required(run_pk=KEY, kind=WORD, name=NAME, namespace=WORD, created_at=sa.Double),
    sa.PrimaryKeyConstraint("run_pk", "kind", "name"),
    sa.Index("ckpt_terms_by_age", "name", "kind", "namespace", "created_at", "run_pk"),
)

links = _table(
    "ckpt_links",
    sa.Column("pk", KEY, primary_key=True),
    _version(),
    *_required(run_pk=KEY, namespace=WORD, position=sa.Integer),
    *_required(name=NAME, task=TEXT, kind=WORD, immutable=sa.Boolean, delay=sa.Double),
    *_required(has_callbacks=sa.Boolean, has_errbacks=sa.Boolean, ends_run=sa.Boolean),
    *_optional(parent=NAME, replaced_by=NAME),
    *_required(state=WORD, blockers=sa.Integer, epoch=sa.BigInteger, task_id=NAME, skipped=sa.Boolean),
    *_required(attempts=sa.Integer, retries=sa.Integer, crashes=sa.Integer, sends=sa.Integer),
    *_required(send_failures=sa.Integer, crash_limit=sa.Integer, park_on_crash=sa.Boolean),
    *_optional(not_before=sa.Double, retry_options=BYTES, error=BYTES, parked_by=WORD),
    *_optional(queued_at=sa.Double, due_at=sa.Double, started_at=sa.Double, finished_at=sa.Double),
    *_optional(doubt=NAME, awaits=NAME, done=sa.Double, total=sa.Double),
    *_required(stored_bytes=sa.BigInteger, work_seconds=sa.Double, checkpoint_seconds=sa.Double),
    *_optional(fingerprint=WORD, offered=WORD, revisit=WORD, needs=NAME, asked_at=sa.Double, transient=WORD),
    *_required(renewable=sa.Boolean, dropped=sa.Boolean, writes=sa.BigInteger),
    *_optional(worker=TEXT, token=WORD, holder=WORD, lease_until=sa.Double),
    *_optional(send_at=sa.Double, sent_at=sa.Double, resend_at=sa.Double, lane=LANE),
    *_required(options=BYTES, successors=sa.JSON, after=sa.JSON),
    *_optional(spent=sa.Boolean, redelivered=sa.Boolean, result_lost=sa.Boolean, unmatched=BYTES, begun=TEXT),
    *_optional(
        rerun_at=sa.Double, suspect=sa.Boolean, resolved=TEXT, last_write=TEXT, result_attempt=sa.Integer, extra=TEXT
    ),
    *_optional(groups=sa.JSON, child=NAME, undoes=NAME, blocked_by=TEXT, blocked_at=sa.Double, ended_member=TEXT),
    sa.Index("ckpt_links_by_name", "run_pk", "name", unique=True),
    _page_index("ckpt_links_by_state", "state", "run_pk", "position", where="task <> ''"),
    _page_index("ckpt_links_failed", "state", "namespace", "finished_at", where="state = 'FAILURE'"),
    _sweep_index("ckpt_links_leased", "lease_until"),
    _sweep_index("ckpt_links_to_send", "send_at"),
    _sweep_index("ckpt_links_sent", "lane", "resend_at"),
)

# Apart from the links, so that a heartbeat does not rewrite a large value.
# In parts, so that no statement meets MySQL's max_allowed_packet.
values = _table(
    "ckpt_values",
    *_required(run_pk=KEY, link=NAME, kind=WORD, part=sa.Integer, data=BYTES),
    sa.PrimaryKeyConstraint("run_pk", "link", "kind", "part"),
)

# One with much data has several parts, which repeat the other columns.
boundaries = _table(
    "ckpt_boundaries",
    *_required(run_pk=KEY, link=NAME, name=NAME, part=sa.Integer, kind=WORD, state=WORD, digest=WORD),
    *_required(generation=sa.Integer, at=sa.Double),
    *_optional(until=sa.Double, database=TEXT, place=WORD, data=BYTES, began_at=sa.Double, extra=TEXT),
    sa.PrimaryKeyConstraint("run_pk", "link", "name", "part"),
    _page_index("ckpt_boundaries_waits", "kind", "state", "at", where="kind = 'wait'"),
)

events = _table(
    "ckpt_events",
    *_required(run_pk=KEY, revision=sa.BigInteger, at=sa.Double, action=WORD, who=TEXT),
    *_optional(why=TEXT, link=NAME, attempt=sa.Integer, error=BYTES, token=WORD),
    *_optional(state=WORD, task_id=NAME, detail=TEXT, request_id=WORD, extra=TEXT),
    sa.PrimaryKeyConstraint("run_pk", "revision"),
    _page_index("ckpt_events_by_link", "link", "run_pk", "revision", where="link IS NOT NULL"),
)

lanes = _table(
    "ckpt_lanes",
    *_required(namespace=WORD, name=LANE, mark=sa.Double, probes=sa.Integer, probe_at=sa.Double),
    sa.Column("credit", sa.Integer, nullable=False, server_default="0"),
    sa.PrimaryKeyConstraint("namespace", "name"),
)

semaphores = _table(
    "ckpt_semaphores",
    *_required(namespace=WORD, name=WORD, check_at=sa.Double, data=BYTES),
    sa.PrimaryKeyConstraint("namespace", "name"),
    sa.Index("ckpt_semaphores_due", "namespace", "check_at"),
)

# A semaphore's line. `id` is the digest of the namespace, the semaphore and the entry.
waiters = _table(
    "ckpt_waiters",
    *_required(namespace=WORD, semaphore=WORD, id=WORD, position=sa.Double, entry=TEXT),
    sa.PrimaryKeyConstraint("id"),
    sa.Index("ckpt_waiters_in_line", "namespace", "semaphore", "position"),
)

bulk_actions = _table(
    "ckpt_bulk_actions",
    *_required(namespace=WORD, part=WORD, id=WORD, data=BYTES),
    sa.PrimaryKeyConstraint("namespace", "part", "id"),
)

tasks = _table(
    "ckpt_tasks",
    *_required(namespace=WORD, name=NAME, checkpointed=sa.Boolean),
    sa.PrimaryKeyConstraint("namespace", "name"),
)

# A count is the sum of its rows. A change adds a row, and so waits for nobody; workers fold them together.
counts = _table(
    "ckpt_counts", sa.Column("pk", KEY, primary_key=True), *_required(namespace=WORD, name=WORD, amount=sa.BigInteger)
)

restores = _table(
    "ckpt_restores",
    *_required(namespace=WORD, at=sa.Double, who=TEXT, is_set=sa.Boolean),
    sa.PrimaryKeyConstraint("namespace"),
)

# Heartbeats write here to learn that writes go through and are kept. Several rows, so that they seldom wait.
pulses = _table(
    "ckpt_pulses", sa.Column("slot", sa.Integer, primary_key=True, autoincrement=False), *_required(at=sa.Double)
)

# The conditions of those indexes have no parameters, which a planner could not hold against them.
HAS_TASK = links.c.task != sa.literal_column("''")
HAS_FAILED = links.c.state == sa.literal_column("'FAILURE'")
IS_WAIT = boundaries.c.kind == sa.literal_column("'wait'")

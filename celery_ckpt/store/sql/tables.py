"""The schema as the code sees it. A change here needs a migration; a test compares the two."""

from typing import Any

import sqlalchemy as sa

from celery_ckpt.model.states import LINK_STATES

metadata = sa.MetaData()

# SQLite numbers rows by itself only for a key declared as INTEGER.
_Key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_Name = sa.String(200)
_Word = sa.String(64)


def _required(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, type_, nullable=False) for name, type_ in types.items()]


def _optional(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, type_) for name, type_ in types.items()]


def _sweep_index(name: str, *columns: str) -> sa.Index:
    """Holds only unfinished work, so that a sweep's cost does not grow with history."""
    unfinished = sa.text(f"{columns[-1]} IS NOT NULL")
    return sa.Index(name, "namespace", *columns, postgresql_where=unfinished, sqlite_where=unfinished)


identity = sa.Table("ckpt_identity", metadata, sa.Column("id", _Word, primary_key=True))

runs = sa.Table(
    "ckpt_runs",
    metadata,
    sa.Column("pk", _Key, primary_key=True),
    *_required(namespace=_Word, id=_Name, state=_Word, revision=sa.BigInteger, state_revision=sa.BigInteger),
    *_required(cancelled=sa.Boolean, last_link=_Name, root_id=_Name),
    *_required(created_at=sa.Double, updated_at=sa.Double),
    *_required(**{f"links_{state.lower()}": sa.Integer for state in LINK_STATES}),
    *_optional(ended_by=_Name, reply_to=_Name, announce_at=sa.Double),
    sa.Index("ckpt_runs_by_id", "namespace", "id", unique=True),
    sa.Index("ckpt_runs_by_age", "namespace", "pk"),
    sa.Index("ckpt_runs_by_state", "namespace", "state", "pk"),
    _sweep_index("ckpt_runs_to_announce", "announce_at"),
)

links = sa.Table(
    "ckpt_links",
    metadata,
    sa.Column("pk", _Key, primary_key=True),
    *_required(run_pk=_Key, namespace=_Word, position=sa.Integer),
    *_required(name=_Name, task=sa.Text, after=sa.JSON, successors=sa.JSON, immutable=sa.Boolean),
    *_required(options=sa.LargeBinary, delay=sa.Double),
    *_required(state=_Word, blockers=sa.Integer, epoch=sa.BigInteger, task_id=_Name, skipped=sa.Boolean),
    *_required(attempts=sa.Integer, retries=sa.Integer, crashes=sa.Integer, sends=sa.Integer),
    *_required(crash_limit=sa.Integer, park_on_crash=sa.Boolean),
    *_optional(not_before=sa.Double, retry_options=sa.LargeBinary, error=sa.LargeBinary, parked_by=_Word),
    *_optional(queued_at=sa.Double, due_at=sa.Double, started_at=sa.Double, finished_at=sa.Double),
    *_optional(worker=sa.Text, token=_Word, holder=_Word, lease_until=sa.Double),
    *_optional(send_at=sa.Double, sent_at=sa.Double, resend_at=sa.Double, lane=sa.String(1000)),
    sa.Index("ckpt_links_by_name", "run_pk", "name", unique=True),
    _sweep_index("ckpt_links_leased", "lease_until"),
    _sweep_index("ckpt_links_to_send", "send_at"),
    _sweep_index("ckpt_links_sent", "lane", "resend_at"),
)

# Apart from the links, so that a heartbeat does not rewrite a large value.
values = sa.Table(
    "ckpt_values",
    metadata,
    *_required(run_pk=_Key, link=_Name, kind=_Word, data=sa.LargeBinary),
    sa.PrimaryKeyConstraint("run_pk", "link", "kind"),
)

events = sa.Table(
    "ckpt_events",
    metadata,
    *_required(run_pk=_Key, revision=sa.BigInteger, at=sa.Double, action=_Word, who=sa.Text),
    *_optional(why=sa.Text, link=_Name, attempt=sa.Integer, error=sa.LargeBinary, token=_Word),
    sa.PrimaryKeyConstraint("run_pk", "revision"),
)

lanes = sa.Table(
    "ckpt_lanes",
    metadata,
    *_required(namespace=_Word, name=sa.String(1000), mark=sa.Double, probes=sa.Integer, probe_at=sa.Double),
    sa.PrimaryKeyConstraint("namespace", "name"),
)

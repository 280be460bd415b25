"""What is yet to be told to the broker or the result backend, and what workers say that they hold.

Nothing here changes a link's state, so nothing locks a run to write a link. Sweeps and heartbeats pass
over locked rows: whoever holds the lock is dealing with them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from celery_ckpt.model.requests import Dispatch, Heartbeat, Receipt
from celery_ckpt.model.transitions import OUT_OF_OUTBOX
from celery_ckpt.store.sql import rows
from celery_ckpt.store.sql.session import Session
from celery_ckpt.store.sql.tables import links, runs

_WITH_RUN = links.join(runs, runs.c.pk == links.c.run_pk)
_RUN_PK = sa.select(runs.c.pk).where(runs.c.namespace == sa.bindparam("ns"), runs.c.id == sa.bindparam("run_id"))
_SENT = (
    links.update()
    .where(
        links.c.run_pk == _RUN_PK.scalar_subquery(),
        links.c.name == sa.bindparam("link"),
        links.c.epoch == sa.bindparam("its_epoch"),
        links.c.send_at.is_not(None),
    )
    .values(send_at=None, sends=links.c.sends + 1)
)


def send_later(session: Session, pks: Iterable[int], send_at: float) -> None:
    _update(session, pks, OUT_OF_OUTBOX | {"send_at": send_at})


def take_due(session: Session, limit: int, grace: float) -> list[Dispatch]:
    now = session.now()
    query = (
        sa.select(links, runs.c.id)
        .select_from(_WITH_RUN)
        .where(links.c.namespace == session.namespace, links.c.send_at <= now)
        .order_by(links.c.send_at, links.c.pk)
        .limit(limit)
        .with_for_update(of=links, skip_locked=True)
    )
    due = session.connection.execute(query).mappings().all()
    send_later(session, [row["pk"] for row in due], now + grace)
    return [session.run(row["id"]).dispatch(rows.link_of(row), now) for row in due]


def sent(session: Session, receipts: Sequence[Receipt]) -> None:
    now = session.now()
    for receipt in receipts:
        ticket = receipt.ticket
        which = {
            "ns": session.namespace,
            "run_id": ticket.run,
            "link": ticket.link,
            "its_epoch": ticket.epoch,
        }
        times = {"sent_at": now, "resend_at": now + receipt.resend_after}
        session.connection.execute(_SENT, which | times | {"lane": ticket.lane})


def renew(session: Session, beat: Heartbeat, now: float) -> None:
    waiting = {(ticket.run, ticket.link, ticket.epoch) for ticket in beat.waiting}
    in_outbox = sa.or_(links.c.send_at.is_not(None), links.c.resend_at.is_not(None))
    for some in rows.batches(beat.holders.items()):
        query = (
            sa.select(links.c.pk, runs.c.id, links.c.name, links.c.epoch, links.c.holder)
            .select_from(_WITH_RUN)
            .where(
                runs.c.namespace == session.namespace,
                runs.c.id.in_({ticket.run for _, ticket in some}),
                links.c.name.in_({ticket.link for _, ticket in some}),
                sa.or_(links.c.holder.in_([holder for holder, _ in some]), in_outbox),
            )
            .with_for_update(of=links, skip_locked=True)
        )
        found = session.connection.execute(query).all()
        _update(session, [row.pk for row in found if row.holder], {"lease_until": now + beat.lease})
        # If this worker falls silent, the messages that it holds are sent again.
        held = [row.pk for row in found if not row.holder and (row.id, row.name, row.epoch) in waiting]
        send_later(session, held, now + beat.lease)


def take_unannounced(session: Session, limit: int, grace: float) -> list[str]:
    now = session.now()
    query = (
        sa.select(runs.c.pk, runs.c.id)
        .where(runs.c.namespace == session.namespace, runs.c.announce_at <= now)
        .order_by(runs.c.announce_at)
        .limit(limit)
        .with_for_update(skip_locked=True)
    )
    due = session.connection.execute(query).all()
    for some in rows.batches(row.pk for row in due):
        session.connection.execute(runs.update().where(runs.c.pk.in_(some)).values(announce_at=now + grace))
    return [row.id for row in due]


def announced(session: Session, run_id: str, state_revision: int) -> None:
    run = session.run(run_id, lock=True)
    current = run.record.state_revision == state_revision
    run.save_run(replace(run.record, announce_at=None if current else session.now()))


def _update(session: Session, pks: Iterable[int], changed: dict[str, Any]) -> None:
    for some in rows.batches(pks):
        session.connection.execute(links.update().where(links.c.pk.in_(some)).values(changed))

"""How far workers have got in each lane, and the resends that follow from it."""

from __future__ import annotations

from collections.abc import Iterable

import sqlalchemy as sa

from celery_ckpt.model.records import Lane
from celery_ckpt.model.requests import Heartbeat
from celery_ckpt.store.sql.outbox import send_later
from celery_ckpt.store.sql.session import Session
from celery_ckpt.store.sql.tables import lanes, links


def register(session: Session, names: Iterable[str]) -> None:
    for name in sorted(names):
        row = {"namespace": session.namespace, "name": name, "mark": 0.0, "probes": 0, "probe_at": 0.0}
        session.connection.execute(session.database.insert_if_absent(lanes), row)


def advance(session: Session, beat: Heartbeat, now: float) -> None:
    for name, mark in sorted(beat.marks.items()):
        latest = sa.case((lanes.c.mark < mark, mark), else_=lanes.c.mark)
        heard = _update(session, name).values(mark=latest, probes=0, probe_at=now + beat.probe_after)
        session.connection.execute(heard)


def overdue(session: Session) -> list[Lane]:
    now = session.now()
    query = sa.select(lanes).where(
        lanes.c.namespace == session.namespace, _overdue_links(session, lanes.c.name, now).exists()
    )
    return [Lane(row.name, row.mark, row.probes, row.probe_at <= now) for row in session.connection.execute(query)]


def resend_overtaken(session: Session, lane: str, sent_before: float, limit: int) -> int:
    now = session.now()
    return _resend(session, _overdue_links(session, lane, now).where(links.c.sent_at < sent_before), limit, now)


def resend_probe(session: Session, lane: str, next_probe_after: float) -> bool:
    now = session.now()
    turn = _update(session, lane).where(lanes.c.probe_at <= now)
    taken = session.connection.execute(turn.values(probes=lanes.c.probes + 1, probe_at=now + next_probe_after))
    return bool(taken.rowcount and _resend(session, _overdue_links(session, lane, now), 1, now))


def _update(session: Session, lane: str) -> sa.Update:
    return lanes.update().where(lanes.c.namespace == session.namespace, lanes.c.name == lane)


def _overdue_links(session: Session, lane: str | sa.ColumnElement[str], now: float) -> sa.Select[int]:
    return sa.select(links.c.pk).where(
        links.c.namespace == session.namespace, links.c.lane == lane, links.c.resend_at <= now
    )


def _resend(session: Session, query: sa.Select[int], limit: int, now: float) -> int:
    oldest = query.order_by(links.c.resend_at).limit(limit).with_for_update(skip_locked=True)
    pks = session.connection.scalars(oldest).all()
    send_later(session, pks, now)
    return len(pks)

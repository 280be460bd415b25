"""Creating, listing and amending runs."""

import sqlalchemy as sa

from celery_ckpt.model.records import Event, RunRecord
from celery_ckpt.model.requests import Amendment, Change, Submission
from celery_ckpt.model.states import RunState
from celery_ckpt.model.transitions import OUT_OF_OUTBOX, Moment, created, may_amend
from celery_ckpt.store.sql import rows
from celery_ckpt.store.sql.session import RunSession, Session
from celery_ckpt.store.sql.tables import events, links, runs, values


def create(session: Session, submission: Submission, grace: float) -> Change | None:
    at = Moment(session.now(), grace)
    record, planned = created(submission, at)
    insert = session.database.insert_if_absent(runs).returning(runs.c.pk)
    pk = session.connection.scalar(insert, rows.run_row(record) | {"namespace": session.namespace})
    if pk is None:
        return None
    owner = {"run_pk": pk, "namespace": session.namespace}
    for some in rows.batches(enumerate(planned)):
        session.connection.execute(
            links.insert(), [rows.link_row(link) | owner | {"position": position} for position, link in some]
        )
    for calls in rows.batches(submission.plan.calls.items()):
        session.connection.execute(
            values.insert(),
            [{"run_pk": pk, "link": name, "kind": "call", "data": call} for name, call in calls],
        )
    run = RunSession(session.connection, pk, record)
    run.log(submission.event)
    return run.change(planned, at.now)


def amend(session: Session, amendment: Amendment, grace: float) -> Change | None:
    run = session.run(amendment.seen.id, lock=True)
    if not may_amend(run.record, amendment):
        return None
    at = Moment(session.now(), grace)
    wanted = {link.name: link for link in amendment.links}
    moves = [(link, wanted[link.name]) for link in run.links(wanted, lock=True)]
    run.set_values(amendment.values)
    run.revise(moves, at, cancelled=amendment.cancelled, ended_by=amendment.ended_by)
    run.log(amendment.event)
    if amendment.cancelled:
        queued = links.update().where(links.c.run_pk == run.pk, links.c.state == "QUEUED")
        session.connection.execute(queued.values(OUT_OF_OUTBOX))
    return run.change(amendment.links, at.now)


def history(session: Session, run_id: str) -> list[Event]:
    query = sa.select(events).where(events.c.run_pk == session.run(run_id).pk).order_by(events.c.revision)
    return [rows.event_of(row) for row in session.connection.execute(query).mappings()]


def newest(session: Session, state: RunState | None, limit: int) -> list[RunRecord]:
    query = sa.select(runs).where(runs.c.namespace == session.namespace).order_by(runs.c.pk.desc()).limit(limit)
    if state is not None:
        query = query.where(runs.c.state == state)
    return [rows.run_of(row) for row in session.connection.execute(query).mappings()]

"""Starting and ending attempts, under a fencing token."""

from dataclasses import replace

import sqlalchemy as sa

from celery_ckpt.model.records import Event, Link
from celery_ckpt.model.requests import Change, Claim, Claimed, Inputs, Outcome
from celery_ckpt.model.transitions import Moment, finished, may_claim, released, started
from celery_ckpt.store.sql import rows
from celery_ckpt.store.sql.session import RunSession, Session
from celery_ckpt.store.sql.tables import events, links, runs

_SUCCESSORS = (links.c.run_pk == sa.bindparam("run"), links.c.name.in_(sa.bindparam("names", expanding=True)))
_UNBLOCK = links.update().where(*_SUCCESSORS).values(blockers=links.c.blockers - 1)
_UNBLOCKED = sa.select(links).where(*_SUCCESSORS, links.c.blockers == 0).order_by(links.c.position)


def claim(session: Session, claim: Claim) -> Claimed | None:
    run = session.run(claim.ticket.run, lock=True)
    link = next(iter(run.links([claim.ticket.link], lock=True)), None)
    if link is None:
        return None
    now = session.now()
    if link.token == claim.token:
        mine = replace(link, lease_until=now + claim.lease)
        run.save_link(link, mine)
    elif may_claim(run.record, link, claim):
        mine = started(link, claim, now)
        run.revise([(link, mine)], Moment(now, 0.0))
        run.log(Event("started", claim.worker, link=link.name, attempt=mine.attempts))
    else:
        return None
    call, *results = run.inputs(mine)
    return Claimed(mine, Inputs(call, tuple(results)))


def finish(
    session: Session, run_id: str, name: str, token: str, outcome: Outcome, grace: float, if_lapsed: bool
) -> Change | None:
    run = session.run(run_id, lock=True)
    [link] = run.links([name], lock=True)
    at = Moment(session.now(), grace, run.record.cancelled)
    if link.token != token:
        if not _went_through(run, token, outcome):
            return None
        return run.change(run.links([name, *link.successors]), at.now)
    if if_lapsed and (link.lease_until or 0.0) > at.now:
        return None

    moves = [(link, finished(link, outcome, at))]
    if outcome.result is not None:
        run.add_value(name, "result", outcome.result)
    if outcome.retry_call is not None:
        run.set_values({(name, "retry"): outcome.retry_call})
    if outcome.state == "SUCCESS" and not outcome.ends_run:
        moves += [(successor, released(successor, at)) for successor in _unblock(run, link)]
    run.revise(moves, at, ended_by=name if outcome.ends_run else run.record.ended_by)
    run.log(replace(outcome.event, link=name, attempt=link.attempts), token)
    return run.change([after for _, after in moves], at.now)


def lapsed(session: Session, limit: int) -> list[tuple[str, Link]]:
    query = (
        sa.select(links, runs.c.id)
        .join(runs, runs.c.pk == links.c.run_pk)
        .where(links.c.namespace == session.namespace, links.c.lease_until <= session.now())
        .order_by(links.c.lease_until)
        .limit(limit)
    )
    return [(row["id"], rows.link_of(row)) for row in session.connection.execute(query).mappings()]


def _unblock(run: RunSession, link: Link) -> list[Link]:
    """Load only the successors that are ready: a wide join is too large to read for each member."""
    ready: list[Link] = []
    for some in rows.batches(link.successors):
        run.execute(_UNBLOCK, names=some)
        ready += map(rows.link_of, run.execute(_UNBLOCKED, names=some).mappings())
    return ready


def _went_through(run: RunSession, token: str, outcome: Outcome) -> bool:
    """History outlasts the link's own state, which a retry or a rewind may have replaced by now."""
    ending = sa.select(events.c.action).where(events.c.run_pk == run.pk, events.c.token == token)
    return bool(run.connection.scalar(ending) == outcome.event.action)

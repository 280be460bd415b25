"""Defines the guarded operations of a SQL store, and runs each as one short transaction on SQLite and MySQL."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

import sqlalchemy as sa
from typing_extensions import override

from celery_ckpt.model import transitions
from celery_ckpt.model.boundaries import address_of, answers_to, is_answer, signal_key
from celery_ckpt.model.commands import CLAIM_LIMIT, MAX_MESSAGES, BoundaryRead, BoundaryWrite, Change, Claim, Claimed
from celery_ckpt.model.formats import Row
from celery_ckpt.model.records import CHECKS, Link, RunRecord
from celery_ckpt.model.transitions import Moment, Move
from celery_ckpt.model.writes import RunWrite, is_as_expected
from celery_ckpt.store import queries, requests
from celery_ckpt.store.backend import Late, saved_boundary
from celery_ckpt.store.sql import rows
from celery_ckpt.store.sql.dialects.base import Database
from celery_ckpt.store.sql.tables import links, runs
from celery_ckpt.store.sql.writer import RunWriter

T = TypeVar("T")

# A link's key, the version at which it was read, and its new fields.
VersionedChange = tuple[int, int, Row]

_BY_PK = links.c.pk.in_(sa.bindparam("pks", expanding=True))
# By key and with no join: MariaDB would lock the run's row too, and InnoDB the entries of another index.
_LOCK_FREE_LINKS = sa.select(links.c.pk, links.c.version).where(_BY_PK).with_for_update(skip_locked=True)
_SAVE_LINKS = links.update().where(_BY_PK)


class Operations(Protocol):
    """The writes to runs. The first three are as in `Backend`."""

    def claim(self, claim: Claim) -> Claimed | Late | None:
        """Start an attempt."""

    def save_boundary(self, run_id: str, write: BoundaryWrite) -> BoundaryRead | None:
        """Store a running attempt's write."""

    def change_run(self, write: RunWrite) -> Change | None:
        """Apply a write."""

    def save_unchanged(self, changes: Sequence[VersionedChange]) -> list[int]:
        """Change the links that still have their version and are not locked, and return their keys."""


class Transactions(Operations):
    """The guarded operations on a database that has no procedures. Each locks its run's row."""

    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace

    @override
    def claim(self, claim: Claim) -> Claimed | Late | None:
        return self._on_run(claim.ticket.run, lambda run: _claim(run, claim, run.now()))

    @override
    def save_boundary(self, run_id: str, write: BoundaryWrite) -> BoundaryRead | None:
        return self._on_run(run_id, partial(_save_boundary, write=write))

    @override
    def change_run(self, write: RunWrite) -> Change | None:
        if write.new:
            return self._database.run("write", partial(self._create, write, write.new))
        return self._on_run(write.run_id, lambda run: _change_run(run, write, run.now()), "pruned" in write.expect)

    @override
    def save_unchanged(self, changes: Sequence[VersionedChange]) -> list[int]:
        def save(connection: sa.Connection) -> list[int]:
            found = connection.execute(_LOCK_FREE_LINKS, {"pks": [pk for pk, _, _ in changes]})
            free = {row.pk: row.version for row in found}
            alike = defaultdict(list)
            for pk, version, fields in changes:
                if free.get(pk) == version:
                    alike[tuple(fields.items())].append(pk)
            for same, pks in alike.items():
                connection.execute(_SAVE_LINKS, {"pks": pks, **dict(same or [("namespace", self._namespace)])})
            return [pk for pks in alike.values() for pk in pks]

        return self._database.run("write", save)

    def _on_run(self, run_id: str, work: Callable[[RunWriter], T], pruned: bool = False) -> T:
        return self._database.run(
            "write", lambda connection: work(RunWriter(self._database, connection, self._namespace, run_id, pruned))
        )

    def _create(self, write: RunWrite, new: RunRecord, connection: sa.Connection) -> Change | None:
        now = self._database.now(connection)
        row = rows.run_row(replace(new, created_at=now) if write.event else new) | {"namespace": self._namespace}
        insert = self._database.insert_if_absent(runs).execution_options(preserve_rowcount=True)
        if not connection.execute(insert, row).rowcount:
            return None
        run = RunWriter(self._database, connection, self._namespace, new.id, True)
        if new.listing == "SUCCESS":
            run.count("SUCCESS", 1)
        return _change_run(run, write, now)


def _claim(run: RunWriter, claim: Claim, now: float) -> Claimed | Late | None:
    for link in run.links([claim.ticket.link]):
        if is_repeat := link.is_held_by(claim.token):
            mine = transitions.renew_lease(link, now + claim.lease)
        elif not transitions.may_claim(run.record, link, claim):
            return None
        elif transitions.came_late(run.record, link, claim, now):
            return "late"
        else:
            mine = transitions.start_attempt(link, claim, now)
            record = transitions.add_counts(run.record, transitions.count_moves([(link, mine)]))
            if claim.fused_at is not None:
                record = replace(record, fused={**record.fused, claim.holder: link.name})
            run.save_run(transitions.next_revision(record, (), Moment(now, 0.0)))
            run.log([transitions.start_event(mine, now)])
        run.save_link(link, mine)
        next_link = queries.find_next_link(run, mine) if claim.ticket.fuse else None
        [inputs] = queries.read_inputs(run, [mine], CLAIM_LIMIT)
        return Claimed(run.record, mine, inputs, run.mark(), is_repeat, next_link)
    return None


def _save_boundary(run: RunWriter, write: BoundaryWrite) -> BoundaryRead | None:
    for link in run.links([write.link.name]):
        is_late = write.number is not None and link.writes > write.number
        if link.lease.token != write.link.lease.token or link.has_lost(write.link.writes) or is_late:
            return None
        read = BoundaryRead(run.record.halted, run.now(), run.mark())
        is_stopped = read.halted and write.boundary is not None and write.boundary.state == "open"
        if write.mark and link.writes != write.number and (is_stopped or read.mark.set_at != write.mark.set_at):
            return read
        # A heartbeat passes over a link that is being written, which in a tight loop is nearly always.
        is_old = (link.lease.until or 0.0) < read.now + write.lease * 0.75
        run.set_link(
            link.name, requests.boundary_fields(write) | ({"lease_until": read.now + write.lease} if is_old else {})
        )
        run.save_boundaries(found := saved_boundary(write, read.now))
        return replace(read, found=found)
    return None


def _change_run(run: RunWriter, write: RunWrite, now: float) -> Change | None:
    guards = write.guards
    stored = {link.name: link for link in run.links({name for name, _ in guards})}
    is_unchanged = all(name in stored and is_as_expected(stored[name], expected) for name, expected in guards)
    if not (is_unchanged and _may_change(run, write, stored, now)):
        return None
    at, was_checking = Moment(now, write.grace), run.record.checks > 0
    known = _store_parts(run, write, stored, at)
    record = _with_own_changes(run.record, write, at)
    woken = _find_woken(run, write, has_checked=was_checking and not record.checks)
    moves, due = _move_on(run, write, [known[name] for name in write.ready] + woken, record.checks > 0, at)
    record = transitions.add_counts(record, transitions.count_moves(moves))
    notices, event = [*write.new_notices, *transitions.notices_of(moves)], write.event and replace(write.event, at=now)
    after = (transitions.next_revision if event else transitions.add_notices)(record, notices, at)
    run.save_run(after)
    run.log([event] if event else write.history, write.ending and write.ending.token)
    change, claim = Change(after, (), after.notices[len(record.notices) :], event), write.next_claim
    to_send = []
    for link in () if after.halted else due:
        is_chosen = claim and (link.name, after.size) == (claim.ticket.link, claim.fused_at)
        if claim and is_chosen and isinstance(claimed := _claim(run, claim, now), Claimed):
            change = replace(change, claimed=claimed)
        else:
            to_send.append(link)
    return replace(change, messages=queries.outbox_messages(run, to_send, now))


def _may_change(run: RunWriter, write: RunWrite, stored: dict[str, Link], now: float) -> bool:
    record, ending = run.record, write.ending
    due = {notice[:3] for notice in record.notices if notice.due_at <= now}
    return (
        all(getattr(record, name) == value for name, value in write.expect.items())
        and not (write.if_not_ended and record.has_ended)
        and not (ending and ending.if_lapsed and (stored[ending.link].lease.until or 0.0) > now)
        and not (write.signal and run.boundaries({write.signal.key, signal_key(address_of(write.signal)[0])}))
        and all(notice[:3] in due for notice in write.taken)
    )


def _store_parts(run: RunWriter, write: RunWrite, stored: dict[str, Link], at: Moment) -> dict[str, Link]:
    """Store a write's own links, values and boundaries. Return the links as they now are."""
    run.add_links(write.added, write.kept)
    run.add_terms(write.terms)
    known = {link.name: link for link in write.added}
    for before, after in write.moves:
        old, ending = stored[before.name], write.ending
        if after:
            plan = known.get(old.name, old).plan
            after = replace(after, plan=plan, blockers=old.blockers + after.blockers - before.blockers)
            if ending and ending.link == after.name:
                after = replace(after, finished_at=at.now) if ending.ran_body else after
                if after.state == "QUEUED":
                    after = replace(transitions.enqueue(after, at, ending.delay, ending.not_before), epoch=after.epoch)
            known[after.name] = after
        run.save_link(old, after)
    run.save_values(write.values, is_new=write.new is not None)
    run.save_boundaries(
        {**write.boundaries, **({write.signal.key: replace(write.signal, at=at.now)} if write.signal else {})}
    )
    if write.counter:
        run.count(write.counter, 1)
    return known


def _with_own_changes(record: RunRecord, write: RunWrite, at: Moment) -> RunRecord:
    taken = {notice[:3] for notice in write.taken}
    given = {notice[:3]: parts for notice, parts in write.given.items()}
    notices = tuple(
        one._replace(due_at=at.now + at.grace if one[:3] in taken else one.due_at, done=max(one.done, parts))
        for one in record.notices
        if (parts := given.get(one[:3], 0)) is not None
    )
    fused = {holder: name for holder, name in record.fused.items() if not write.ending or name != write.ending.link}
    record = replace(record, **write.fields, size=record.size + len(write.added), notices=notices, fused=fused)
    return transitions.add_counts(record, write.counts)


def _find_woken(run: RunWriter, write: RunWrite, *, has_checked: bool) -> list[Link]:
    """Return the waiting links whose signal, renewal or check this write brings."""
    if write.signal or write.renewed or has_checked:
        waiting, signals = run.waiting(), [write.signal] if write.signal else []
    else:  # the signal of a link that begins to wait may have come since its body looked, and woken nothing
        waiting, signals = [link for _, link in write.moves if write.ending and link and link.awaits], None
    waits = [
        one for one in run.boundaries([(w.name, w.awaits) for w in waiting if w.awaits]).values() if one.kind == "wait"
    ]
    if signals is None:
        signals = list(run.boundaries([key for wait in waits for key in answers_to(wait)]).values())
    answered = {wait.link for wait in waits if any(is_answer(signal, wait) for signal in signals)}
    renewed = write.renewed
    woken = [one.name for one in waiting if one.name in answered or one.needs in renewed or (one.needs and has_checked)]
    return run.links(woken)


def _move_on(
    run: RunWriter, write: RunWrite, links: list[Link], is_checking: bool, at: Moment
) -> tuple[list[Move], list[Link]]:
    """Queue these links and what the write releases, or hold them for a check. Return the moves, and what is due."""
    moves: list[Move] = []
    due: list[Link] = []
    ready = deque([*links, *(one for name in write.releases for one in run.unblock(name))])
    while ready:
        link = after = ready.popleft()
        if link.state == "PENDING":
            after = transitions.release(link, at)
        elif link.needs:
            after = transitions.enqueue(replace(link, asked_at=link.asked_at or at.now), at, not_before=link.due_at)
        elif link.state == "WAITING":
            after = transitions.enqueue(link, at)
        if after.state == "SUCCESS" or after.is_bypassed:
            ready += run.unblock(after.name)
        elif after.state == "QUEUED" and is_checking and after.revisit is None:
            after = replace(transitions.move_to(after, "WAITING"), needs=CHECKS)
        elif transitions.is_due(after, at.now):
            if len(due) < MAX_MESSAGES:
                due.append(after)
            else:
                after = transitions.schedule_send(after, at.now)
        run.save_link(link, after)
        moves.append((link, after))
    return moves, due

"""What every change to a run does: release links, save them, and make the run's next revision."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from celery_ckpt.model import transitions
from celery_ckpt.model.commands import INLINE_LIMIT, Change, Plan
from celery_ckpt.model.graph import sources_of
from celery_ckpt.model.records import Event, Link, ValueKey
from celery_ckpt.model.transitions import Moment, Move
from celery_ckpt.store import queries, revisits
from celery_ckpt.store.backend import RunView, batches

# Of a wide fan-out, the caller publishes this many, and sweepers share the rest.
MAX_MESSAGES = 100


def save_revision(
    run: RunView,
    moves: Sequence[Move],
    at: Moment,
    event: Event,
    token: str | None = None,
    interrupted: bool = False,
    **fields: Any,
) -> Change:
    record = replace(run.record, **fields)
    moves = transitions.merge_moves(
        revisits.add_revisits(run, moves, at, interrupted=interrupted and not record.halted)
    )
    due: list[Link] = []
    for before, after in moves:
        if after is not None and transitions.is_due(after, at.now):
            if len(due) < MAX_MESSAGES:
                due.append(after)
            else:
                after = transitions.schedule_send(after, at.now)
        if before is not None:
            run.save_link(before, after)
    known = len(run.record.notices)
    run.save_run(transitions.next_revision(record, moves, at))
    event = replace(event, at=at.now)
    run.log(event, token)
    return replace(change_of(run, due, at.now), notices=run.record.notices[known:], event=event)


def change_of(run: RunView, candidates: Iterable[Link], now: float) -> Change:
    due = islice((link for link in candidates if transitions.is_due(link, now)), MAX_MESSAGES)
    return Change(
        run.record, () if run.record.halted else tuple(queries.outbox_message(run, link, now) for link in due)
    )


def add_plan(run: RunView, plan: Plan, at: Moment) -> list[Move]:
    run.add_links(plan.links)
    run.add_values({(name, "call"): call for name, call in plan.calls.items()})
    return [*((None, link) for link in plan.links), *release_ready(run, plan.links, at)]


def release_ready(run: RunView, links: Iterable[Link], at: Moment) -> list[Move]:
    first = [(link, transitions.release(link, at)) for link in links if link.state == "PENDING" and not link.blockers]
    return [*first, *release_successors(run, [after for _, after in first if after.state == "SUCCESS"], at)]


def release_successors(run: RunView, committed: list[Link], at: Moment) -> list[Move]:
    """Release what waited for these links. A join that is released commits, and releases more."""
    moves: list[Move] = []
    while committed:
        for ready in run.unblock(committed.pop().plan.successors):
            after = transitions.release(ready, at)
            moves.append((ready, after))
            if after.state == "SUCCESS":
                committed.append(after)
    return moves


def drop_used_results(run: RunView, reader: Link) -> tuple[bytes, ...]:
    """For a link whose commit has been saved. Returns the dropped values that are small, as a blob's header is."""
    used: dict[tuple[str, ...], bool] = {}
    keys: list[ValueKey] = []
    pending = {notice.subject for notice in run.record.notices}
    for source in _sources(run, reader):
        if (
            source.result.transient
            and source.state == "SUCCESS"
            and not source.result.dropped
            and source.name not in pending
        ):
            if source.plan.successors not in used:
                used[source.plan.successors] = _are_done(run, source.plan.successors, pending)
            if used[source.plan.successors]:
                run.save_link(source, replace(source, result=replace(source.result, dropped=True)))
                keys.append((source.name, "result"))
    small = tuple(filter(None, run.values(keys, INLINE_LIMIT).values()))
    run.drop_values(keys)
    return small


def _sources(run: RunView, reader: Link) -> list[Link]:
    found, level = [], run.links(reader.plan.after)
    while level:
        found += level
        level = run.links([name for link in level for name in sources_of(link) if link.name != reader.plan.parent])
    return found


def _are_done(run: RunView, names: Collection[str], pending: set[str]) -> bool:
    # The last first: in a wide group those commit last, so most commits read one batch.
    for some in batches(reversed(list(names))):
        for link in run.links(some):
            # One with a fingerprint or a time to live may be visited again, and then needs its arguments.
            if link.state != "SUCCESS" or link.result.fingerprint or link.result.renewable or link.name in pending:
                return False
            if link.plan.kind == "join" and not _are_done(run, link.plan.successors, pending):
                return False
    return bool(names)

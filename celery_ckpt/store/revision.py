"""Does what every change to a run has in common: release links, save them, and make the next revision."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice

from celery_ckpt.model import transitions
from celery_ckpt.model.commands import INLINE_LIMIT, Change, Plan
from celery_ckpt.model.graph import sources_of
from celery_ckpt.model.records import Event, Link, RunRecord, ValueKey
from celery_ckpt.model.transitions import Moment, Move
from celery_ckpt.store import queries, revisits
from celery_ckpt.store.backend import batches
from celery_ckpt.store.view import RunView

# Of a wide fan-out, the caller publishes this many, and sweepers share the rest.
MAX_MESSAGES = 100


def save_revision(
    run: RunView,
    moves: Sequence[Move],
    at: Moment,
    event: Event,
    *,
    record: RunRecord | None = None,
    token: str | None = None,
    interrupted: bool = False,
) -> Change:
    """Save the moved links, the run's next revision and its event. Return what the caller must publish.

    `record` is the run with the caller's own changes. `token` is that of an attempt which the event ends. `interrupted`
    says that the run goes on after a break, so that its inputs are checked first.
    """
    record = record or run.record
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
    """Return the run as it is, with a message for each of these links that is due."""
    due = islice((link for link in candidates if transitions.is_due(link, now)), MAX_MESSAGES)
    return Change(
        run.record, () if run.record.halted else tuple(queries.outbox_message(run, link, now) for link in due)
    )


def add_plan(run: RunView, plan: Plan, at: Moment) -> list[Move]:
    """Store a plan's links and arguments, and release the links that wait for nothing."""
    run.add_links(plan.links)
    run.add_values({(name, "call"): call for name, call in plan.calls.items()})
    return [*((None, link) for link in plan.links), *release_ready(run, plan.links, at)]


def release_ready(run: RunView, links: Iterable[Link], at: Moment) -> list[Move]:
    """Release the pending links that have no blockers, and what any join among them releases."""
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
    """Drop the `ckpt_keep_result=False` results that a committed link was the last to need.

    Return the dropped values that are small, as a blob's header is, so that the caller can delete the blobs.
    """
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

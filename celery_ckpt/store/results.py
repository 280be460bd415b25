"""Finds the `ckpt_keep_result=False` results that no link needs any more."""

from collections.abc import Collection
from dataclasses import replace

from celery_ckpt.model.commands import INLINE_LIMIT
from celery_ckpt.model.graph import sources_of
from celery_ckpt.model.records import Link, ValueKey
from celery_ckpt.model.writes import RunWrite
from celery_ckpt.store.backend import batches
from celery_ckpt.store.view import RunView


def find_used_results(run: RunView, reader: str) -> tuple[RunWrite, list[bytes]]:
    """Return the write that drops the results which a committed link was the last to need.

    Also return those of them that are small, as a blob's header is, so that the caller can delete the blobs.
    """
    used: dict[tuple[str, ...], bool] = {}
    moves = []
    pending = {notice.subject for notice in run.record.notices if notice.kind != "used results"}
    for source in (source for link in run.links([reader]) for source in _sources(run, link)):
        is_kept = source.state != "SUCCESS" or source.result.dropped or source.name in pending
        if source.result.transient and not is_kept:
            if source.plan.successors not in used:
                used[source.plan.successors] = _are_done(run, source.plan.successors, pending)
            if used[source.plan.successors]:
                moves.append((source, replace(source, result=replace(source.result, dropped=True))))
    keys: list[ValueKey] = [(source.name, "result") for source, _ in moves]
    # Only a rewind or a replan can make another link need them.
    expect = {"plan_version": run.record.plan_version}
    write = RunWrite(
        run_id=run.record.id, expect=expect, moves=tuple(moves), values=dict.fromkeys(keys), frees_room=True
    )
    return write, list(filter(None, run.values(keys, INLINE_LIMIT).values()))


def _sources(run: RunView, reader: Link) -> list[Link]:
    found: dict[str, Link] = {}
    level = run.links(reader.plan.after)
    while level:
        found |= {link.name: link for link in level}
        level = run.links([name for link in level for name in sources_of(link) if link.name != reader.plan.parent])
    return list(found.values())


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

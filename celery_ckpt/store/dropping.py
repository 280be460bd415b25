"""Drops the results of `ckpt_keep_result=False`, once no link will ask for them."""

from collections.abc import Collection

from celery_ckpt.model.commands import INLINE_LIMIT
from celery_ckpt.model.copying import replace
from celery_ckpt.model.graph import sources_of
from celery_ckpt.model.records import Link
from celery_ckpt.store.backend import RunView, ValueKey
from celery_ckpt.store.batches import batches


def drop_used_results(run: RunView, reader: Link) -> tuple[bytes, ...]:
    """For a link whose commit has been saved. Returns the dropped values that are small, as a blob's header is."""
    used: dict[tuple[str, ...], bool] = {}
    keys: list[ValueKey] = []
    owed = {notice.subject for notice in run.record.notices}
    for source in _sources(run, reader):
        if source.transient and source.state == "SUCCESS" and not source.dropped and source.name not in owed:
            if source.successors not in used:
                used[source.successors] = _are_done(run, source.successors, owed)
            if used[source.successors]:
                run.save_link(source, replace(source, dropped=True))
                keys.append((source.name, "result"))
    small = tuple(filter(None, run.values(keys, INLINE_LIMIT).values()))
    run.drop_values(keys)
    return small


def _sources(run: RunView, reader: Link) -> list[Link]:
    found, level = [], run.links(reader.after)
    while level:
        found += level
        level = run.links([name for link in level for name in sources_of(link) if link.name != reader.parent])
    return found


def _are_done(run: RunView, names: Collection[str], owed: set[str]) -> bool:
    # The last first: in a wide group those commit last, so most commits read one batch.
    for some in batches(reversed(list(names))):
        for link in run.links(some):
            # One with a fingerprint or a time to live may be visited again, and then needs its arguments.
            if link.state != "SUCCESS" or link.fingerprint or link.renewable or link.name in owed:
                return False
            if link.kind == "join" and not _are_done(run, link.successors, owed):
                return False
    return bool(names)

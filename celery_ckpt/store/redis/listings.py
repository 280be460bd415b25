"""Finds in Redis's indexes the runs that match a search, and the links that have stopped."""

import json
import math
from collections.abc import Collection, Iterator

from celery_ckpt.model.commands import Search
from celery_ckpt.model.records import Listing
from celery_ckpt.model.states import RunState
from celery_ckpt.store.backend import Stop, StoppedLink
from celery_ckpt.store.redis.layout import Keys
from celery_ckpt.store.redis.server import Server

# A script holds up the server while it reads a page.
MAX_PAGE = 1000


def indexed_ids(server: Server, keys: Keys, listing: Listing | None, search: Search, page: int) -> Iterator[str]:
    """Yield in order the ids of the runs that match a search, as far as the indexes can tell."""
    indexes = [keys.runs(listing), *map(keys.term, search.terms)]
    since = -math.inf if search.created_since is None else search.created_since
    until = math.inf if search.created_by is None else search.created_by
    if search.changed_since is None:
        start, end = (since, until) if search.oldest_first else (until, since)
        found = _scan(server, [_smallest(server, indexes), *indexes], start, end, page, upwards=search.oldest_first)
    else:
        # Upwards, which is the way that a run moves if it changes meanwhile.
        changed = _scan(server, [keys.changes, *indexes], search.changed_since, math.inf, MAX_PAGE, upwards=True)
        found = iter(sorted((one for one in changed if since <= one[0] <= until), reverse=not search.oldest_first))
    return (run_id for _, run_id in found if run_id.startswith(search.prefix))


def stopped_links(
    server: Server, keys: Keys, stop: Stop, states: Collection[RunState], limit: int | None
) -> list[StoppedLink]:
    """Return the latest links that have stopped in this way, in runs that are in these states."""
    indexes, wanted = [keys.timer(stop), *map(keys.runs, states)], limit or 0
    # From the top each time, since ranks shift under writes.
    while True:
        size, picked = server.run("stopped", indexes, [wanted - 1, *states])
        found = json.loads(picked)
        if limit is None or size < wanted or len(found) >= limit:
            return [StoppedLink(run, link, float(at), state) for run, link, at, state in found[:limit]]
        wanted *= 4


def _smallest(server: Server, indexes: list[str]) -> str:
    with server.client() as client:
        return min(indexes, key=client.zcard) if indexes[1:] else indexes[0]


def _scan(
    server: Server, indexes: list[str], start: float, end: float, page: int, *, upwards: bool
) -> Iterator[tuple[float, str]]:
    """Yield the age and the id of each run that has a score in this range of the first index, and is in the others."""
    command = "ZRANGEBYSCORE" if upwards else "ZREVRANGEBYSCORE"
    seen: set[bytes] = set()
    while True:
        size, last, *found = server.run("find", indexes, [command, repr(start), repr(end), page])
        yield from ((float(created_at), run_id.decode()) for run_id, created_at in found if run_id not in seen)
        if size < page:
            return
        # The next page begins at the same score, since others may share it. Ranks would shift under writes.
        seen.update(run_id for run_id, _ in found)
        start, page = float(last), 2 * page if float(last) == start else min(2 * page, MAX_PAGE)

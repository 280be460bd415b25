"""Reads what spans several links, such as the results that a link receives through joins and replacements."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial

from celery_ckpt.model.commands import INLINE_LIMIT, Inputs, OutboxMessage, Result
from celery_ckpt.model.graph import JOIN_PREFIX, sources_of, tasks_of
from celery_ckpt.model.records import Link, LinkPlan, Membership, Snapshot, ValueKind
from celery_ckpt.store.view import RunView

_CALLS: tuple[ValueKind, ...] = ("retry", "retry keywords", "call")  # a link runs with the first that it has
_SMALLEST_VALUE = 64
_OUTLINE_FROM = 30
_UNREAD_PLAN = LinkPlan(task="")


def snapshot_of(run: RunView, links: Sequence[Link]) -> Snapshot:
    """Return a snapshot with these links, and the boundaries that they doubt or wait at."""
    keys = {(link.name, name) for link in links for name in (link.doubt, link.awaits) if name}
    return Snapshot(run.record, tuple(links), run.now(), run.boundaries(keys))


def read_results(run: RunView, names: tuple[str, ...], limit: int | None) -> tuple[Result, ...] | None:
    """Return the links' results, or None if they come to more than `limit` bytes. A missing one is empty."""
    stored: dict[str, bytes] = {}
    indirect: dict[str, Link] = {}
    wanted = list(names)
    while wanted:
        if limit is not None and len(wanted) + len(indirect) > limit // _SMALLEST_VALUE:
            return None
        for (name, _), data in run.values([(name, "result") for name in wanted], limit).items():
            if data is None:
                return None
            stored[name] = data
        found = run.links([name for name in wanted if name not in stored])
        indirect.update((link.name, link) for link in found)
        wanted = [name for link in found for name in sources_of(link)]
    if limit is not None and sum(map(len, stored.values())) > limit:
        return None
    gathered: dict[str, Result] = dict(stored)
    for link in reversed(indirect.values()):
        parts = tuple(gathered.get(name, b"") for name in sources_of(link))
        gathered[link.name] = parts if link.plan.kind == "join" else parts[0] if parts else b""
    return tuple(gathered.get(name, b"") for name in names)


def read_inputs(run: RunView, links: Sequence[Link], limit: int | None) -> Iterator[Inputs | None]:
    """Yield each link's arguments and the results before them, or None if they come to more than `limit` bytes.

    The members of a group take no more reads than one of them does.
    """
    own = run.values([(link.name, kind) for link in links for kind in _CALLS], limit)
    results = cache(partial(read_results, run, limit=limit))
    for link in links:
        kind: ValueKind = next((kind for kind in _CALLS if (link.name, kind) in own), "call")
        call = own.get((link.name, kind), b"")
        before = () if call is None or link.plan.immutable or kind == "retry" else results(link.plan.after)
        if call is None or before is None or (limit is not None and len(call) + _size_of(before) > limit):
            yield None
        else:
            yield Inputs(call, before)


def _size_of(result: Result) -> int:
    return len(result) if isinstance(result, bytes) else sum(map(_size_of, result))


def find_next_link(run: RunView, link: Link) -> tuple[Link, bytes] | None:
    """Return the one link that waits for this one alone, with its arguments if they are small, for fusing."""
    if len(link.plan.successors) == 1 and link.plan.successors[0][0] != JOIN_PREFIX:
        for following in run.links(link.plan.successors):
            call = run.values([(following.name, "call")], INLINE_LIMIT).get((following.name, "call"))
            if call and following.state == "PENDING" and len(following.plan.after) == 1:
                return following, call
    return None


def has_tasks_after(run: RunView, names: Collection[str]) -> bool:
    """Return whether a link with a task comes after any of these."""
    while names:
        names = [name for link in run.links(names) for name in link.plan.successors]
        if any(name[0] != JOIN_PREFIX for name in names):
            return True
    return False


def precedes(run: RunView, name: str, link: Link) -> bool:
    """Return whether the link waited for the named one, which has then committed whatever the timing."""
    visited: set[str] = set()
    level = set(link.plan.after)
    while level and name not in level:
        visited |= level
        found = run.links(level)
        # A replacement ends after its own link, so one that this link is part of does not come before it.
        replacements = (one.replaced_by for one in found if one.replaced_by and not _within(run, link, one.name))
        level = {*(earlier for one in found for earlier in one.plan.after), *replacements} - visited
    return bool(level) and not _within(run, link, name)


def _within(run: RunView, link: Link, name: str) -> bool:
    while link.plan.parent not in (None, name):
        [link] = run.links([link.plan.parent or ""])
    return link.plan.parent == name


def rest_of_member(run: RunView, link: Link, member: Membership) -> list[Link]:
    """Return the links of a member that come after one of its links."""
    found: dict[str, Link] = {}
    level = [link]
    while names := {name for one in level for name in one.plan.successors} - found.keys():
        level = [one for one in run.links(names) if member in one.plan.groups]
        found |= {one.name: one for one in level}
    return list(found.values())


def links_of_member(run: RunView, last: str) -> list[Link]:
    """Return the links of the member that ends in the named one, with those of its replacements."""
    found: dict[str, Link] = {}
    names = {last}
    while names:
        level = [link for link in run.links(names) if any(one.last == last for one in link.plan.groups)]
        found |= {link.name: link for link in level}
        names = {name for link in level for name in (*link.plan.after, link.replaced_by) if name} - found.keys()
    return list(found.values())[::-1]


def outbox_messages(run: RunView, links: Sequence[Link], now: float) -> tuple[OutboxMessage, ...]:
    """Gather what is needed to publish queued links."""
    return tuple(
        OutboxMessage.of(run.record, link, inputs, run.task_id(link.plan.after[-1]) if link.plan.after else None, now)
        for link, inputs in zip(links, read_inputs(run, links, INLINE_LIMIT), strict=True)
    )


def read_outline(run: RunView) -> tuple[Link, ...]:
    """Return the links from the first unfinished one on, after stand-ins for the others.

    The answer is empty where the caller must read every link.
    """
    tally = run.record.tally
    if (
        tally["SUCCESS"] < _OUTLINE_FROM
        or tally["IGNORED"]
        or run.record.reshaped
        or run.record.watched
        or run.record.plan_version
    ):
        return ()
    names = run.names()
    if any("/" in name for name in names):  # as a replacement's have, which are not in reading order
        return ()
    unfinished = sum(tally.values()) - tally["SUCCESS"]
    found: list[Link] = []
    while names and sum(link.state != "SUCCESS" for link in tasks_of(found)) < unfinished:
        more = unfinished + len(found)
        names, found = names[:-more], run.links(names[-more:]) + found
    committed = (Link(name=name, plan=_UNREAD_PLAN, state="SUCCESS") for name in names if name[0] != JOIN_PREFIX)
    return (*committed, *found)

"""Treats a plan's links as a directed graph."""

import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from celery_ckpt.model.commands import Plan
from celery_ckpt.model.names import KEY_NAMESPACE
from celery_ckpt.model.records import Link, Snapshot

JOIN_PREFIX = "#"


def connect_links(links: Sequence[Link]) -> tuple[Link, ...]:
    """Fill in what follows from each link's `after`. A name from outside these links counts as committed."""
    successors: dict[str, list[str]] = {link.name: [] for link in links}
    for link in links:
        for name in link.plan.after:
            successors.get(name, []).append(link.name)
    return tuple(
        replace(
            with_successors(link, successors[link.name]), blockers=sum(name in successors for name in link.plan.after)
        )
        for link in links
    )


def with_successors(link: Link, successors: Sequence[str]) -> Link:
    """Return the link with other links waiting for it."""
    return replace(link, plan=replace(link.plan, successors=tuple(successors)))


def splice_replacements(links: Sequence[Link]) -> tuple[Link, ...]:
    """Return a run's links in reading order, with each replacement between its link and what came next."""
    replaced = {link.name: link.replaced_by for link in links if link.replaced_by}
    if not replaced:
        return tuple(links)
    for name in reversed(replaced):
        replaced[name] = replaced.get(replaced[name], replaced[name])
    children = defaultdict(list)
    for link in links:
        after = tuple(name if name == link.plan.parent else replaced.get(name, name) for name in link.plan.after)
        children[link.plan.parent].append(replace(link, plan=replace(link.plan, after=after)))
    ordered, pending = [], children[None][::-1]
    while pending:
        ordered.append(pending.pop())
        pending += children[ordered[-1].name][::-1]
    return tuple(ordered)


def downstream_of(links: Sequence[Link], *starts: str) -> list[Link]:
    """Return the named links and every link that depends on one, in reading order."""
    first = set(starts)
    reached: dict[str, Link] = {}
    for link in links:
        if link.name in first or any(name in reached for name in link.plan.after):
            reached[link.name] = link
    return list(reached.values())


def sources_of(link: Link) -> tuple[str, ...]:
    """Return the links whose results stand for this one's: a join's members, or the end of a replacement."""
    return (link.replaced_by,) if link.replaced_by else members_of(link)


def members_of(link: Link) -> tuple[str, ...]:
    """Return the links whose results a join lists."""
    return link.plan.after if link.plan.kind == "join" and not link.plan.immutable else ()


def join_of(link: Link) -> str | None:
    """Return the join of the group in which a link gives a member's result, if it does."""
    return next((name for name in link.plan.successors if name[0] == JOIN_PREFIX), None)


def group_id(run_id: str, join: str) -> str:
    """Return the id by which Celery's users know the group that a join ends."""
    return str(uuid.uuid5(KEY_NAMESPACE, f"{run_id}/{join}"))


def tasks_of(links: Sequence[Link]) -> list[Link]:
    """Return the links that have a task, leaving out joins."""
    return [link for link in links if link.plan.kind != "join"]


def counted_links(snapshot: Snapshot) -> list[Link]:
    """Return the links that a run's state follows from: during an undo, only those that reverse others."""
    if snapshot.run.undo is not None:
        return [link for link in snapshot.links if link.plan.undoes is not None]
    return [link for link in snapshot.links if not (link.is_tolerated or link.is_bypassed)]


def has_started(link: Link) -> bool:
    """Return whether a link has started since it was last rewound."""
    return link.plan.kind != "join" and (
        link.started_at is not None or link.committed or link.is_sent_plain or bool(link.doubt)
    )


def predecessors(link: Link, links: Mapping[str, Link]) -> list[object]:
    """Return what a link comes after, with each join as the list of its members, since joins' names can shift."""
    return [predecessors(links[name], links) if links[name].plan.kind == "join" else name for name in link.plan.after]


def merge_plan(old: Sequence[Link], plan: Plan) -> list[Link]:
    """Return a new plan's links, with the progress of those that have started. The caller releases the others."""
    before = {link.name: link for link in old}
    links = {new.name: _keep_progress(before.get(new.name), new, plan) for new in plan.links}
    links |= {link.name: link for link in old if link.plan.parent is not None}
    for link in list(links.values()):
        if link.replaced_by:
            links[link.replaced_by] = with_successors(links[link.replaced_by], links[link.name].plan.successors)

    return [
        replace(link, blockers=sum(not last_of(links, name).committed for name in link.plan.after))
        if link.state == "PENDING" and link.plan.parent is None
        else link
        for link in links.values()
    ]


def last_of(links: Mapping[str, Link], name: str) -> Link:
    """Return the link whose commit releases what comes after the named one: itself, or the end of its replacement."""
    while replacement := links[name].replaced_by:
        name = replacement
    return links[name]


def _keep_progress(old: Link | None, new: Link, plan: Plan) -> Link:
    if old is None:
        return new
    if has_started(old) or old.name in plan.unchanged or (old.plan.kind, old.plan.after) == ("join", new.plan.after):
        return replace(old, plan=new.plan)
    # Its epoch goes on, so that a message from the old plan cannot claim it.
    return replace(new, epoch=old.epoch, attempts=old.attempts, spent=old.is_spent, begun=old.begun, extra=old.extra)

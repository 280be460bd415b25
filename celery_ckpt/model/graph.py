"""A plan's links as a directed graph."""

from collections import defaultdict
from collections.abc import Sequence

from celery_ckpt.model.copying import replace
from celery_ckpt.model.records import Link

JOIN_PREFIX = "#"


def connect_links(links: Sequence[Link]) -> tuple[Link, ...]:
    """Fill in what follows from each link's `after`. A name from outside these links counts as committed."""
    successors: dict[str, list[str]] = {link.name: [] for link in links}
    for link in links:
        for name in link.after:
            successors.get(name, []).append(link.name)
    return tuple(
        replace(link, successors=tuple(successors[link.name]), blockers=sum(name in successors for name in link.after))
        for link in links
    )


def splice_replacements(links: Sequence[Link]) -> tuple[Link, ...]:
    """A run's links as they now follow each other: each replacement after its link, and before what came next."""
    replaced = {link.name: link.replaced_by for link in links if link.replaced_by}
    if not replaced:
        return tuple(links)
    for name in reversed(replaced):
        replaced[name] = replaced.get(replaced[name], replaced[name])
    children = defaultdict(list)
    for link in links:
        after = tuple(name if name == link.parent else replaced.get(name, name) for name in link.after)
        children[link.parent].append(replace(link, after=after))
    ordered, pending = [], children[None][::-1]
    while pending:
        ordered.append(pending.pop())
        pending += children[ordered[-1].name][::-1]
    return tuple(ordered)


def downstream_of(links: Sequence[Link], start: str) -> list[Link]:
    """The link named `start`, then every link that depends on it."""
    reached: dict[str, Link] = {}
    for link in links:
        if link.name == start or any(name in reached for name in link.after):
            reached[link.name] = link
    return list(reached.values())


def sources_of(link: Link) -> tuple[str, ...]:
    """The links whose results stand for its own."""
    if link.replaced_by:
        return (link.replaced_by,)
    return link.after if link.kind == "join" and not link.immutable else ()


def tasks_of(links: Sequence[Link]) -> list[Link]:
    return [link for link in links if link.kind != "join"]

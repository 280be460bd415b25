"""A plan's links as a directed graph."""

from collections.abc import Sequence
from dataclasses import replace

from celery_ckpt.model.records import Link


def wired(links: Sequence[Link]) -> tuple[Link, ...]:
    """Fill in what follows from each link's `after`."""
    successors: dict[str, list[str]] = {}
    for link in links:
        for name in link.after:
            successors[name].append(link.name)
        successors[link.name] = []
    return tuple(replace(link, successors=tuple(successors[link.name]), blockers=len(link.after)) for link in links)


def from_here_on(links: Sequence[Link], start: str) -> list[Link]:
    """The link named `start`, then every link that depends on it."""
    reached: dict[str, Link] = {}
    for link in links:
        if link.name == start or any(name in reached for name in link.after):
            reached[link.name] = link
    return list(reached.values())

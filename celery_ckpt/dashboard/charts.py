"""Lays out a run's graph and its timeline. Neither grows with the run: what is too many to draw is counted."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby

from celery_ckpt.ops.details import RunDetails
from celery_ckpt.ops.text import by_urgency, format_duration, printable
from celery_ckpt.ops.views import LinkStatus

WIDTH, HEIGHT, _ACROSS, _DOWN = 140, 44, 172, 56
_MAX_ROWS, _MAX_STAGES, _MAX_BARS = 8, 40, 40
_ENDS = {"committed": "SUCCESS", "replaced": "SUCCESS", "checked": "SUCCESS", "waiting": "WAITING", "parked": "PARKED"}
_PAUSES = ("handed over", "stopped", "requeued", "ignored")


@dataclass(frozen=True)
class Node:
    """A box in the graph, for one link or several."""

    x: int
    y: int
    label: str
    state: str
    reused: bool
    link: str | None  # None where it stands for several


@dataclass(frozen=True)
class Graph:
    """A run's boxes, and the arrows between them."""

    nodes: list[Node]
    edges: set[tuple[Node, Node]]
    width: int
    height: int


@dataclass(frozen=True)
class Bar:
    """One attempt on the timeline."""

    start: float  # in percent
    length: float
    state: str
    title: str


@dataclass(frozen=True)
class Timeline:
    """Each link's bars, and the time that the whole width stands for."""

    bars: dict[str, list[Bar]]
    length: str


def graph(run: RunDetails) -> Graph:
    """Lay out a run's links from left to right."""
    nodes: dict[str, Node] = {}
    for column, stage in enumerate(_stages(run)):
        for row, links in enumerate(_rows(stage)):
            first, alone = links[0], len(links) == 1
            label = printable(first.name) if alone else f"{len(links):,} links"
            label = label if len(label) <= 17 else f"{label[:8]}…{label[-8:]}"
            state = "TOLERATED" if all(link.tolerated for link in links) else first.state
            reused = all(map(run.has_reused, links))
            node = Node(column * _ACROSS, row * _DOWN, label, state, reused, first.name if alone else None)
            nodes.update(dict.fromkeys((link.name for link in links), node))
    # A join is not drawn: what follows it follows all that it joins.
    ends: dict[str, set[Node]] = {}
    edges: set[tuple[Node, Node]] = set()
    for name, after in run.after.items():
        before = {node for earlier in after for node in ends[earlier]}
        ends[name] = {nodes[name]} if name in nodes else before
        edges |= {(node, nodes[name]) for node in before if name in nodes and node.x < nodes[name].x}
    drawn = list(dict.fromkeys(nodes.values()))
    return Graph(
        drawn, edges, max((n.x for n in drawn), default=0) + WIDTH, max((n.y for n in drawn), default=0) + HEIGHT
    )


def _stages(run: RunDetails) -> list[list[LinkStatus]]:
    links, depth = {link.name: link for link in run.status.links}, dict[str, int]()
    by_depth = defaultdict(list)
    for name, after in run.after.items():
        depth[name] = max((depth[earlier] for earlier in after), default=0) + (name in links)
        if name in links:
            by_depth[depth[name]].append(links[name])
    stages = [by_depth[key] for key in sorted(by_depth)]
    if len(stages) > _MAX_STAGES:
        alike = groupby(stages, key=lambda stage: {link.state for link in stage})
        stages = [[link for stage in same for link in stage] for _, same in alike]
    if len(stages) > _MAX_STAGES:
        stages[_MAX_STAGES:] = [[link for stage in stages[_MAX_STAGES:] for link in stage]]
    return stages


def _rows(stage: list[LinkStatus]) -> list[list[LinkStatus]]:
    if len(stage) <= _MAX_ROWS:
        return [[link] for link in stage]
    return [list(same) for _, same in groupby(by_urgency(tuple(stage)), key=lambda link: link.state)]


def timeline(run: RunDetails, links: list[LinkStatus]) -> Timeline:
    """Lay out the attempts of these links over the run's lifetime."""
    origin = run.status.created_at
    seconds = max(
        ((run.now if run.status.state == "STARTED" else run.status.updated_at) - origin).total_seconds(), 0.001
    )
    bars: dict[str, list[Bar]] = {link.name: [] for link in links}
    began: dict[str, datetime] = {}

    def bar(name: str, end: datetime, state: str, what: str) -> None:
        start = began.pop(name)
        took = (end - start).total_seconds()
        length = max(0.6, 100 * took / seconds)
        left = min(100 * (start - origin).total_seconds() / seconds, 100 - length)
        bars[name].append(Bar(round(left, 2), round(length, 2), state, f"{what} after {format_duration(took)}"))

    for entry in run.history:
        if entry.link in bars and entry.attempt is not None:
            if entry.action in ("started", "checking"):
                began[entry.link] = entry.when
            elif entry.link in began:
                state = _ENDS.get(entry.action, "QUEUED" if entry.action in _PAUSES else "FAILURE")
                bar(entry.link, entry.when, state, f"attempt {entry.attempt}: {entry.action}")
    for link in links:  # whose last attempt began before the history that was read
        if link.started_at and not (bars[link.name] or link.name in began or link.skipped):
            began[link.name] = link.started_at
            if link.state != "STARTED":
                bar(link.name, link.finished_at or link.started_at, link.state, f"attempt {link.attempts}: ended")
    for name in list(began):
        bar(name, run.now, "STARTED", "still running")
    return Timeline({name: found[-_MAX_BARS:] for name, found in bars.items()}, format_duration(seconds))

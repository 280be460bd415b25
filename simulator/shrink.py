"""Makes a failing scenario as small as it can be while it still fails.

Hypothesis would shrink the random choices, and replay thousands of simulations. This removes the parts themselves, in
a hundred or so.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from simulator.scenario import Chain, Chord, FanOut, Group, Node, Scenario, Work


def shrink(scenario: Scenario, fails: Callable[[Scenario], Scenario | None], tries: int) -> Scenario:
    """Return the smallest scenario found in so many tries. `fails` returns one as it was played, if it still fails."""
    before = None
    while scenario != before:
        before = scenario
        for candidates in (_with_fewer_jobs, _with_fewer_faults, _with_fewer_events, _with_smaller_jobs):
            # After a success, go on from the same place: what came before it was needed a moment ago.
            position = 0
            while tries and position < len(found := list(candidates(scenario))):
                tries -= 1
                if smaller := fails(found[position]):
                    scenario = smaller
                else:
                    position += 1
    return scenario


def _with_fewer_jobs(scenario: Scenario) -> Iterator[Scenario]:
    for gone in scenario.jobs if len(scenario.jobs) > 1 else ():
        jobs = {run: job for run, job in scenario.jobs.items() if run != gone}
        yield replace(scenario, jobs=jobs, events=tuple(event for event in scenario.events if event.run != gone))


def _with_fewer_faults(scenario: Scenario) -> Iterator[Scenario]:
    for faults in _with_fewer(list(scenario.faults.items())):
        yield replace(scenario, faults=dict(faults))


def _with_fewer_events(scenario: Scenario) -> Iterator[Scenario]:
    for events in _with_fewer(list(scenario.events)):
        yield replace(scenario, events=tuple(events))


def _with_fewer(items: list) -> Iterator[list]:
    """Yield the list without all of it, without each half, each quarter, and so on down to each item."""
    size = len(items)
    while size:
        for start in reversed(range(0, len(items), size)):
            yield items[:start] + items[start + size :]
        size //= 2


def _with_smaller_jobs(scenario: Scenario) -> Iterator[Scenario]:
    for run, job in scenario.jobs.items():
        for canvas in _smaller(job.canvas):
            yield replace(scenario, jobs=scenario.jobs | {run: replace(job, canvas=canvas)})


def _smaller(node: Node) -> Iterator[Node]:
    """Yield the node with one thing less. What is left keeps its path."""
    match node:
        case Work():
            yield from (replace(node, body=body) for body in _without_one(node.body))
            if node.errback:
                yield replace(node, errback=False)
        case Chain() | Group():
            if len(node.parts) > 1:
                yield from (replace(node, parts=parts) for parts in _without_one(node.parts))
            for label, part in node.parts.items():
                yield from (replace(node, parts=node.parts | {label: smaller}) for smaller in _smaller(part))
            if isinstance(node, Chain) and node.fuse:
                yield replace(node, fuse=False)
        case Chord():
            yield from (replace(node, header=header) for header in _smaller(node.header))
            yield from (replace(node, body=body) for body in _smaller(node.body))
        case FanOut():
            yield from (replace(node, member=member) for member in _smaller(node.member))
            if node.checked:
                yield replace(node, checked=False)


def _without_one(parts: dict) -> Iterator[dict]:
    return ({name: part for name, part in parts.items() if name != gone} for gone in parts)

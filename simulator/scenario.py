"""Describes, as plain data, all that one simulation does: its canvases, events and faults.

Each task has a *path* that names its place in its canvas, such as `r1.2.b`: run `r1`, its second part, and that
group's member `b`. A part of a chain has a number, a member of a group a small letter, and an item of a list a capital.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Receiver = Literal["idempotent", "lookup", "bare", "block"]
# How many tasks under the limit "pair" may run at once, and the seconds between two starts under "rate".
PAIR, RATE_INTERVAL = 2, 1.0
# What the business of a reversal ends in.
BACK = " back"


@dataclass(frozen=True)
class Pay:
    """Pay once, in an effect or an atomic block. `fallback` is what the body does after an error."""

    receiver: Receiver
    fallback: Literal["when caught", "on retry", "by arguments", "give up"] | None = None


@dataclass(frozen=True)
class PayUnguarded:
    """Pay outside any boundary, in a task that parks after a crash."""


@dataclass(frozen=True)
class Compute:
    """Work for some seconds in a step."""

    seconds: float


@dataclass(frozen=True)
class Sleep:
    seconds: float


@dataclass(frozen=True)
class Wait:
    """Wait for an operator's signal, and go on without it after `timeout`."""

    timeout: float | None


@dataclass(frozen=True)
class Fail:
    """End the attempt in this way, the first few `times` that a body gets here."""

    how: Literal["raise", "retry", "ignore", "reject"]
    times: int


@dataclass(frozen=True)
class Loop:
    """Pay each item of a list that may change."""

    pay: Pay
    every: int


@dataclass(frozen=True)
class Send:
    """Send a run with no id of its own, which pays."""

    pay: Pay


Statement = Send | Pay | PayUnguarded | Compute | Sleep | Wait | Fail | Loop


@dataclass(frozen=True)
class Work:
    """One task, with the statements of its body by name. A `signed` one overrides `apply_async`."""

    body: dict[str, Statement]
    parks: bool = False
    errback: bool = False
    signed: bool = False
    limit: Literal["pair", "pair and tenant", "rate"] | None = None
    undo: bool | None = None  # True reverses its payments, and False says that they need no reversing
    tolerate: bool = False


@dataclass(frozen=True)
class RunOptions:
    exclusive: str | None = None
    if_busy: str | None = None
    undo_on_failure: bool = False
    deadline: float | None = None
    on_deadline: str | None = None


@dataclass(frozen=True)
class Chain:
    """One that has `run` options is a run of its own, whose id is its path."""

    parts: dict[str, Node]
    fuse: bool = False
    run: RunOptions | None = None


@dataclass(frozen=True)
class Group:
    parts: dict[str, Node]
    concurrency: int | None = None
    tolerate: bool | int | None = None


@dataclass(frozen=True)
class Chord:
    header: Group
    body: Work

    @property
    def parts(self) -> dict[str, Node]:
        return {"1": self.header, "2": self.body}


@dataclass(frozen=True)
class FanOut:
    """A task that reads a list (path `1`), and one that replaces itself (`2`) with a member for each item (`3.A`).

    A chord's body has the path `4`. `checked` gives the reader `ckpt_inputs`. For "added", the second task is in a
    group, and adds the members to that.
    """

    member: Node
    shape: Literal["group", "named", "chord", "chunks", "added"]
    checked: bool = False
    concurrency: int | None = None
    tolerate: bool | int | None = None


Node = Work | Chain | Group | Chord | FanOut


@dataclass(frozen=True)
class Within:
    """Send a run in a transaction that stays open for some seconds. The first tries end in these ways."""

    seconds: float
    failures: tuple[Literal["rollback", "savepoint"], ...] = ()


@dataclass(frozen=True)
class Job:
    """One run. If it is not `attended`, operators only send its signals. `overnight`, none answers before morning."""

    canvas: Chain
    tenant: str
    attended: bool
    at: float = 0.0  # when it is sent
    overnight: bool = False
    within: Within | None = None


class Event(NamedTuple):
    """Something that happens to a run at a set time. `pick` chooses the list, the item, the child or the link."""

    at: float
    kind: Literal["add", "remove", "correct", "revert", "reorder", "rewind", "cancel", "forget", "send again", "undo"]
    run: str
    pick: int
    to_child: bool = False  # it happens to one of the run's child runs


CHANGES = ("add", "remove", "correct", "revert", "reorder")


class Point(NamedTuple):
    """The nth time that a link, a background thread or an operator makes a call."""

    who: str
    call: str
    nth: int


class Fault(NamedTuple):
    """What goes wrong at a point: before the call has had its effect, or `after`."""

    kind: str
    after: bool
    seconds: float


@dataclass(frozen=True)
class Scenario:
    """Faults of its `kinds` are drawn as it plays, for a `rate` of the calls. Those in `faults` are sure to strike."""

    seed: int
    jobs: dict[str, Job]
    events: tuple[Event, ...] = ()
    faults: dict[Point, Fault] = field(default_factory=dict)
    rate: float = 0.0
    kinds: tuple[str, ...] = ()
    focus: tuple[str, ...] = ()  # calls that start so fail three times as often
    workers: int = 2
    concurrency: int = 2
    lease: float = 8.0
    settle: float = 5.0
    faults_end_at: float = 60.0
    answers_by_link: bool = False  # waits have no subject, so only its link tells one from another
    keeps_order: bool = True  # or the broker hands out its messages at random

    @property
    def longest_fault(self) -> float:
        return 4 * self.lease

    @property
    def morning(self) -> float:
        """A time by which the runs have been left to themselves for a while, with no fault."""
        return self.faults_end_at + self.longest_fault + 20

    @property
    def is_night(self) -> bool:
        """Whether its runs come from `nights.py`, and are judged by the invariants for those."""
        return any(job.canvas.run for job in self.jobs.values())


TOTAL = Work({})


def lineage(scenario: Scenario, path: str) -> list[tuple[str, Node]]:
    """Return the nodes from a run's canvas down to a path, each with its own. A fan-out stands for its two tasks."""
    run, *labels = path.split(".")
    found: list[tuple[str, Node]] = [(run, scenario.jobs[run].canvas)]
    while labels:
        (at, node), label = found[-1], labels.pop(0)
        if isinstance(node, Chain | Group | Chord):
            found.append((f"{at}.{label}", node.parts[label]))
        elif label == "3":
            found.append((f"{at}.3.{labels.pop(0)}", node.member))
        elif label == "4":
            found.append((f"{at}.4", TOTAL))
    return found


def node_at(scenario: Scenario, path: str) -> Node:
    return lineage(scenario, path)[-1][1]


def list_name(path: str) -> str:
    """Return the name of the list that a fan-out or a loop reads. All the members of an outer fan-out share it."""
    return ".".join("*" if label.isupper() else label for label in path.split("."))


def list_names(node: Node, path: str) -> Iterator[str]:
    """Yield the name of each list in a canvas."""
    if isinstance(node, Chain | Group | Chord):
        for label, part in node.parts.items():
            yield from list_names(part, f"{path}.{label}")
    elif isinstance(node, FanOut):
        yield path
        yield from list_names(node.member, f"{path}.3.*")
    elif any(isinstance(statement, Loop) for statement in node.body.values()):
        yield path


def letter(item: str) -> str:
    """Return the business that an item stands for. `B'` is `B` with a corrected account."""
    return item[0]


def is_under(name: str, path: str) -> bool:
    """Return whether a path, or a piece of business such as `r1.2:pay1`, lies at or below another path."""
    return name == path or name.startswith((f"{path}.", f"{path}:"))

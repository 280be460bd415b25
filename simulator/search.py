"""Plays one seed after another, in as many processes as asked, until enough faults have struck or one fails."""

import gc
import math
import multiprocessing
import os
import signal
import tempfile
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import count
from multiprocessing.util import Finalize
from typing import NamedTuple

from simulator import patches, report
from simulator.bugs import BUGS
from simulator.generate import generate
from simulator.history import History
from simulator.model import judge
from simulator.model.evidence import Evidence
from simulator.scenario import BACK, Scenario
from simulator.shrink import shrink
from simulator.simulation import simulate
from simulator.stores import STORES, SimulatedStore

SHRINK_TRIES = 300
_WORK = {
    "started": "bodies",
    "paid": "payments",
    "errback": "errbacks",
    "ordered": "commits",
    "rolled back": "rollbacks",
}
_store: SimulatedStore


class Played(NamedTuple):
    """What one seed gave. `seen` counts its faults, commands and parks by kind."""

    seed: int
    runs: int
    faults: int
    seen: Counter[tuple[str, str]]
    digest: str  # of its whole history
    violated: str | None
    lines: list[str]


@dataclass
class Totals:
    simulations: int = 0
    runs: int = 0
    faults: int = 0
    violations: int = 0
    seen: Counter[tuple[str, str]] = field(default_factory=Counter)
    digest: str = ""

    def add(self, played: Played) -> None:
        self.simulations += 1
        self.runs += played.runs
        self.faults += played.faults
        self.violations += played.violated is not None
        self.seen += played.seen
        self.digest = sha256((self.digest + played.digest).encode()).hexdigest()[:16]


@contextmanager
def processes(store: str, bug: str | None, jobs: int) -> Iterator[ProcessPoolExecutor]:
    """Start processes that each have a store of their own."""
    # The order of a set of strings decides the order of some writes.
    os.environ["PYTHONHASHSEED"] = "0"
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _prepare, (store, bug))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def search(pool: ProcessPoolExecutor, first: int, jobs: int, *, with_lines: bool) -> Iterator[Played]:
    """Yield each seed's result, in order, for as long as the caller wants more."""
    ahead: deque = deque()
    for seed in count(first):
        ahead.append(pool.submit(play, seed, with_lines))
        if len(ahead) > 2 * (jobs - 1):
            yield ahead.popleft().result()


def play(seed: int, with_lines: bool) -> Played:
    scenario, history = simulate(generate(seed), _store)
    seen = _count(history)
    is_excused = Evidence(scenario, history).is_excused
    lost_at = min((one.at for one in history.entries if one.kind == "went back"), default=math.inf)
    paid = [one for one in history.entries if one.kind == "paid"]
    seen["work", "excused payments"] = sum(
        one.at > lost_at if scenario.is_night else is_excused(one.about) for one in paid
    )
    seen["work", "reversals"] = sum(one.about.endswith(BACK) for one in paid)
    seen["faults in", "nights"] = scenario.is_night * sum(one.kind == "fault" for one in history.entries)
    violations = judge(scenario, history)
    return Played(
        seed=seed,
        runs=len(scenario.jobs),
        faults=sum(number for (what, _), number in seen.items() if what == "faults"),
        seen=seen,
        digest=sha256(repr((history.entries, sorted(history.runs.items()))).encode()).hexdigest(),
        violated=violations[0].invariant if violations else None,
        lines=[*map(report.line, history.entries)] if with_lines else [],
    )


def explain(seed: int, tries: int) -> str:
    """Shrink a seed's failing scenario, and describe what is left."""
    scenario, history = simulate(generate(seed), _store)
    invariant, histories = judge(scenario, history)[0].invariant, [history]

    def fails(candidate: Scenario) -> Scenario | None:
        played, history = simulate(candidate, _store)
        if not any(violation.invariant == invariant for violation in judge(played, history)):
            return None
        histories[0] = history
        return played

    smallest = shrink(scenario, fails, tries)
    violation = next(one for one in judge(smallest, histories[0]) if one.invariant == invariant)
    heading = f"Shrunk from {len(scenario.faults)} faults to {len(smallest.faults)}:"
    return f"{heading}\n\n{report.describe(smallest, histories[0], violation)}"


def stop_on_signals() -> None:
    """Treat a kill or a closed terminal as Ctrl-C, so that the servers are stopped."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


def _count(history: History) -> Counter[tuple[str, str]]:
    seen: Counter[tuple[str, str]] = Counter(("runs", run.state) for run in history.runs.values())
    for entry in history.entries:
        if entry.kind == "fault":
            seen["faults", entry.facts["fault"].kind] += 1
            seen["faults in", "links" if entry.facts["link"] else _kind_of(entry.who)] += 1
        elif entry.kind == "list changed":
            seen["faults", entry.kind] += 1
        elif entry.kind == "command":
            answer = entry.facts.get("answer")
            seen["commands", entry.facts["action"] if answer == "done" else answer or "no reply"] += 1
        elif entry.kind == "stopped" and entry.facts["cause"]:
            seen["parks seen", entry.facts["cause"]] += 1
        elif entry.kind in _WORK:
            seen["work", _WORK[entry.kind]] += 1
    return seen


def _kind_of(thread: str) -> str:
    return "senders" if thread.startswith("web") else thread.split()[-1].rstrip("12")


def _prepare(store: str, bug: str | None) -> None:
    global _store
    if os.access("/dev/shm", os.W_OK):  # only processes are killed, so no write need reach a disk
        tempfile.tempdir = "/dev/shm"
    stop_on_signals()
    stack = ExitStack()
    Finalize(None, stack.close, exitpriority=1)
    with patches.seeded(0):
        _store = stack.enter_context(STORES[store]())
    if bug:
        stack.enter_context(BUGS[bug]())
    gc.freeze()
    gc.set_threshold(50_000)

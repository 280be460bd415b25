"""One soak, on one store."""

import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.soak.faults import Faults
from celery_ckpt import StoreUnavailable
from example_project.bank_server import Bank
from tests.support.servers.redis import DurableRedis, Redis
from tests.support.servers.sql import Postgres

STORES = ("postgres", "redis")
IN_FLIGHT = 20
TIMEOUT = 180  # for any run to end
MAX_GROWTH = 1.05
ACTIONS = ("signal", "cancel", "resume", "rewind", "undo", "redo")


class Findings(NamedTuple):
    figures: dict[str, Any]
    problems: list[str]


def soak(store: str, runs: int, faults: int, seed: int) -> Findings:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        books, broker = stack.enter_context(Postgres()), stack.enter_context(Redis())
        server = books if store == "postgres" else stack.enter_context(DurableRedis())
        bank = stack.enter_context(Bank().start())
        stack.callback(bank.shutdown)
        for name in [name for name in os.environ if name.startswith("CELERY_")]:
            del os.environ[name]
        os.environ.update(
            EXAMPLE_DATABASE_URL=books.new_store()["ckpt_store_url"],
            EXAMPLE_STORE_URL=server.new_store()["ckpt_store_url"],
            EXAMPLE_BANK_URL=bank.url,
            CELERY_BROKER_URL=broker.url(),
            SOAK_LOG=str(folder / "event_log"),
        )
        return Soak(store, runs, Faults(stack, folder, server, broker, seed), bank).run(faults, folder / "event_log")


class Soak:
    def __init__(self, store: str, runs: int, faults: Faults, bank: Bank) -> None:
        from benchmarks.soak import jobs  # only now, since the example reads the environment as it is imported

        self._store, self._faults, self._bank, self._redo = store, faults, bank, jobs.REDO
        self._jobs = [jobs.Settlement(n, bank) if n % 10 == 9 else jobs.Reconciliation(n) for n in range(runs)]
        self._memory: list[float] = []

    def run(self, count: int, event_log: Path) -> Findings:
        began = time.monotonic()
        self._drive(self._faults.plan(count))
        minutes = (time.monotonic() - began) / 60
        runs = [run for job in self._jobs for run in job.runs]
        stored = [run for run in runs if run.status != "PENDING"]
        unfinished = [f"{run.id} is {run.state}: {run.status().reason}" for run in stored if not run.successful()]
        histories = {run.id: run.history() for run in stored}
        actions = Counter(entry.action for history in histories.values() for entry in history)
        counts = {job.run.id: job.count(self._bank) for job in self._jobs}
        due, arrived = (sum(column, Counter()) for column in zip(*counts.values(), strict=True))
        quarter = max(1, len(self._memory) // 4)
        early, late = max(self._memory[: 2 * quarter]), max(self._memory[-quarter:])
        never = {
            "Committed links that ran again": _repeats(event_log, histories, self._redo),
            "Duplicate journals, notices or payments": arrived["duplicates"],
            "Settlements whose books and bank differ": arrived["unbalanced"],
            "Workers that exited by themselves": self._faults.exits,
        }
        figures = {
            "Runs that finished, with child runs": f"{len(stored) - len(unfinished):,} of {len(runs):,}",
            **{f"Fault: {kind.replace('_', ' ')}": done for kind, done in sorted(self._faults.done.items())},
            "Attempts that crashed": actions["crashed"],
            **{f"Action: {action}": actions[action] for action in ACTIONS},
            "Times that links were blocked": actions["blocked"],
            **{f"{name.capitalize()} that arrived": f"{arrived[name]:,} of {n:,}" for name, n in due.items()},
            **never,
            "A worker's peak MB: first half, last quarter": f"{early:.0f}, {late:.0f}",
            "Minutes": round(minutes),
        }
        wrong = [f"{run} was due {pair[0]} and got {pair[1]}" for run, pair in counts.items() if pair[0] != pair[1]]
        problems = [*unfinished[:20], *wrong[:20], *(f"{name}: {found}" for name, found in never.items() if found)]
        return Findings(figures, problems + ["memory grew"] * (late > MAX_GROWTH * early))

    def _drive(self, plan: list[str]) -> None:
        """Sends runs no faster than the faults come, so that every fault meets work."""
        live: list[list[Callable[[], bool]]] = []  # the steps that each job has left
        sent, progress_at, total, count = 0, time.monotonic(), len(self._jobs), len(plan)
        with ThreadPoolExecutor(1) as injector:
            fault = injector.submit(lambda: None)
            while (plan or sent < total or live) and time.monotonic() - progress_at < TIMEOUT:
                struck = count - len(plan)
                if plan and fault.done() and sent * count >= (struck + 0.5) * total:
                    fault.result()
                    fault = injector.submit(self._faults.strike, plan.pop())
                    self._memory.append(self._faults.megabytes())
                    if struck % 20 == 0:
                        print(
                            f"{self._store}: {sent - len(live)} runs, {struck} faults, {self._memory[-1]:.0f} MB",
                            flush=True,
                        )
                if sent < total and len(live) < IN_FLIGHT and sent * count < (struck + 0.5) * total:
                    live.insert(0, self._jobs[sent].steps)
                    sent += 1
                with suppress(StoreUnavailable):
                    while live and live[0] and live[0][0]():
                        del live[0][0]
                        progress_at = time.monotonic()
                live = [steps for steps in live[1:] + live[:1] if steps]
                time.sleep(0.02)
            fault.result()
        self._memory.append(self._faults.megabytes())


def _repeats(event_log: Path, histories: dict[str, Any], redo: str) -> int:
    """Bodies that ran twice under one attempt, or after their link had committed with no rewind or redo since."""
    lines = [tuple(json.loads(line)) for line in event_log.read_text().splitlines()]
    restarts, commits = {}, [line[1:] for line in lines if line[0] == "committed"]
    for run, history in histories.items():
        so_far = 0
        for one in history:
            so_far += one.action in ("rewind", "redo") or one.why == redo
            if one.action == "started":
                restarts[run, one.link, one.attempt] = so_far
            elif one.action == "committed":  # a process can die before its line, and a store can forget
                commits.append((run, one.link, one.attempt))
    first = {(*commit[:2], restarts.get(commit)): commit[2] for commit in sorted(commits, reverse=True)}
    # The token's link has a `ckpt_ttl`, and is meant to run again.
    bodies = Counter(line[1:] for line in lines if line[0] == "body" and line[2] != "login")
    return sum(n - 1 + (body[2] > first.get((*body[:2], restarts.get(body)), body[2])) for body, n in bodies.items())

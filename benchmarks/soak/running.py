"""One soak, on one store."""

import json
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.soak.faults import Faults
from celery_ckpt import Run, StoreUnavailable
from example_project.bank_server import Bank
from tests.support.servers.redis import DurableRedis, Redis
from tests.support.servers.sql import Postgres

STORES = ("postgres", "redis")
IN_FLIGHT = 20
TIMEOUT = 180  # for any run to end
MAX_GROWTH = 1.05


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
        # Only now, since the example reads the environment as it is imported.
        from example_project import books, drill, tasks

        self._books, self._tasks, self._statement = books, tasks, drill.STATEMENT
        self._store, self._faults, self._bank = store, faults, bank
        self._nights = [f"night {number}" for number in range(runs)]
        self._memory: list[float] = []
        entries = drill.read_statement(drill.STATEMENT).entries
        for number, night in enumerate(self._nights):
            books.make_up_ledger(night, entries[:12] if number % 4 else entries)  # the longer one needs approval
        self._due = {
            "journals": runs * len(entries),
            "notices": runs,
            "payments": len(books.rows_of(books.invoices, None)),
        }

    def run(self, count: int, event_log: Path) -> Findings:
        began = time.monotonic()
        self._drive(self._faults.plan(count))
        minutes = (time.monotonic() - began) / 60
        runs = [Run(night, self._tasks.app) for night in self._nights]
        unfinished = [f"{run.id} is {run.state}: {run.status().reason}" for run in runs if not run.successful()]
        histories = {run.id: run.history() for run in runs}
        crashes = sum(entry.action == "crashed" for history in histories.values() for entry in history)
        arrived = {name: len(self._books.rows_of(getattr(self._books, name), None)) for name in ("journals", "notices")}
        arrived["payments"] = len(self._bank.payments)
        quarter = max(1, len(self._memory) // 4)
        early, late = max(self._memory[: 2 * quarter]), max(self._memory[-quarter:])
        never = {
            "Committed links that ran again": _repeats(event_log, histories),
            "Duplicate journals and notices": self._books.duplicates(),
            "Duplicate payments": self._bank.duplicates(),
            "Workers that exited by themselves": self._faults.exits,
        }
        figures = {
            "Runs that finished": f"{len(runs) - len(unfinished):,} of {len(runs):,}",
            **{f"Fault: {kind.replace('_', ' ')}": done for kind, done in sorted(self._faults.done.items())},
            "Attempts that crashed": crashes,
            **{f"{name.capitalize()} that arrived": f"{n:,} of {self._due[name]:,}" for name, n in arrived.items()},
            **never,
            "A worker's peak MB: first half, last quarter": f"{early:.0f}, {late:.0f}",
            "Minutes": round(minutes),
        }
        problems = [*unfinished[:20], *(f"{name}: {found}" for name, found in never.items() if found)]
        problems += ["what arrived is not what was due"] * (arrived != self._due)
        return Findings(figures, problems + ["memory grew"] * (late > MAX_GROWTH * early))

    def _drive(self, plan: list[str]) -> None:
        """Sends runs no faster than the faults come, so that every fault meets work."""
        live: list[Run] = []
        sent, progress_at, total, count = 0, time.monotonic(), len(self._nights), len(plan)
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
                with suppress(StoreUnavailable):
                    if sent < total and len(live) < IN_FLIGHT and sent * count < (struck + 0.5) * total:
                        night = self._nights[sent]
                        steps = self._tasks.reconciliation(night, self._statement)
                        live.append(steps.apply_async(run_id=night, resume=False))
                        sent += 1
                    elif live and _has_ended(live[0]):
                        del live[0]
                        progress_at = time.monotonic()
                        continue
                    else:
                        live = live[1:] + live[:1]
                time.sleep(0.02)
            fault.result()
        self._memory.append(self._faults.megabytes())


def _has_ended(run: Run) -> bool:
    """Also plays the person who approves."""
    if run.state == "WAITING":
        for link in run.status().links:
            if link.awaits:
                run.signal(link.awaits.signal, True, subject=link.awaits.subject)
    return run.ready()


def _repeats(event_log: Path, histories: dict[str, Any]) -> int:
    """Bodies that ran under a later attempt than one which had committed, or twice under one."""
    lines = [tuple(json.loads(line)) for line in event_log.read_text().splitlines()]
    # A process can die between a commit and its line, and a store can forget. Either account counts.
    stored = [(one.action, run, one.link, one.attempt) for run, history in histories.items() for one in history]
    commits = sorted((line for line in (*lines, *stored) if line[0] == "committed"), reverse=True)
    first = {(run, link): attempt for _, run, link, attempt in commits}
    # The token's link has a `ckpt_ttl`, and is meant to run again.
    bodies = Counter(line[1:] for line in lines if line[0] == "body" and line[2] != "login")
    return sum(n - 1 + (attempt > first.get((run, link), attempt)) for (run, link, attempt), n in bodies.items())

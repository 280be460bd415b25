"""Runs the reconciliation, and kills a worker while it pays."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from celery_ckpt import Run
from example_project import bank, books, database
from example_project.app import app
from example_project.statement import Statement
from example_project.tasks import reconciliation
from example_project.workers import Worker

PATIENCE = 300.0
Say = Callable[[str], None]


@dataclass(frozen=True)
class Report:
    summary: dict[str, Any]
    attempts: dict[str, int]
    reused: list[str]
    kills: int
    duplicates: int


def with_a_kill(statement: Statement, say: Say) -> Report:
    with _scratch() as (folder, workers):
        copy = folder / "statement.sta"
        copy.write_text(statement.text, encoding="utf-8")
        night = _new_night(statement)
        invoices = [payable["invoice"] for payable in books.payables(night)]
        half = len(invoices) // 2
        bank.stall_once(night, invoices[half - 1])

        say(f"Starting two workers and the run {night}.")
        run = reconciliation(night, copy).apply_async(run_id=night)
        _wait(lambda: bank.has_stalled(night) or run.ready(), workers)
        links = run.status().links
        reused = [link.name for link in links if link.state == "SUCCESS"]
        for worker in workers:
            if any(link.state == "STARTED" and link.worker == worker.name for link in links):
                worker.kill()
                say(
                    f"SIGKILL to {worker.name}: the bank has taken payment {half} of {len(invoices)}, and not answered."
                )
        _wait(run.ready, workers)
        return _report(run, reused, kills=sum(worker.killed for worker in workers))


def on_running_workers(path: Path, statement: Statement, say: Say) -> Report:
    night = _new_night(statement)
    say(f"Sending the run {night}.")
    return _report(reconciliation(night, path.resolve()).apply_async(run_id=night), [], kills=0)


def _new_night(statement: Statement) -> str:
    night = f"recon:{uuid.uuid4().hex[:8]}"
    books.make_up_ledger(night, statement.entries)
    return night


def _report(run: Run, reused: list[str], kills: int) -> Report:
    summary = run.get(timeout=PATIENCE)
    attempts = {link.name: link.attempts for link in run.status().links}
    return Report(summary, attempts, reused, kills, database.duplicates(run.id))


@contextmanager
def _scratch() -> Iterator[tuple[Path, list[Worker]]]:
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="celery_ckpt_example_")))
        # Settings meant for another app must not send the demo's messages to its broker.
        for name in [name for name in os.environ if name.startswith(("CELERY_", "EXAMPLE_"))]:
            del os.environ[name]
        os.environ["EXAMPLE_FOLDER"] = str(folder)
        cleanup.callback(app.close)
        workers = []
        for name in ("first", "second"):
            workers.append(Worker(name, folder))
            cleanup.callback(workers[-1].kill)
        yield folder, workers


def _wait(condition: Callable[[], bool], workers: list[Worker]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        for worker in workers:
            worker.check()
        if time.monotonic() > deadline:
            raise TimeoutError(f"The run made no progress in {PATIENCE:.0f} s.")
        time.sleep(0.05)

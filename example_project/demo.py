"""Runs the reconciliation, and kills its worker while it pays."""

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
from example_project import bank, books, stock, tasks
from example_project.app import app
from example_project.bank_server import Bank
from example_project.statement import Statement
from example_project.workers import Worker

TIMEOUT = 300.0
Say = Callable[[str], None]


@dataclass(frozen=True)
class Report:
    kills: int
    sends: int
    repeated_writes: int
    repeated_payments: int
    summary: dict[str, Any]
    attempts: dict[str, int]


class Demo:
    def __init__(self, statement: Statement, folder: Path, server: Bank, say: Say) -> None:
        self._statement, self._folder, self._bank, self._say = statement, folder, server, say
        self._path = folder / "statement.sta"
        self._path.write_text(statement.text, encoding="utf-8")
        self.workers = [Worker("worker0", folder)]

    def on_stock_celery(self) -> Report:
        night, before = self._new_night("stock"), len(self.workers)
        stock.reconciliation(night, self._path).delay()
        self._wait(lambda: not self._bank.stalls)
        self._kill()
        self._say("The chain is lost, so it is sent again.")
        stock.reconciliation(night, self._path).delay()
        self._wait(lambda: bool(books.rows_of(books.notices, night)))
        return Report(len(self.workers) - before, 2, books.duplicates(night), self._bank.duplicates(night), {}, {})

    def checkpointed(self) -> Report:
        night, before = self._new_night("recon"), len(self.workers)
        run = tasks.reconciliation(night, self._path).apply_async(run_id=night)
        self._wait(lambda: _has_stopped(run, self._say) or not self._bank.stalls)
        if not run.ready():
            self._kill()
            self._wait(run.ready)
        return _report(run, kills=len(self.workers) - before)

    def _new_night(self, kind: str) -> str:
        night = _new_night(self._statement, kind)
        invoices = [payable["invoice"] for payable in books.payables(night)]
        self._bank.stalls.add((night, invoices[len(invoices) // 2 - 1]))
        self._say(f"Sending {night}.")
        return night

    def _kill(self) -> None:
        self.workers[-1].kill()
        self._say(f"SIGKILL to {self.workers[-1].name}: the bank has taken a payment, and not answered.")
        self.workers.append(Worker(f"worker{len(self.workers)}", self._folder))

    def _wait(self, condition: Callable[[], bool]) -> None:
        def checked() -> bool:
            self.workers[-1].check()
            return condition()

        _wait(checked)


@contextmanager
def demo(statement: Statement, say: Say) -> Iterator[Demo]:
    with scratch() as (folder, server):
        made = Demo(statement, folder, server, say)
        try:
            yield made
        finally:
            made.workers[-1].kill()


@contextmanager
def scratch(database: str | None = None) -> Iterator[tuple[Path, Bank]]:
    """Point the app at a temporary folder and a bank of its own. The store and the books may be in a `database`."""
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="celery_ckpt_example_")))
        server = cleanup.enter_context(Bank().start())
        cleanup.callback(server.shutdown)
        # Settings meant for another app must not send the demo's messages to its broker.
        for name in [name for name in os.environ if name.startswith(("CELERY_", "EXAMPLE_"))]:
            del os.environ[name]
        os.environ.update(EXAMPLE_FOLDER=str(folder), EXAMPLE_BANK_URL=server.url)
        os.environ.update({"EXAMPLE_DATABASE_URL": database} if database else {})
        cleanup.callback(app.close)
        yield folder, server


def on_running_workers(path: Path, statement: Statement, say: Say, encoding: str | None = None) -> Report:
    night = _new_night(statement, "recon")
    say(f"Sending {night}.")
    run = tasks.reconciliation(night, path.resolve(), encoding).apply_async(run_id=night)
    _wait(lambda: _has_stopped(run, say))
    return _report(run, kills=0)


def _new_night(statement: Statement, kind: str) -> str:
    night = f"{kind}:{uuid.uuid4().hex[:8]}"
    books.make_up_ledger(night, statement.entries)
    return night


def _has_stopped(run: Run, say: Say) -> bool:
    """Also plays the person who approves."""
    for link in run.status().links:
        if link.awaits:
            say(f"Approving {link.awaits.subject}.")
            run.signal(link.awaits.signal, True, subject=link.awaits.subject)
    return run.ready()


def _report(run: Run, kills: int) -> Report:
    attempts = {link.name: link.attempts for link in run.status().links}
    return Report(kills, 1, books.duplicates(run.id), bank.call("duplicates", night=run.id), run.get(), attempts)


def _wait(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The run made no progress in {TIMEOUT:.0f} s.")
        time.sleep(0.05)

"""Runs the night's settlement on workers that it kills, redoes its failures, and checks the books against the bank."""

import time
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path

from celery_ckpt import Run
from example_project import books
from example_project.bank_server import Bank
from example_project.demo import TIMEOUT, Say, scratch
from example_project.workers import Worker

# A worker is killed as the bank hears of each of these shares of the merchants.
KILL_AT = (0.25, 0.5, 0.75)
Advance = Callable[[int], None]


@dataclass(frozen=True)
class NightReport:
    merchants: int
    paid: int
    tolerated: int
    reversed: int
    kills: int
    duplicates: int
    balanced: bool
    busiest_second: int


class Crew:
    """Two workers, each replaced when it is killed."""

    def __init__(self, folder: Path) -> None:
        self.kills = 0
        self._folder = folder
        self._workers = [Worker(f"worker{number}", folder, concurrency=2) for number in range(2)]

    def check(self) -> None:
        for worker in self._workers:
            worker.check()

    def kill_one(self) -> str:
        victim = self._workers.pop(0)
        victim.kill()
        self.kills += 1
        self._workers.append(Worker(f"worker{self.kills + 1}", self._folder, concurrency=2))
        return victim.name

    def stop(self) -> None:
        for worker in self._workers:
            worker.kill()


def run_night(count: int, database: str | None, say: Say, advance: Advance) -> NightReport:
    with scratch(database) as (folder, bank):
        # Only now, since naming a task's undo makes the app read its settings.
        from example_project import settlement

        day, merchants = uuid.uuid4().hex[:8], [f"M{number:05}" for number in range(1, count + 1)]
        books.metadata.create_all(books.engine())
        bank.closed = set(merchants[99::100])
        crew = Crew(folder)
        try:
            run = settlement.night(day, merchants, _next_six_am()).apply_async()
            say(f"Sent {run.id}.")
            _follow(run, crew, bank, [int(share * count) for share in KILL_AT], say, advance)
            failed = run.get()["failed"]
            if failed:
                say(f"Failed and reversed: {len(failed):,}. The closed accounts are open again; redoing those.")
                bank.closed = set()
                run.resume(tolerated=True, reason="the accounts are open again")
                _follow(run, crew, bank, [], say, advance)
            return _audit(day, count, run.get()["paid"], len(failed), crew.kills, bank)
        finally:
            crew.stop()


def _follow(run: Run, crew: Crew, bank: Bank, kill_at: list[int], say: Say, advance: Advance) -> None:
    paid, moved_at = -1, time.monotonic()
    while not run.ready():
        crew.check()
        if len(bank.payouts) > paid:
            paid, moved_at = len(bank.payouts), time.monotonic()
            advance(paid)
        if kill_at and bank.calls and paid >= kill_at[0]:
            say(f"SIGKILL to {crew.kill_one()}, with {paid:,} paid.")
            del kill_at[0]
        if time.monotonic() > moved_at + TIMEOUT:
            raise TimeoutError(f"The night made no progress in {TIMEOUT:.0f} s: {run.status().reason}")
        time.sleep(0.05)
    advance(len(bank.payouts))


def _audit(day: str, merchants: int, paid: int, tolerated: int, kills: int, bank: Bank) -> NightReport:
    """Compare what the books say each merchant was paid with what the bank has paid them."""
    journals = books.rows_of(books.journals, day)
    at_bank: dict[str, Decimal] = {}
    for merchant, amount in bank.payouts.values():
        at_bank[merchant] = at_bank.get(merchant, Decimal()) + amount
    payments = Counter(merchant for merchant, _ in bank.payouts.values())
    return NightReport(
        merchants=merchants,
        paid=paid,
        tolerated=tolerated,
        reversed=sum(row["debit"] == books.BANK for row in journals),
        kills=kills,
        duplicates=payments.total() - len(payments),
        balanced=books.paid_out(day) == at_bank and len(at_bank) == paid,
        busiest_second=bank.busiest_second(),
    )


def _next_six_am() -> datetime:
    now = datetime.now().astimezone()
    six = now.replace(hour=6, minute=0, second=0, microsecond=0)
    return six if six > now else six + timedelta(days=1)

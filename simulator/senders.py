"""Simulates the web processes that send runs `within` a transaction, and the database that holds their rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from celery_ckpt import StoreUnavailable
from celery_ckpt.model.pending import PendingRow
from simulator import tasks
from simulator.faults import ROUND_TRIP
from simulator.receivers import Books, Timeout
from simulator.scheduler import Process
from simulator.workers import fresh_app
from simulator.world import World


class PendingRuns:
    """The committed rows of the app's table. As on SQLite, none can be deleted while a transaction is open."""

    name = "books"

    def __init__(self, world: World) -> None:
        self.committed: dict[str, PendingRow] = {}
        self.writers = 0
        self._world = world

    def create(self) -> None:
        pass

    def rows(self, namespace: str, limit: int, *, run: str | None = None, after: str = "") -> list[PendingRow]:
        def read() -> list[PendingRow]:
            return sorted(row for row in self.committed.values() if row.id > after and run in (None, row.run))[:limit]

        return self._call("pending.rows", read)

    def delete(self, ids: Sequence[str]) -> None:
        if self.writers:
            raise StoreUnavailable("The books are locked.")
        self._call("pending.delete", lambda: [self.committed.pop(one, None) for one in ids])

    def _call(self, name: str, work: Callable[[], list]) -> list:
        return self._world.faults.call(name, ROUND_TRIP, work, partial(StoreUnavailable, "The books did not answer."))


@dataclass
class Transaction:
    """One request's transaction. A savepoint that rolls back takes its row along, and leaves the hook."""

    table: PendingRuns
    name: str = "books"
    rows: list[PendingRow] = field(default_factory=list)
    hooks: list[Callable[[PendingRuns], None]] = field(default_factory=list)

    def add(self, row: PendingRow, on_commit: Callable[[PendingRuns], None]) -> None:
        self.rows.append(row)
        self.hooks.append(on_commit)


@dataclass
class Databases:
    """What `ckpt_databases` leads to. Workers look for pending runs only in a scenario that has some."""

    books: Books
    tables: list[PendingRuns]

    def open(self, using: object) -> Books:
        return self.books

    def find(self, label: str) -> list[Books]:
        return [self.books]

    def pending_tables(self) -> list[PendingRuns]:
        return self.tables

    def transaction_of(self, within: Transaction) -> Transaction:
        return within


class Sender:
    """The web process that sends one run. A request that fails is made again, and one that has committed is not."""

    def __init__(self, world: World, table: PendingRuns, run: str) -> None:
        self.process = Process(f"web {run}", fresh_app(world, f"web {run}"))
        self._world, self._table, self._run = world, table, run
        self._job = world.scenario.jobs[run]
        self._failures = list(self._job.within.failures)

    def send(self, after: float = 0.0) -> None:
        self._world.scheduler.spawn(self.process, self.process.name, self._request, after)

    def send_unless_committed(self) -> None:
        """Send the run that the store lacks, unless that is the product's to do."""
        lost_at = max((loss.at for loss in self._world.recorded("went back")), default=-1.0)
        commits = [one for one in self._world.recorded("ordered") if one.about == self._run and one.at > lost_at]
        if not (commits or self.process.threads):
            self.send()

    def _request(self) -> None:
        world, transaction = self._world, Transaction(self._table)
        ending = self._failures.pop(0) if self._failures else "commit"
        tasks.canvas_to_send(self.process.app, self._run).apply_async(run_id=self._run, within=transaction)
        self._table.writers += 1
        try:
            world.scheduler.sleep(self._job.within.seconds if ending == "commit" else 1.0)
        finally:
            self._table.writers -= 1
        if ending != "commit":
            world.record("rolled back", self._run)
            transaction.rows.clear()
        if ending != "rollback":
            with suppress(Timeout):
                world.faults.call("pending.commit", ROUND_TRIP, partial(self._commit, transaction), Timeout)
                for hook in transaction.hooks:
                    hook(self._table)

    def _commit(self, transaction: Transaction) -> None:
        for row in transaction.rows:
            self._table.committed[row.id] = row
            self._world.record("ordered", self._run)

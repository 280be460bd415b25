"""Simulates what tasks pay: a bank, and the app's own database. Payments are counted here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from celery_ckpt.model.boundaries import AtomicRecord
from simulator.faults import PROCESS, ROUND_TRIP
from simulator.scheduler import Killed
from simulator.world import World


class Timeout(ConnectionError):
    """The call may or may not have happened."""


class Declined(Exception):
    """The call did not happen."""


class LookupFailed(ConnectionError):
    pass


@dataclass(eq=False)
class Payment:
    key: str
    business: str = ""


class Ledger:
    """The truth about payments, which operators may ask for. A payment's receipt is the name of its business."""

    def __init__(self, world: World) -> None:
        self.receipts: dict[str, str] = {}
        self.in_flight: list[Payment] = []
        self._world = world

    def book(self, payment: Payment) -> None:
        self.receipts[payment.key] = payment.business
        self._world.record("paid", payment.business, key=payment.key)


class Bank:
    def __init__(self, world: World, ledger: Ledger) -> None:
        self._world = world
        self._ledger = ledger

    def pay(self, key: str, business: str, receiver: str) -> str:
        """Pay, unless the receiver is idempotent and has seen the key."""
        world, ledger, payment = self._world, self._ledger, Payment(key, business)
        kinds = (*PROCESS, "late reply") if receiver == "unguarded" else (*ROUND_TRIP, "late call", "refusal")
        fault, latency = world.faults.draw("bank.pay", kinds)
        # Nothing can protect a process that freezes just before it sends, so here a freeze comes just after.
        fault = fault._replace(after=True) if fault.kind.startswith("freeze") else fault
        world.faults.interrupt(fault, after=False)
        answer: list[str] = []

        def land() -> None:
            ledger.in_flight.remove(payment)
            if receiver == "idempotent" and key in ledger.receipts:
                answer.append(ledger.receipts[key])
            elif fault.kind == "refusal":
                world.record("declined", business)
            else:
                ledger.book(payment)
                answer.append(business)

        if fault.kind != "lost request":
            delay = fault.seconds if fault.kind == "late call" else latency
            ledger.in_flight.append(payment)
            # The task's `settle` is a promise about a receiver that is asked.
            world.scheduler.call_later(
                min(delay, world.scenario.settle * 0.99) if receiver == "lookup" else delay, land
            )
        world.faults.interrupt(fault, after=True)
        world.scheduler.sleep(2 * latency)
        if fault.kind in ("lost request", "lost reply", "late call"):
            raise Timeout(business)
        if not answer:
            raise Declined(business)
        return answer[0]

    def find(self, key: str) -> str | None:
        with self._world.faults.round_trip(*self._world.faults.draw("bank.find", ROUND_TRIP), LookupFailed):
            return self._ledger.receipts.get(key)


class KeyTaken(Exception):
    pass


class Transaction(Payment):
    """An open transaction, which holds the lock on its record's key."""

    record: AtomicRecord


class Books:
    """The app's database, as an atomic block uses it. It acts as PostgreSQL does.

    A real one would not do: a simulated thread that waited for its locks would stop all the others.
    """

    label = "books"

    def __init__(self, world: World, ledger: Ledger) -> None:
        self._world = world
        self._ledger = ledger
        self._records: dict[str, AtomicRecord] = {}
        self._open: dict[str, Transaction] = {}

    @contextmanager
    def transaction(self, record: AtomicRecord) -> Iterator[tuple[Transaction, Callable[[AtomicRecord], None]]]:
        transaction = Transaction(record.key)
        transaction.record = record
        try:
            with self._round_trip("books.begin"):
                self._begin(transaction)
            yield transaction, lambda kept: setattr(transaction, "record", kept)
            self._commit(transaction)
        except Timeout:
            raise  # the server has not heard, and keeps the lock until its own timeout
        except (Exception, Killed):
            self._end(transaction)
            raise

    def _begin(self, transaction: Transaction) -> None:
        while transaction.key in self._open:
            self._world.scheduler.sleep(0.1)
        if transaction.key in self._records:
            raise KeyTaken
        self._open[transaction.key] = transaction
        self._ledger.in_flight.append(transaction)
        self._world.scheduler.call_later(self._world.scenario.lease, lambda: self._end(transaction))

    def _commit(self, transaction: Transaction) -> None:
        def commit() -> None:
            if self._open.get(transaction.key) is not transaction:
                raise Timeout("the server has ended the transaction")
            self._records[transaction.key] = transaction.record
            if transaction.business:
                self._ledger.book(transaction)
            self._end(transaction)

        self._world.faults.call("books.commit", ROUND_TRIP, commit, Timeout)

    def _end(self, transaction: Transaction) -> None:
        if self._open.get(transaction.key) is transaction:
            del self._open[transaction.key]
            self._ledger.in_flight.remove(transaction)

    def find(self, key: str) -> AtomicRecord | None:
        with self._round_trip("books.find"):
            return self._records.get(key)

    def lost_connection(self, error: Exception) -> bool:
        return isinstance(error, Timeout)

    def has_table(self) -> bool:
        return True

    def prepare(self, *, eager: bool) -> None:
        pass

    def evict(self, key: str) -> None:
        pass

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._records.pop(key, None)

    def _round_trip(self, call: str):
        return self._world.faults.round_trip(*self._world.faults.draw(call, ROUND_TRIP), Timeout)

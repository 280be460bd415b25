"""The messages that one worker has, as its main process knows them.

The consumer writes and the heartbeat thread reads, with no lock that a forked child could inherit:
each step is one atomic operation on a dict or a deque.
"""

import time
import uuid
from collections import deque
from dataclasses import dataclass

from celery_ckpt.model.requests import Receipt
from celery_ckpt.model.ticket import ANY_STORE, Ticket


@dataclass
class Holding:
    holder: str
    tickets: tuple[Ticket, ...]  # a lone task's message may start either of two runs
    waiting: bool = True
    pid: int | None = None  # the child that runs it


@dataclass(frozen=True)
class Report:
    """Something that the main process saw happen to a request. With no flag set, it crashed."""

    holding: Holding
    cause: str
    timeout: BaseException | None = None
    revoked: bool = False
    terminated: bool = False  # it was revoked while it ran


class Holdings:
    def __init__(self) -> None:
        self._held: dict[str, Holding] = {}
        self._received: deque[Ticket] = deque(maxlen=10_000)
        self.reports: deque[Report] = deque()
        # What the pool has published, and when by the machine's monotonic clock.
        self.sent: deque[tuple[list[Receipt], float]] = deque(maxlen=100_000)
        self.time_limited = False  # the pool gives every task a time limit

    def add(self, *tickets: Ticket) -> Holding:
        holding = Holding(uuid.uuid4().hex, tickets)
        self._held[holding.holder] = holding
        self._received.extend(ticket for ticket in tickets if ticket.store != ANY_STORE)
        return holding

    def release(self, holder: str) -> None:
        self._held.pop(holder, None)

    def disown_waiting(self) -> None:
        """The consumer stopped. What it had prefetched will not run here, so others may resend it."""
        for holding in self.held():
            holding.waiting = False

    def held(self) -> list[Holding]:
        return list(self._held.copy().values())

    def take_receipts(self, limit: int) -> list[Receipt]:
        taken: list[Receipt] = []
        while self.sent and len(taken) < limit:
            receipts, at = self.sent.popleft()
            taken += (Receipt(one.ticket, one.resend_after, time.monotonic() - at) for one in receipts)
        return taken

    def take_received(self) -> list[Ticket]:
        return [self._received.popleft() for _ in range(len(self._received))]

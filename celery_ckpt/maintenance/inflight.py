"""Tracks the messages that one worker holds, as its main process knows them.

The consumer writes and the heartbeat thread reads, with no lock that a forked child could inherit: each step is one
atomic operation on a dict or a deque.
"""

import os
import time
import uuid
from collections import deque
from dataclasses import dataclass

from celery_ckpt.model.commands import PublishConfirm
from celery_ckpt.model.ticket import ANY_STORE, Ticket

_NEXT_TO_START = 200


@dataclass
class InFlightMessage:
    """A message that this worker has received and not finished with."""

    holder: str
    tickets: tuple[Ticket, ...]  # a lone task's message may start either of two runs
    waiting: bool = True
    pid: int | None = None  # the child that runs it


@dataclass(frozen=True)
class RequestEvent:
    """Something that the main process saw happen to a request. With no flag set, it crashed."""

    message: InFlightMessage
    cause: str
    timeout: BaseException | None = None
    revoked: bool = False
    terminated: bool = False  # it was revoked while it ran


class InFlight:
    """The messages whose leases the heartbeat renews, and the news that it must pass on to the store."""

    def __init__(self) -> None:
        self._held: dict[str, InFlightMessage] = {}
        self._received: deque[Ticket] = deque(maxlen=10_000)
        self.events: deque[RequestEvent] = deque()
        # What the pool has published, and when by the machine's monotonic clock.
        self.sent: deque[tuple[list[PublishConfirm], float]] = deque(maxlen=100_000)
        self.time_limited = False  # the pool gives every task a time limit

    def add(self, *tickets: Ticket) -> InFlightMessage:
        """Hold a new message, under a new holder id."""
        message = InFlightMessage(uuid.uuid4().hex, tickets)
        self._held[message.holder] = message
        self._received.extend(ticket for ticket in tickets if ticket.store != ANY_STORE)
        return message

    def release(self, holder: str) -> None:
        """Stop renewing a message's lease."""
        self._held.pop(holder, None)

    def forget_waiting(self) -> None:
        """Let others resend the prefetched messages. The consumer has stopped, so they will not run here."""
        for message in self.messages():
            message.waiting = False

    def messages(self) -> list[InFlightMessage]:
        """Return the messages that are held now."""
        return list(self._held.copy().values())

    def to_report(self) -> list[InFlightMessage]:
        """Return the messages that wait or run here, and those that were given back and may be next to start."""
        held = self.messages()
        # Behind a long link, a whole backlog can pass through. The pool takes them in order.
        given_back = [message.holder for message in held if not message.waiting and message.pid is None]
        far_back = set(given_back[_NEXT_TO_START:])
        return [message for message in held if message.holder not in far_back]

    def take_confirms(self, limit: int) -> list[PublishConfirm]:
        """Remove and return about `limit` of the publish confirms that the pool has left."""
        taken: list[PublishConfirm] = []
        while self.sent and len(taken) < limit:
            confirms, at = self.sent.popleft()
            taken += (PublishConfirm(one.ticket, one.resend_after, time.monotonic() - at) for one in confirms)
        return taken

    def take_received(self) -> list[Ticket]:
        """Remove and return the tickets that have arrived since the last call."""
        return [self._received.popleft() for _ in range(len(self._received))]


def report_dead_children(in_flight: InFlight) -> None:
    """Report a crash for each message whose child process has died."""
    for message in in_flight.messages():
        if message.pid is not None and (cause := _death_of(message.pid)):
            in_flight.events.append(RequestEvent(message, f"its process {cause}"))
            in_flight.release(message.holder)


def _death_of(pid: int) -> str | None:
    try:
        os.kill(pid, 0)
        # WNOWAIT leaves the exit status for the pool to collect.
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ProcessLookupError:
        return "is gone"
    except (OSError, AttributeError):  # not this process's child, or no waitid on this system
        return None
    if ended is None:
        return None
    how = "exited with status" if ended.si_code == os.CLD_EXITED else "was killed by signal"
    return f"{how} {ended.si_status}"

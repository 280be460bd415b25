"""Simulates a broker with one queue, which loses, repeats, reorders and refuses messages."""

import re
from collections import Counter, deque
from contextlib import nullcontext
from copy import deepcopy
from random import Random
from types import SimpleNamespace

from amqp.exceptions import ContentTooLarge
from kombu import Message, serialization
from kombu.exceptions import OperationalError

from celery_ckpt.adapter.context import DELIVERY
from celery_ckpt.model.ticket import HEADER, Ticket
from simulator.faults import ROUND_TRIP
from simulator.scenario import Fault
from simulator.scheduler import Flag
from simulator.world import World

_KINDS = (*ROUND_TRIP, "lost message", "repeated message", "late message", "broker wiped")


class Broker:
    """It also stands in for kombu's producer, which Celery gives a finished message."""

    connection = SimpleNamespace(_reraise_as_library_errors=nullcontext)

    def __init__(self, world: World) -> None:
        self.queue: deque[dict] = deque()
        self.delayed = 0
        self.consumers: list[Flag] = []
        self._world = world
        self._dice = Random(world.scenario.seed)
        self._refusals: Counter[tuple[str, str]] = Counter()  # how many more of a link's messages are refused
        world.faults.handlers["broker wiped"] = self._wipe
        world.faults.can_strike["broker wiped"] = lambda: self.queue

    def publish(self, body: object, *, serializer: str, headers: dict, routing_key: str, **options: object) -> None:
        content_type, content_encoding, data = serialization.dumps(body, serializer)
        message = {
            "body": data,
            "content_type": content_type,
            "content_encoding": content_encoding,
            "headers": deepcopy(headers),
            "properties": {name: options.get(name) for name in ("correlation_id", "reply_to", "priority")},
            "delivery_info": {"exchange": "", "routing_key": routing_key},
        }
        faults = self._world.faults
        ticket = Ticket.decode(headers[HEADER]) if HEADER in headers else None
        fault, latency = faults.draw("publish", (*_KINDS, "refused message") if ticket else _KINDS)
        with faults.round_trip(fault, latency, lambda: OperationalError("The simulated broker did not answer.")):
            if ticket:
                self._refuse_if_due(ticket, fault)
            if fault.kind == "lost message":
                self._lose(message)
            elif fault.kind != "late message":
                self._put(message)
            if fault.kind in ("late message", "repeated message"):
                self.delayed += 1
                self._world.scheduler.call_later(fault.seconds, lambda: self._put(message, was_delayed=True))

    def take(self) -> tuple[dict, Message]:
        """Return the next message: as it is to be given back, and as a consumer gets it."""
        place = 0 if self._world.scenario.keeps_order else self._dice.randrange(len(self.queue))
        message = self.queue[place]
        del self.queue[place]
        return message, Message(**deepcopy(message))

    def give_back(self, message: dict) -> None:
        self._put(message | {"delivery_info": message["delivery_info"] | {"redelivered": True}})

    def _refuse_if_due(self, ticket: Ticket, fault: Fault) -> None:
        """Refuse up to seven of a link's messages in a row, as if someone then raised the limit."""
        link = (ticket.run, ticket.link)
        if fault.kind == "refused message":
            self._refusals[link] = 1 + int(fault.seconds * 1000) % 7
        if self._refusals[link]:
            self._refusals[link] -= 1
            self._world.record("refused message", ticket.run.partition(".")[0], link=f"{ticket.run} {ticket.link}")
            raise ContentTooLarge("too large")

    def _put(self, message: dict, *, was_delayed: bool = False) -> None:
        self.delayed -= was_delayed
        self.queue.append(message)
        # Another worker is first each time.
        self.consumers[:] = self.consumers[1:] + self.consumers[:1]
        for consumer in self.consumers:
            consumer.set()

    def _wipe(self, _seconds: float) -> None:
        while self.queue:
            self._lose(self.queue.popleft())

    def _lose(self, message: dict) -> None:
        if DELIVERY in message["headers"]:  # a lone task's first message
            run = re.search(r"'(r\d+)", message["headers"]["argsrepr"])[1]
            self._world.record("lost errback", run)

"""Makes a run's first message before the run is stored, because only publishing shows what the app adds to it."""

import time
from dataclasses import dataclass, field, replace

from kombu.connection import Connection

from celery_ckpt.adapter import broker, compat
from celery_ckpt.adapter.protocols import App, Headers, Options
from celery_ckpt.model.commands import Inputs, OutboxMessage, Submission
from celery_ckpt.model.graph import tasks_of
from celery_ckpt.model.ticket import HEADER, Ticket


@dataclass
class HeldMessage:
    """Stands in for a producer, and holds what Celery publishes: a task's message, and perhaps its event."""

    connection: Connection
    ticket: Ticket | None = None  # None if it is not the message that the link needs
    published: list[tuple[object, Options]] = field(default_factory=list)

    def publish(self, body: object, **options: object) -> None:
        """Keep a message in place of sending it."""
        self.published.append((body, options))

    @property
    def headers(self) -> Headers:
        """The task message's headers, with all that the app has added."""
        return dict(self.published[0][1]["headers"]) if self.published else {}

    def is_for(self, ticket: Ticket) -> bool:
        """Return whether the held message is the one that this ticket needs."""
        own = self.ticket
        return own is not None and (own.run, own.task_id, own.epoch) == (ticket.run, ticket.task_id, ticket.epoch)

    def send(self, app: App, stamp: float) -> Ticket:
        """Publish the held message, with no second call of the app's handlers, and return its ticket."""
        assert self.ticket
        ticket, self.ticket = replace(self.ticket, stamp=stamp), None
        with broker.acquire_producer(app) as producer, compat.broker_errors_wrapped(producer):
            for body, options in self.published:
                if HEADER in options["headers"]:
                    options["headers"][HEADER] = ticket.encode()
                producer.publish(body, **options)
        return ticket


def first_outbox_message(submission: Submission) -> OutboxMessage | None:
    """Return the outbox message of the run's first task, as the store will make it."""
    for link in tasks_of(submission.plan.links):
        return OutboxMessage(
            run_id=submission.run_id,
            link=replace(link, state="QUEUED", epoch=1, plan=replace(link.plan, after=())),
            inputs=Inputs(submission.changed_calls.get(link.name) or submission.plan.calls[link.name], ()),
            root_id=submission.root_id,
            parent_id=None,
            stamp=time.time(),
        )
    return None

"""Runs links in the process that sends them, on the same engine as a worker's."""

import math
import threading
from collections import deque
from collections.abc import Collection
from typing import cast

from celery.result import EagerResult
from typing_extensions import override

from celery_ckpt.adapter import later_links, overrides
from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.adapter.protocols import App, LinkTask, Options
from celery_ckpt.adapter.publisher import CeleryPublisher
from celery_ckpt.engine import outbox
from celery_ckpt.engine.plain_task import Ending, record_plain_task
from celery_ckpt.model.commands import OutboxMessage
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.payload.codec import Codec
from celery_ckpt.store.store import Store


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.queued: dict[str, deque[OutboxMessage]] = {}
        self.driving: set[str] = set()
        self.last: EagerResult | None = None


class EagerPublisher(CeleryPublisher):
    """A publisher that queues messages in memory, and runs them itself."""

    eager = True
    skips_sleeps = True

    def __init__(self, app: App, store: Store, codec: Codec, per_message: Collection[str]) -> None:
        super().__init__(app, store, codec, per_message)
        self._local = _PerThread()

    @property
    def last(self) -> EagerResult | None:
        """The `EagerResult` of the link that ran last in this thread. It has the exception itself, not a copy."""
        return self._local.last

    @override
    def publish(self, message: OutboxMessage, ticket: Ticket) -> Ticket:
        self._local.queued.setdefault(message.run_id, deque()).append(message)
        return ticket

    @override
    def run_eagerly(self, run_id: str) -> None:
        if run_id in self._local.driving:
            return
        self._local.driving.add(run_id)
        try:
            while queued := self._local.queued.pop(run_id, None) or self._delayed(run_id):
                for message in queued:
                    self._local.last = self._run(message)
        finally:
            self._local.driving.discard(run_id)

    def _delayed(self, run_id: str) -> deque[OutboxMessage]:
        """Return the run's queued links, whatever their delay, as Celery's own eager mode waits for none.

        A signal's deadline and an effect's `settle` do wait.
        """
        snapshot = self._store.read(run_id)
        if overdue := [
            link
            for link in snapshot.links
            if link.state == "WAITING" and (link.outbox.send_at or math.inf) <= snapshot.now
        ]:
            for link in overdue:
                self._store.wake(run_id, link.name)
            snapshot = self._store.read(run_id)
        return deque(
            OutboxMessage(
                run_id=run_id,
                link=link,
                inputs=None,
                root_id=snapshot.run.root_id,
                parent_id=None,
                stamp=snapshot.now,
                context=snapshot.run.context,
            )
            for link in snapshot.links
            if link.state == "QUEUED" and not snapshot.run.halted
        )

    def _run(self, message: OutboxMessage) -> EagerResult | None:
        link = message.link
        task = self._app.tasks[link.plan.task]
        ticket = outbox.ticket_for(self.engine, message.run_id, link, message.stamp)
        if overrides.is_due(link, self._codec):
            later_links.call_override(self._app, self.engine, ticket)
            return None
        options: Options = LinkOptions.of(link, self._codec).given | {"task_id": link.task_id, "throw": False}
        if link.plan.kind == "checkpointed":
            return cast(LinkTask, task).apply_link(self.engine, ticket, options)
        context = self.contexts.decode(message.context)
        options["headers"] = self.contexts.for_message(context, options.get("headers", {}), "link") or None
        done = task.apply(*self.builder.whole_call(message), **options)
        ending: Ending = done.state if done.state in ("SUCCESS", "IGNORED") else "FAILURE"
        record_plain_task(self.engine, ticket, "eager", ending, done.result, task.serializer)
        return done

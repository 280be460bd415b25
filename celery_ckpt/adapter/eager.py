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
from celery_ckpt.engine import deadlines, outbox, rest, slots
from celery_ckpt.engine.plain_task import Ending, record_plain_task
from celery_ckpt.model.commands import OutboxMessage
from celery_ckpt.model.records import CHILD
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.payload.codec import Codec
from celery_ckpt.store.store import Store

_MAX_SEMAPHORES = 1000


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
        """Run a run's links, and those of the runs that it sets going: its children, and any that waited for it."""
        local = self._local
        if run_id in local.driving:
            return
        # What an outer call has queued is its own to run, or the calls would nest without end.
        others = local.driving | (local.queued.keys() - {run_id} if local.driving else set())
        mine, unchecked = {run_id}, {run_id: None}
        local.driving.add(run_id)
        try:
            while (queued := next((one for one in local.queued if one not in others), None)) or unchecked:
                if queued is None:
                    unchecked |= dict.fromkeys(self._queue_delayed(unchecked.popitem()[0]))
                    continue
                mine.add(queued)
                local.driving.add(queued)
                unchecked[queued] = None
                for message in local.queued.pop(queued):
                    done = self._run(message)
                    local.last = done if queued == run_id else local.last
        finally:
            local.driving -= mine

    def _queue_delayed(self, run_id: str) -> list[str]:
        """Do a sweeper's work for a run, and return the children that it waits for.

        Its queued links go whatever their delay, as Celery's own eager mode waits for none. A signal's deadline and an
        effect's `settle` do wait.
        """
        engine, store, snapshot = self.engine, self._store, self._store.read(run_id)
        woken = [
            one for one in snapshot.links if one.state == "WAITING" and (one.outbox.send_at or math.inf) <= snapshot.now
        ]
        for link in woken:
            store.wake(run_id, link.name)
        if snapshot.run.is_overdue(snapshot.now):
            outbox.pass_on(engine, deadlines.enforce(engine, run_id))
        if any(link.blocked_by not in (None, CHILD) for link in snapshot.links):
            for key, _ in store.backend.next_semaphores(_MAX_SEMAPHORES):
                outbox.pass_on(engine, slots.sweep(engine, key))
        snapshot = store.read(run_id) if woken or snapshot.run.watched else snapshot
        queued = [link for link in snapshot.links if link.state == "QUEUED" and not snapshot.run.halted]
        outbox.publish(engine, [OutboxMessage.of(snapshot.run, link, None, None, snapshot.now) for link in queued])
        waiting = [link for link in snapshot.links if link.blocked_by == CHILD]
        return [child.id for child in rest.children_of(store, run_id, waiting)]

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

"""Eager mode: the same engine, with this process as its only worker."""

import math
import threading
from collections import deque
from typing import Any

from celery_ckpt.bridge.courier import CeleryCourier
from celery_ckpt.bridge.options import LinkOptions
from celery_ckpt.engine import outbox
from celery_ckpt.engine.reports import Ending, report
from celery_ckpt.model.requests import Dispatch
from celery_ckpt.model.ticket import Ticket


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.queued: dict[str, deque[Dispatch]] = {}
        self.driving: set[str] = set()
        self.last: Any = None


class EagerCourier(CeleryCourier):
    eager = True
    skips_sleeps = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._local = _PerThread()

    @property
    def last(self) -> Any:
        """The `EagerResult` of the link that ran last in this thread. It has the exception itself, not a copy."""
        return self._local.last

    def publish(self, dispatch: Dispatch, ticket: Ticket) -> Ticket:
        self._local.queued.setdefault(dispatch.run_id, deque()).append(dispatch)
        return ticket

    def drive(self, run_id: str) -> None:
        if run_id in self._local.driving:
            return
        self._local.driving.add(run_id)
        try:
            while queued := self._local.queued.pop(run_id, None) or self._delayed(run_id):
                for dispatch in queued:
                    self._local.last = self._run(dispatch)
        finally:
            self._local.driving.discard(run_id)

    def _delayed(self, run_id: str) -> deque[Dispatch]:
        """As in Celery's own eager mode, no delay waits. A signal's deadline and an effect's `settle` do."""
        seen = self._store.read(run_id)
        if overdue := [
            link for link in seen.links if link.state == "WAITING" and (link.send_at or math.inf) <= seen.now
        ]:
            for link in overdue:
                self._store.wake(run_id, link.name)
            seen = self._store.read(run_id)
        return deque(
            Dispatch(
                run_id=run_id,
                link=link,
                inputs=None,
                root_id=seen.run.root_id,
                parent_id=None,
                stamp=seen.now,
                context=seen.run.context,
            )
            for link in seen.links
            if link.state == "QUEUED" and not seen.run.halted
        )

    def _run(self, dispatch: Dispatch) -> Any:
        link = dispatch.link
        task = self._app.tasks[link.task]
        ticket = outbox.ticket_for(self.engine, dispatch.run_id, link, dispatch.stamp)
        options: dict[str, Any] = LinkOptions.of(link, self._codec).given | {"task_id": link.task_id, "throw": False}
        if link.kind == "checkpointed":
            return task.apply_link(self.engine, ticket, options)
        context = self.contexts.read(dispatch.context)
        options["headers"] = self.contexts.for_message(context, options.get("headers", {}), "link") or None
        done = task.apply(*self.composer.whole_call(dispatch), **options)
        ending: Ending = done.state if done.state in ("SUCCESS", "IGNORED") else "FAILURE"
        report(self.engine, ticket, "eager", ending, done.result, task.serializer)
        return done

"""What a limit costs with 10,000 links blocked on one key, and with 100. No broker and no worker take part."""

import uuid
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from celery import Celery

from benchmarks.timing import interleaved, seconds, table
from celery_ckpt import CheckpointTask, Limit, group
from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.catalog import options_of
from celery_ckpt.engine.attempt import Attempt, claim, new_claim
from celery_ckpt.engine.limits import rules_of
from celery_ckpt.engine.outbox import ticket_for
from celery_ckpt.maintenance.waker import Waker
from celery_ckpt.model.commands import Outcome
from celery_ckpt.model.records import Event
from celery_ckpt.model.semaphores import Semaphore, limited
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.store.backend import batches
from tests.support.servers.redis import DurableRedis
from tests.support.servers.sql import MariaDb, Postgres

FEW, MANY, ROUNDS, WARM_UP = 100, 10_000, 50, 10
LIMIT = Limit(concurrency=1, key=str)


class Line:
    """One store in which a link holds the only slot of the key "busy", and so many others are blocked behind it."""

    def __init__(self, stack: ExitStack, store: dict[str, Any], blocked: int) -> None:
        app = Celery("limits", broker="memory://", set_as_current=False)
        app.conf.update(store, ckpt_lease=3600, ckpt_resend_after=3600)
        options = {"base": CheckpointTask, "shared": False, "ckpt_limits": [LIMIT]}
        self._task, self._engine = app.task(name="limited", **options)(_limited), engine_of(app)
        stack.callback(self._engine.store.close)
        self._woken: deque[Ticket] = deque()
        self._engine.publisher.publish = self._publish  # type: ignore[method-assign]
        [self._holder] = self._offer("busy", 1)
        self._line_up(self._send("busy", blocked)[0].run)

    def free_a_slot(self) -> float:
        """Time a commit that frees the slot and wakes the next link, and that link's claim. Then add a waiter."""
        took = seconds(self._hand_on)
        self._offer("busy", 1)
        return took

    def use_another_key(self) -> float:
        """Time a link's claim and commit under a key that nobody waits for."""
        [ticket] = self._send("quiet", 1)
        return seconds(lambda: self._commit(self._claim(ticket)))

    def sweep(self) -> float:
        """Time the look that a worker takes for semaphores that are due."""
        return seconds(Waker(self._engine, has_rates=False).sweep)

    def _line_up(self, run_id: str) -> None:
        """Block a run's links as their claims would, but in bulk."""
        engine, snapshot = self._engine, self._engine.store.read(run_id)
        [rule] = rules_of("limited", LIMIT, "busy", repr("busy"))
        links = [link for link in snapshot.links if link.state == "QUEUED"]
        for some in batches(links):
            assert engine.store.block(snapshot, some, rule.label, engine.settings.grace)

        def join(semaphores: list[Semaphore], now: float) -> None:
            semaphores[0].joined = {limited(run_id, link): now - 1 + at / MANY for at, link in enumerate(links)}
            semaphores[0].fill(now, engine.settings)

        engine.store.backend.change_semaphores([rule.key], join)
        assert engine.store.backend.count_waiters(rule.key) == len(links)

    def _hand_on(self) -> None:
        self._commit(self._holder)
        self._holder = self._claim(self._woken.pop())

    def _offer(self, key: str, count: int) -> list[Any]:
        return [self._claim(ticket) for ticket in self._send(key, count)]

    def _send(self, key: str, count: int) -> list[Ticket]:
        run = group(self._task.s(key) for _ in range(count)).delay()
        self._woken.clear()
        links = self._engine.store.read(run.id).links
        return [replace(ticket_for(self._engine, run.id, link, 0.0), lane="lane") for link in links if link.plan.task]

    def _claim(self, ticket: Ticket) -> Any:
        options = options_of(self._task)
        return claim(
            self._engine, new_claim(self._engine, ticket, uuid.uuid4().hex, "bench", options), limits=options.limits
        )

    def _commit(self, attempt: Attempt) -> None:
        result = self._engine.codec.encode(None, "json")[0]
        attempt.finish(Outcome(state="SUCCESS", event=Event("committed", "bench"), result=result))

    def _publish(self, _message: object, ticket: Ticket) -> Ticket:
        self._woken.append(ticket := replace(ticket, lane="lane"))
        return ticket


def _limited(key: str) -> None:
    """Never runs."""


def main() -> None:
    def on_server(kind: Any, stack: ExitStack) -> Any:
        return stack.enter_context(kind()).new_store()

    def on_sqlite(stack: ExitStack) -> Any:
        return {"ckpt_store_url": f"sqlite:///{stack.enter_context(TemporaryDirectory())}/ckpt.db"}

    stores: dict[str, Callable[[ExitStack], Any]] = {
        "PostgreSQL": partial(on_server, Postgres),
        "MariaDB": partial(on_server, MariaDb),
        "Redis": partial(on_server, DurableRedis),
        "SQLite": on_sqlite,
    }
    works = {
        "freeing a slot": Line.free_a_slot,
        "a link under another key": Line.use_another_key,
        "a sweep": Line.sweep,
    }
    rows = []
    for name, new_store in stores.items():
        with ExitStack() as stack:
            lines = {size: Line(stack, new_store(stack), size) for size in (FEW, MANY)}
            trials = {(what, size): partial(work, line) for what, work in works.items() for size, line in lines.items()}
            found = interleaved(trials, ROUNDS, WARM_UP)
        for what in works:
            few, many = (found[what, size].median for size in (FEW, MANY))
            rows.append([f"{name}: {what}", few, many, many / few])
    table("With links blocked on one key, median ms", ["", f"With {FEW}", f"With {MANY:,}", "Ratio"], rows)

"""Cuts an app off from its store and its broker, and gives it a clock that can be moved."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast
from unittest.mock import patch

from celery.result import EagerResult
from typing_extensions import override

from celery_ckpt.adapter import apps
from celery_ckpt.adapter.eager import EagerPublisher
from celery_ckpt.adapter.protocols import App, Args, Kwargs
from celery_ckpt.engine import outbox, outcomes, rest
from celery_ckpt.errors import InvalidChain
from celery_ckpt.model.commands import OutboxMessage
from celery_ckpt.model.records import RunRecord, Snapshot
from celery_ckpt.store.sql.backend import SqlBackend

_EVERY_RUN = 100_000


class _SandboxPublisher(EagerPublisher):
    skips_sleeps = False
    paused = False
    twice = False

    @override
    def run_eagerly(self, run_id: str) -> None:
        if not self.paused:
            super().run_eagerly(run_id)

    @override
    def pause(self, seconds: float) -> None:
        cast(SqlBackend, self._store.backend).database.skew += seconds

    def _run(self, message: OutboxMessage) -> EagerResult | None:
        done = super()._run(message)
        if self.twice:
            super()._run(message)
        return done


class Environment:
    """One app in a sandbox: in eager mode, with a store in memory."""

    def __init__(self, app: App) -> None:
        self.app = app
        app.loader.import_default_modules()
        # So that a task which a body sends stays here too. Under Django, the prefixed name comes first.
        self._eager = app.conf.task_always_eager
        self._names = {"task_always_eager", f"{(app.conf.prefix or '').upper()}TASK_ALWAYS_EAGER"} & {
            *app.conf,
            "task_always_eager",
        }
        app.conf.update(dict.fromkeys(self._names, True))
        self.engine = apps.replace_engine(app, _SandboxPublisher)
        self.publisher = cast(_SandboxPublisher, self.engine.publisher)
        # Celery sends these to the broker even in eager mode.
        self._restore = ExitStack()
        self._restore.enter_context(patch.object(app, "send_task", self._send_task))

    def _send_task(
        self, name: str, args: Args | None = None, kwargs: Kwargs | None = None, **options: object
    ) -> EagerResult:
        if name not in self.app.tasks:
            raise InvalidChain(f"The sandbox has no broker, and its app has no task {name!r}. Define a stand-in.")
        return self.app.tasks[name].apply(args, kwargs, **options)

    def close(self) -> None:
        """Give the app its own settings and store back."""
        self._restore.close()
        apps.restore_engine(self.app)
        self.app.conf.update(dict.fromkeys(self._names, self._eager))
        self.engine.store.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Queue links inside the block without running them."""
        self.publisher.paused = True
        try:
            yield
        finally:
            self.publisher.paused = False

    def move_clock(self, seconds: float) -> None:
        """Move the store's clock forward."""
        cast(SqlBackend, self.engine.store.backend).database.skew += max(0.0, seconds)

    def runs(self) -> list[RunRecord]:
        """Return every run in the store."""
        return self.engine.store.runs(None, _EVERY_RUN)

    def end_leases(self) -> None:
        """End each running attempt as a crash, as a heartbeat does when a process has died."""
        store = self.engine.store
        for run in store.runs("STARTED", _EVERY_RUN):
            for link in store.read(run.id).links:
                if link.state == "STARTED":
                    store.complete(
                        run.id,
                        link.name,
                        link.lease.token or "",
                        outcomes.with_member_result(
                            self.engine, link, outcomes.crash_outcome(run.id, link, "it was crashed")
                        ),
                        0,
                    )

    def run_until_blocked(self, run_id: str, *, through_sleeps: bool) -> None:
        """Run a run's links as far as they go without a person. The clock moves past each effect's `settle`."""
        store = self.engine.store
        while True:
            self.publisher.run_eagerly(run_id)
            family = self._with_children(run_id)
            for snapshot in family:
                outbox.send_notices(self.engine, snapshot.run.id, snapshot.run.notices)
            if any(store.run_record(one.run.id).revision != one.run.revision for one in family):
                continue
            kinds = ("effect", "sleep") if through_sleeps else ("effect",)
            going = [one for one in family if not one.run.halted]
            waits = [
                (link, one.boundaries[link.name, link.awaits]) for one in going for link in one.links if link.awaits
            ]
            ends = [link.outbox.send_at for link, wait in waits if link.outbox.send_at and wait.kind in kinds]
            if not ends:
                return
            self.move_clock(min(ends) - family[0].now + 0.001)

    def _with_children(self, run_id: str) -> list[Snapshot]:
        snapshot = self.engine.store.read(run_id)
        children = rest.children_of(self.engine.store, run_id, snapshot.links)
        return [snapshot, *(one for child in children for one in self._with_children(child.id))]

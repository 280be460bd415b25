"""The bootsteps that switch recovery on in every worker of an app that has a `CheckpointTask`."""

from typing import Any

from celery import bootsteps
from celery.concurrency.prefork import TaskPool as PreforkPool

from celery_ckpt.bridge.apps import checked_options, engine_of
from celery_ckpt.bridge.compat import TracedTask
from celery_ckpt.engine.core import log
from celery_ckpt.engine.leases import LeaseKeeper
from celery_ckpt.engine.sweeper import Sweeper
from celery_ckpt.errors import CheckpointError, StoreUnavailable
from celery_ckpt.worker import children
from celery_ckpt.worker.loop import Loop
from celery_ckpt.worker.request import holdings_of


class Recovery(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Any, **kwargs: Any) -> None:
        super().__init__(worker, **kwargs)
        try:
            for task in worker.app.tasks.values():
                if isinstance(task, TracedTask):
                    checked_options(task)
            self._engine = engine_of(worker.app)
            self._engine.store.identity()
        except StoreUnavailable as error:
            log.error("The worker starts, and will wait for the store: %s", error)
        except CheckpointError as error:
            raise SystemExit(f"celery_ckpt: {error}") from None

    def start(self, worker: Any) -> None:
        settings, holdings = self._engine.settings, holdings_of(worker.app)
        # Steps are stopped before the pool has drained, and leases must last until it has.
        done = worker.blueprint.shutdown_complete
        sweeper = Loop("sweeper", Sweeper(self._engine).sweep, settings.sweep_interval, done)
        keeper = LeaseKeeper(self._engine, holdings, sweeper.wake)
        has_children = isinstance(worker.pool, PreforkPool)

        def beat() -> bool:
            if has_children:
                children.report_dead(holdings)
            return keeper.beat()

        Loop("heartbeat", beat, settings.beat, done).start()
        sweeper.start()


class Disowning(bootsteps.StartStopStep):  # type: ignore[misc]
    """The consumer's steps stop when it loses the broker, and at shutdown."""

    def stop(self, consumer: Any) -> None:
        holdings_of(consumer.app).disown_waiting()


def install(app: Any) -> None:
    app.steps["worker"].add(Recovery)
    app.steps["consumer"].add(Disowning)

"""Adds the bootstep with which a worker carries out bulk actions. It needs `ops`, which `worker` may not import."""

from celery import bootsteps

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.compat import Worker
from celery_ckpt.appdb.lookup import close_old_django_connections
from celery_ckpt.maintenance.periodic import PeriodicThread
from celery_ckpt.ops.bulk import BulkSweeper
from celery_ckpt.worker.bootsteps import Recovery


class BulkActions(bootsteps.StartStopStep):  # type: ignore[misc]
    """Runs a `BulkSweeper` in a thread, so that a bulk action outlives the dashboard that started it."""

    requires = (Recovery,)

    def start(self, worker: Worker) -> None:
        """Start the thread."""
        sweeper = BulkSweeper(worker.app)

        def sweep() -> bool:
            close_old_django_connections()
            return sweeper.sweep()

        PeriodicThread("bulk", sweep, sweeper.pause, compat.shutdown_event(worker), lambda: sweeper.pause).start()

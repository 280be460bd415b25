"""Adds the bootsteps that switch recovery on in every worker of an app that has a `CheckpointTask`."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from celery import bootsteps, signals

from celery_ckpt.adapter import compat, monitors, shutdown
from celery_ckpt.adapter.apps import observe, start_worker_engine
from celery_ckpt.adapter.catalog import checked_options, limits_of
from celery_ckpt.adapter.compat import TracedTask, Worker
from celery_ckpt.adapter.protocols import App
from celery_ckpt.appdb.lookup import close_old_django_connections, leave_django_pools_to_the_parent
from celery_ckpt.engine.core import Engine, log
from celery_ckpt.errors import CheckpointError, InvalidSetting, StoreUnavailable
from celery_ckpt.maintenance.inflight import report_dead_children
from celery_ckpt.maintenance.leases import LeaseKeeper
from celery_ckpt.maintenance.notices import NoticeSender
from celery_ckpt.maintenance.periodic import PeriodicThread
from celery_ckpt.maintenance.pruner import Pruner
from celery_ckpt.maintenance.relay import Relay
from celery_ckpt.maintenance.sweeper import Sweeper
from celery_ckpt.maintenance.waker import Waker
from celery_ckpt.model.commands import Change
from celery_ckpt.model.names import is_name
from celery_ckpt.planner.links import is_checkpointed
from celery_ckpt.store.factory import open_store
from celery_ckpt.worker.prefetched import Prefetched
from celery_ckpt.worker.request import in_flight_of


class Recovery(bootsteps.StartStopStep):  # type: ignore[misc]
    """Checks a worker's settings, and runs its heartbeat, sweeper, waker, notifier, pruner and relays."""

    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Worker, **kwargs: object) -> None:
        super().__init__(worker, **kwargs)
        self._engine: Engine
        shutdown.reset(shared=compat.has_children(worker))
        leave_django_pools_to_the_parent()
        # `close` comes only when the event loop next wakes, which can be a second after the signal.
        signals.worker_shutting_down.connect(_begin_shutdown)
        try:
            for task in worker.app.tasks.values():
                if isinstance(task, TracedTask):
                    checked_options(task)
            limits_of(worker.app)
            if worker.app.conf.task_always_eager:
                raise InvalidSetting("A worker cannot recover links while task_always_eager is set. Turn it off.")
            self._engine = start_worker_engine(worker.app)
            self._engine.databases.pending_tables()
            if self._engine.codec.blobs:
                self._engine.codec.blobs.check_bucket()
            self._engine.restore_watch.open()
            self._engine.store.identity()
        except StoreUnavailable as error:
            log.error("The worker starts, and will wait for the store: %s", error)
        except CheckpointError as error:
            raise SystemExit(f"celery_ckpt: {error}") from None

    def start(self, worker: Worker) -> None:
        """Start five threads, and one for each named database."""
        settings, in_flight = self._engine.settings, in_flight_of(worker.app)
        tasks = {
            name: is_checkpointed(task) and not compat.takes_over_execution(task)
            for name, task in worker.app.tasks.items()
            if is_name(name)
        }
        in_flight.time_limited = bool(worker.time_limit or worker.soft_time_limit)
        # Steps are stopped before the pool has drained, and leases must last until it has.
        done = compat.shutdown_event(worker)
        # On connections of their own: under threads or gevent, the bodies may hold all of the others.
        own_store = open_store(settings)
        own_store.backend.limit_waiting(settings.heartbeat_interval)
        own_engine = replace(self._engine, store=own_store)
        # The app's receivers may block, so the notifier calls them for the heartbeat and the sweeper.
        unreported: deque[Change] = deque(maxlen=10_000)
        send_notices = NoticeSender(self._engine, own_store).sweep

        def notify() -> bool:
            is_monitored = compat.sends_task_events(worker.consumer.event_dispatcher)
            with monitors.sending_events(worker.hostname if is_monitored else None):
                while unreported:
                    observe(worker.app, own_engine, unreported.popleft())
            return _with_fresh_connections(send_notices)

        def report(change: Change) -> None:
            unreported.append(change)
            notifier.wake()

        own_store.observer = report
        notifier = PeriodicThread("notifier", notify, settings.sweep_interval, done)
        sweeper = PeriodicThread("sweeper", Sweeper(own_engine, tasks).sweep, settings.sweep_interval, done)
        keeper = LeaseKeeper(own_engine, in_flight, sweeper.wake)
        has_children = compat.has_children(worker)

        def beat() -> bool:
            if has_children:
                report_dead_children(in_flight)
            return keeper.beat()

        PeriodicThread("heartbeat", beat, settings.heartbeat_interval, done).start()
        sweeper.start()
        notifier.start()
        waker = Waker(own_engine, has_rates=any(limit.rate for limit in limits_of(worker.app)))
        PeriodicThread("waker", waker.sweep, settings.sweep_interval, done, lambda: waker.pause).start()
        # Apart from the sweeper, because a blob store or the app's database may be slow.
        pruner = Pruner(own_engine)
        PeriodicThread("pruner", pruner.sweep, 5 * settings.sweep_interval, done).start()
        for table in own_engine.databases.pending_tables():
            relay = partial(_with_fresh_connections, Relay(own_engine, table).sweep)
            PeriodicThread(f"{table.name} relay", relay, settings.sweep_interval, done).start()

    def close(self, worker: Worker) -> None:
        """Tell the pool's children that the worker is shutting down."""
        shutdown.begin()


def _with_fresh_connections(sweep: Callable[[], bool]) -> bool:
    # A result backend may use Django's database, whose connections only a task's end would renew.
    close_old_django_connections()
    return sweep()


def _begin_shutdown(**_: object) -> None:
    shutdown.begin()


def register(app: App) -> None:
    """Add the bootsteps to every worker of the app."""
    app.steps["worker"].add(Recovery)
    app.steps["consumer"].add(Prefetched)

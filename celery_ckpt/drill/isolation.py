"""Keeps a drill apart from the app's live runs, and removes what it leaves."""

from contextlib import suppress
from dataclasses import replace

from kombu.entity import Exchange, Queue

from celery_ckpt.adapter import apps, compat
from celery_ckpt.adapter.protocols import App
from celery_ckpt.engine.core import Engine, log
from celery_ckpt.maintenance.pruner import Pruner


def isolate(app: App, name: str, lease: float) -> Engine:
    """Have every app in this process use the namespace `name`, and send every task to the queue `name`.

    This is never undone: the app's threads and exit handlers may send tasks until the process is gone.
    """
    timings = {"ckpt_lease": lease, "ckpt_resend_after": lease, "ckpt_sweep_interval": lease / 8}
    # A kill also takes the links that run beside its victim, which should not use up their budgets.
    apps.overrides_for_all.update(ckpt_namespace=name, ckpt_max_crashes=1000, **timings)
    app.conf.worker_enable_remote_control = False
    # Or live workers would later put back what the killed ones had held.
    app.conf.broker_transport_options.update(_unacked_keys(app, name))
    compat.redirect_tasks(app, _queue(name))
    return apps.engine_of(app)


def _unacked_keys(app: App, name: str) -> dict[str, str]:
    with app.connection_for_write() as connection:
        on_redis = connection.transport.driver_type == "redis"
    return {
        option: f"{name}-{option}" for option in ("unacked_key", "unacked_index_key", "unacked_mutex_key") if on_redis
    }


def remove(app: App, engine: Engine) -> None:
    """Delete a drill's runs, blobs, atomic records and queue."""
    store, name = engine.store, engine.settings.namespace
    while runs := store.runs(None, 100) + store.runs("PRUNED", 100):
        for run in runs:
            atomics = [] if run.pruned else store.list_boundaries(run.id, None, ["atomic"])
            try:
                if engine.codec.blobs:
                    engine.codec.blobs.delete(engine.blob_folder(run.id))
                # No copy of a drill's run goes on with the blocks that were cut short.
                Pruner(engine).delete_records(run.id, [replace(one, state="done") for one in atomics])
            except Exception as error:
                log.warning("The drill leaves blobs or atomic records of the run %r: %s", run.id, type(error).__name__)
            store.erase(run.id)
    store.backend.forget_namespace()
    with suppress(Exception), app.connection_for_write() as connection:
        queue = _queue(name)(connection.default_channel)
        queue.declare()
        queue.delete()
        for key in _unacked_keys(app, name).values():
            connection.default_channel.client.delete(key)
        queue.exchange.delete()


def _queue(name: str) -> Queue:
    return Queue(name, Exchange(name), name)

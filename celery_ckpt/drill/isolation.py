"""Keeps a drill apart from the app's live runs, and takes it away again."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from celery.app.amqp import AMQP
from kombu.entity import Exchange, Queue

from celery_ckpt.adapter import apps
from celery_ckpt.appdb.lookup import erase_records
from celery_ckpt.engine.core import Engine, log
from celery_ckpt.maintenance.pruner import Pruner


def isolate(app: Any, name: str, lease: float) -> Engine:
    """From here on every app in this process uses the namespace `name`, and sends every task to the queue `name`."""
    timings = {"ckpt_lease": lease, "ckpt_resend_after": lease, "ckpt_sweep_interval": lease / 8}
    # A kill also takes the links that run beside its victim, which should not use up their budgets.
    apps.overrides_for_all.update(ckpt_namespace=name, ckpt_max_crashes=1000, **timings)
    app.conf.worker_enable_remote_control = False
    # Or live workers would later put back what the killed ones had held.
    app.conf.broker_transport_options.update(_unacked_keys(app, name))
    to_scratch = {
        "queue": app.amqp.queues.add(_queue(name)),
        "exchange": None,
        "routing_key": None,
        "exchange_type": None,
    }
    sender = vars(AMQP)["send_task_message"]

    def redirected(amqp: Any) -> Any:
        send = sender.__get__(amqp, AMQP)
        return lambda *args, **options: send(*args, **options | to_scratch)

    AMQP.send_task_message = property(redirected)
    return apps.engine_of(app)


def _unacked_keys(app: Any, name: str) -> dict[str, str]:
    with app.connection_for_write() as connection:
        on_redis = connection.transport.driver_type == "redis"
    return {
        option: f"{name}-{option}" for option in ("unacked_key", "unacked_index_key", "unacked_mutex_key") if on_redis
    }


def remove(app: Any, engine: Engine) -> None:
    store, name = engine.store, engine.settings.namespace
    while runs := store.runs(None, 100) + store.runs("PRUNED", 100):
        for run in runs:
            atomics = [] if run.pruned else store.list_boundaries(run.id, None, ["atomic"])
            try:
                if engine.codec.blobs:
                    engine.codec.blobs.delete(engine.blob_folder(run.id))
                # No copy of a drill's run goes on with the blocks that were cut short.
                Pruner(engine, erase_records).delete_records(run.id, [replace(one, state="done") for one in atomics])
            except Exception as error:
                log.warning("The drill leaves blobs or atomic records of the run %r: %s", run.id, type(error).__name__)
            store.backend.on_run(run.id, lambda view: view.erase(None), write=True, pruned=True)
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

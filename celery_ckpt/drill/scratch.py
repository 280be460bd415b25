"""Keeps a drill apart from the app's live runs, and takes it away again."""

from contextlib import suppress
from typing import Any

from kombu.entity import Exchange, Queue

from celery_ckpt.appdb.opening import erase_records
from celery_ckpt.bridge import apps
from celery_ckpt.engine.core import Engine, log
from celery_ckpt.model.names import run_key


def isolate(app: Any, name: str, lease: float) -> Engine:
    """From here on this process uses the namespace `name`, and sends every task to the queue `name`."""
    timings = {"ckpt_lease": lease, "ckpt_resend_after": lease, "ckpt_sweep_interval": lease / 8}
    # A kill also takes the links that run beside its victim, which should not use up their budgets.
    apps.override_settings(app, ckpt_namespace=name, ckpt_max_crashes=1000, **timings)
    app.conf.worker_enable_remote_control = False
    queue, send = app.amqp.queues.add(_queue(name)), app.amqp.send_task_message

    def send_to_scratch(*args: Any, **options: Any) -> Any:
        return send(*args, **options | {"queue": queue, "exchange": None, "routing_key": None, "exchange_type": None})

    app.amqp.send_task_message = send_to_scratch
    return apps.engine_of(app)


def remove(app: Any, engine: Engine) -> None:
    store, name = engine.store, engine.settings.namespace
    while runs := store.runs(None, 100) + store.runs("PRUNED", 100):
        for run in runs:
            blocks = [] if run.pruned else store.list_boundaries(run.id, None, ["atomic"])
            try:
                if engine.codec.blobs:
                    engine.codec.blobs.delete(run_key(name, run.id))
                for label in {block.database for block in blocks if block.database}:
                    erase_records(label, run_key(name, run.id))
            except Exception as error:
                log.warning("The drill leaves blobs or atomic records of the run %r: %s", run.id, type(error).__name__)
            store.backend.on_run(run.id, lambda view: view.erase(None), write=True, pruned=True)
    store.backend.forget_namespace()
    with suppress(Exception), app.connection_for_write() as connection:
        queue = _queue(name)(connection.default_channel)
        queue.declare()
        queue.delete()
        queue.exchange.delete()


def _queue(name: str) -> Queue:
    return Queue(name, Exchange(name), name)

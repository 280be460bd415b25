"""The app's own settings that put runs at risk."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from celery_ckpt.planner.links import is_checkpointed
from celery_ckpt.settings import Settings
from celery_ckpt.store.backend import Hazard


def setting_hazards(app: Any, settings: Settings) -> Iterator[Hazard]:
    conf = app.conf
    broker = str(conf.broker_url or "amqp://")
    late = sorted(name for name, task in app.tasks.items() if is_checkpointed(task) and task.acks_late)
    if late and broker.startswith(("amqp", "pyamqp")):
        yield Hazard(
            f"RabbitMQ stops a worker whose late-acked link outlasts consumer_timeout. Unset acks_late on {late[0]}."
        )
    if _redis_database(broker) is not None and _redis_database(broker) == _redis_database(settings.store_url):
        yield Hazard("The store shares the broker's Redis database, so flushing that deletes every run. Use another.")
    if broker.startswith("memory://"):
        yield Hazard("The broker is in one process's memory, so no worker gets its messages. Set broker_url.")
    if conf.task_always_eager:
        yield Hazard("task_always_eager is set, so nothing recovers a run that crashes. Turn it off.")
    if conf.worker_pool in ("solo", "gevent", "eventlet") and settings.lease < 10:
        yield Hazard(f"Under the {conf.worker_pool} pool a body can hold up heartbeats. Raise ckpt_lease.")
    if settings.encryption_keys and "pickle" in "".join(conf.accept_content):
        yield Hazard("accept_content allows pickle, so whoever can write to the store can run code, keys or no keys.")


def _redis_database(url: str) -> tuple[Any, ...] | None:
    try:
        parts = urlsplit(url)
        place = (parts.hostname or "localhost", parts.port or 6379, parts.path.strip("/") or "0")
    except ValueError:
        return None
    return place if parts.scheme in ("redis", "rediss") else None

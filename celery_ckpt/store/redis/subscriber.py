"""Hears announcements on Redis, by Pub/Sub."""

from collections.abc import Collection

from typing_extensions import override

from celery_ckpt.errors import StoreUnavailable
from celery_ckpt.store.backend import Subscriber
from celery_ckpt.store.redis.server import Server

_CONFIRM_WITHIN = 2.0


class RedisSubscriber(Subscriber):
    """A connection in Redis's subscriber mode."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._heard: list[str] = []
        with server.client() as client:
            self._pubsub = client.pubsub()

    @override
    def change(self, add: Collection[str], drop: Collection[str]) -> None:
        with self._server.client():
            if drop:
                self._pubsub.unsubscribe(*drop)
            if add:
                self._pubsub.subscribe(*add)
        unconfirmed = len(add)
        while unconfirmed:
            if (kind := self._read(_CONFIRM_WITHIN)) is None:
                raise StoreUnavailable(f"{self._server.label} has not confirmed a subscription.")
            unconfirmed -= kind == "subscribe"

    @override
    def receive(self, timeout: float) -> Collection[str]:
        if not self._heard:
            self._read(timeout)
        heard, self._heard = self._heard, []
        return heard

    @override
    def close(self) -> None:
        self._pubsub.close()

    def _read(self, timeout: float) -> str | None:
        """Read one message, and return its type."""
        with self._server.client():
            message = self._pubsub.get_message(timeout=timeout)
        if message and message["type"] == "message":
            self._heard.append(message["channel"].decode())
        return message["type"] if message else None

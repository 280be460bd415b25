"""Hears announcements on Redis, by Pub/Sub."""

from collections.abc import Collection

from typing_extensions import override

from celery_ckpt.errors import StoreUnavailable
from celery_ckpt.store.backend import Subscriber
from celery_ckpt.store.redis.server import Server

_CONFIRM_WITHIN = 2.0


class RedisSubscriber(Subscriber):
    """A client of its own, since the store's may have room for only one connection."""

    def __init__(self, server: Server, prefix: str) -> None:
        """Connect. `prefix` goes before each channel."""
        self._server = server
        self._prefix = prefix
        self._heard: list[str] = []
        with server.errors_mapped():
            self._client = server.connect()
            self._pubsub = self._client.pubsub()

    @override
    def change(self, add: Collection[str], drop: Collection[str]) -> None:
        with self._server.errors_mapped():
            if drop:
                self._pubsub.unsubscribe(*(self._prefix + channel for channel in drop))
            if add:
                self._pubsub.subscribe(*(self._prefix + channel for channel in add))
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
        self._client.close()

    def _read(self, timeout: float) -> str | None:
        """Read one message, and return its type."""
        with self._server.errors_mapped():
            message = self._pubsub.get_message(timeout=timeout)
        if message and message["type"] == "message":
            self._heard.append(message["channel"].decode().removeprefix(self._prefix))
        return message["type"] if message else None

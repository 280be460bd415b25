"""Hears announcements on PostgreSQL, by LISTEN on a connection of psycopg 3."""

import selectors
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import cast

import psycopg
from typing_extensions import override

from celery_ckpt.store.backend import Subscriber
from celery_ckpt.store.sql.dialects.base import Database


class Listening(Subscriber):
    """A connection that is no part of the store's pool, which may have room for only one."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._heard: list[str] = []
        with self._errors_mapped():
            self._opened = database.engine.pool.recreate().connect()
        self._connection = cast("psycopg.Connection[object]", self._opened.driver_connection)
        self._opened.detach()
        heard = self._heard
        self._connection.add_notify_handler(lambda notify: heard.append(notify.channel))  # during a statement

    @override
    def change(self, add: Collection[str], drop: Collection[str]) -> None:
        statements = [*(f'LISTEN "{name}"' for name in add), *(f'UNLISTEN "{name}"' for name in drop)]
        with self._errors_mapped():
            self._connection.execute(";".join(statements).encode(), prepare=False)

    @override
    def receive(self, timeout: float) -> Collection[str]:
        libpq = self._connection.pgconn
        with self._errors_mapped(), selectors.DefaultSelector() as selector:
            selector.register(libpq.socket, selectors.EVENT_READ)
            if selector.select(0 if self._heard else timeout):
                libpq.consume_input()
            heard = [*self._heard, *(notify.relname.decode() for notify in iter(libpq.notifies, None))]
        self._heard.clear()
        return heard

    @override
    def close(self) -> None:
        self._opened.close()

    @contextmanager
    def _errors_mapped(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise self._database.unavailable(error) from None

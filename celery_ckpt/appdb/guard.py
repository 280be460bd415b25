"""Notices a transaction of the app's that a link's thread has open, and that may still roll back."""

import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING
from weakref import WeakSet

import sqlalchemy as sa

from celery_ckpt.appdb.alchemy import autocommits
from celery_ckpt.appdb.lookup import django_connections

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

current_guard: ContextVar["TransactionGuard | None"] = ContextVar("celery_ckpt.watch", default=None)
_WRITES = re.compile(
    r"(?:\s|--[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*"
    r"(?:INSERT|UPDATE|DELETE|MERGE|REPLACE|CALL|TRUNCATE|WITH\b.*[()]\s*(?:INSERT|UPDATE|DELETE|MERGE))\b",
    re.IGNORECASE | re.DOTALL,
)


class TransactionGuard:
    """Tracks the transactions that one link's thread opens.

    SQLAlchemy opens a transaction for any read, so only those that have written count.
    """

    def __init__(self) -> None:
        self.writers: WeakSet[sa.Transaction] = WeakSet()
        self.sessions: WeakSet[Session] = WeakSet()
        # In eager mode, the caller or a Django test case may have some open. They are not the link's.
        self._django_depths = _django_depths()

    def open_transaction(self) -> str | None:
        """Describe a transaction that is open and may still roll back, or return None."""
        for alias, depth in _django_depths().items():
            if depth > self._django_depths.get(alias, 0):
                return f"a Django transaction on {alias!r}"
        if self.sessions and any(
            session.new or session.deleted or any(map(session.is_modified, session.dirty)) for session in self.sessions
        ):
            return "a SQLAlchemy session with changes"
        if self.writers and any(writer.is_active and not autocommits(writer.connection) for writer in self.writers):
            return "a SQLAlchemy transaction that has written"
        return None


def _django_depths() -> dict[str, int]:
    return {
        connection.alias: len(connection.savepoint_ids) + (not connection.autocommit)
        for connection in django_connections()
        if connection.connection is not None
    }


def watch_sqlalchemy() -> None:
    """Listen to every engine, and to every session if the app has imported the ORM, which is slow to import."""
    _listen_once(sa.Engine, "after_cursor_execute", _on_execute)
    if orm := sys.modules.get("sqlalchemy.orm"):
        _listen_once(orm.Session, "after_transaction_create", _on_session_begin)


@cache
def _listen_once(target: type, event: str, listener: Callable[..., None]) -> None:
    sa.event.listen(target, event, listener)


def _on_execute(
    connection: sa.Connection, _cursor: object, statement: str, _values: object, context: object, _many: bool
) -> None:
    guard = current_guard.get()
    if (
        guard
        and (_WRITES.match(statement) or getattr(context, "is_crud", False))
        and (transaction := connection.get_transaction())
    ):
        guard.writers.add(transaction)


def _on_session_begin(session: "Session", _transaction: object) -> None:
    if guard := current_guard.get():
        guard.sessions.add(session)

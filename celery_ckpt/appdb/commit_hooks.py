"""Calls a function after a SQLAlchemy transaction has committed. A connection's own `commit` event comes before."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakSet

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection

if TYPE_CHECKING:
    from sqlalchemy.orm import Session, SessionTransaction

Hook = Callable[[], object]

# Under this, the `info` of a connection has the hooks of its transaction, and that of a session those that are due.
_HOOKS = "celery_ckpt.hooks"
_wrapping = threading.Lock()
_listened_to: "WeakSet[object]" = WeakSet()


def after_commit(connection: sa.Connection, session: "Session | None", hook: Hook) -> None:
    """Call `hook` once the connection's transaction has committed, and the session that owns it can be used again."""
    if session is not None:
        _listen_once(session, "after_transaction_end", _call_due_hooks)
        hook = partial(session.info.setdefault(_HOOKS, []).append, hook)
    _wrap_commit(connection.dialect)
    _listen_once(connection, "rollback", _forget_hooks)
    connection.info.setdefault(_HOOKS, []).append(hook)


def _wrap_commit(dialect: sa.Dialect) -> None:
    with _wrapping:
        if getattr(dialect.do_commit, "func", None) is not _commit:
            dialect.do_commit = partial(_commit, dialect.do_commit)  # type: ignore[method-assign]


def _commit(commit: Callable[[PoolProxiedConnection], None], dbapi_connection: PoolProxiedConnection) -> None:
    hooks = dbapi_connection.info.pop(_HOOKS, ()) if isinstance(dbapi_connection, PoolProxiedConnection) else ()
    commit(dbapi_connection)
    for hook in hooks:
        hook()


def _forget_hooks(connection: sa.Connection) -> None:
    if not connection.invalidated:
        connection.info.pop(_HOOKS, None)


def _call_due_hooks(session: "Session", transaction: "SessionTransaction") -> None:
    for hook in session.info.pop(_HOOKS, ()) if transaction.parent is None else ():
        hook()


def _listen_once(target: object, event: str, listener: Callable[..., None]) -> None:
    if target not in _listened_to:
        _listened_to.add(target)
        sa.event.listen(target, event, listener)

"""Runs one statement, in a transaction of its own, on psycopg's libpq layer. Its cursors cost as much as a flush."""

import os
import select
import time
from collections.abc import Sequence
from typing import cast

import psycopg
import sqlalchemy as sa
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn, PGresult

from celery_ckpt.model.formats import Row

_MAX_PREPARED = 100
_SPARE_FOR = 0.1  # after this, the pool gets to check and recycle it


class StatementRunner:
    """Runs the fast path's statements on a connection from the engine's pool."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        # By process, the connection that it used last, and when. A trip through the pool costs a tenth of a step.
        self._spares: dict[int, tuple[sa.PoolProxiedConnection, float]] = {}

    def select_one(self, statement: bytes, values: Sequence[object]) -> str | None:
        """Run a statement, and return the one value that it selects. Return None for no row, or for any error."""
        pid = os.getpid()
        pooled, used_at = self._spares.pop(pid, (None, 0.0))
        try:
            if pooled is None or time.monotonic() - used_at > _SPARE_FOR:
                if pooled:
                    pooled.close()
                pooled = self._engine.raw_connection()
        except (psycopg.Error, sa.exc.SQLAlchemyError, TypeError):
            return None
        try:
            found = _run(cast("psycopg.Connection[object]", pooled.dbapi_connection), pooled.info, statement, values)
        except BaseException as error:
            pooled.invalidate()
            if isinstance(error, psycopg.Error | UnicodeError):
                return None
            raise
        pool = self._engine.pool
        has_more = isinstance(pool, sa.QueuePool) and pool.checkedout() < pool.size()  # so nobody is waiting for it
        if not has_more or self._spares.setdefault(pid, (pooled, time.monotonic()))[0] is not pooled:
            pooled.close()
        return found

    def release_connection(self) -> None:
        """Give the spare connection back to the pool, so that a transaction need not open another."""
        if spare := self._spares.pop(os.getpid(), None):
            spare[0].close()


def _run(connection: psycopg.Connection[object], memory: Row, statement: bytes, values: Sequence[object]) -> str | None:
    # An app's listener on all pools may have begun a transaction, which nobody would commit.
    if connection.pgconn.transaction_status != TransactionStatus.IDLE:
        connection.commit()
    if "prepared" not in memory:
        memory.update(prepared={}, encoding=connection.info.encoding)
    pq, prepared, encoding = connection.pgconn, memory["prepared"], memory["encoding"]
    formats = [type(value) is bytes for value in values]
    encoded = [value if value is None or type(value) is bytes else str(value).encode(encoding) for value in values]
    if statement not in prepared and connection.prepare_threshold is not None and len(prepared) < _MAX_PREPARED:
        prepared[statement] = b"celery_ckpt_%d" % len(prepared)
        pq.send_prepare(prepared[statement], statement)
        _result(pq)
    if statement in prepared:
        pq.send_query_prepared(prepared[statement], encoded, formats)
    else:
        pq.send_query_params(statement, encoded, None, formats)
    result = _result(pq)
    return str(result.get_value(0, 0) or b"", encoding) if result.ntuples else None


def _result(pq: PGconn) -> PGresult:
    """Read to the end, which comes only after the commit. It waits in Python, for gevent and for signals."""
    while pq.flush():
        _wait(pq.socket, writing=True)
        pq.consume_input()
    results = []
    while True:
        while pq.is_busy():
            _wait(pq.socket, writing=False)
            pq.consume_input()
        if (result := pq.get_result()) is None:
            break
        if result.status not in (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK):
            raise psycopg.DatabaseError
        results.append(result)
    if pq.transaction_status != TransactionStatus.IDLE:
        raise psycopg.DatabaseError
    [result] = results
    return result


def _wait(socket: int, *, writing: bool) -> None:
    if hasattr(select, "poll"):
        poller = select.poll()
        poller.register(socket, select.POLLIN | (select.POLLOUT if writing else 0))
        poller.poll()
    else:  # eventlet removes it
        select.select([socket], [socket] if writing else [], [])

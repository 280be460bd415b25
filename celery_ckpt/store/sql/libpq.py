"""Runs one statement, in a transaction of its own, on psycopg's libpq layer. Its cursors cost as much as a flush."""

import select
from collections.abc import Sequence
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.pq import ExecStatus

_MAX_PREPARED = 100


def answer(engine: sa.Engine, statement: bytes, values: Sequence[Any]) -> str | None:
    """The one value that it selects. None if there is none, or if anything went wrong."""
    try:
        pooled = engine.raw_connection()
    except (psycopg.Error, sa.exc.SQLAlchemyError, TypeError):
        return None
    try:
        return _run(pooled.driver_connection, pooled.info, statement, values)
    except BaseException as error:
        pooled.invalidate()
        if isinstance(error, psycopg.Error | UnicodeError):
            return None
        raise
    finally:
        pooled.close()


def _run(connection: Any, memory: dict[Any, Any], statement: bytes, values: Sequence[Any]) -> str | None:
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
    return str(result.get_value(0, 0), encoding) if result.ntuples else None


def _result(pq: Any) -> Any:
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
    [result] = results
    return result


def _wait(socket: int, *, writing: bool) -> None:
    if hasattr(select, "poll"):
        poller = select.poll()
        poller.register(socket, select.POLLIN | (select.POLLOUT if writing else 0))
        poller.poll()
    else:  # eventlet removes it
        select.select([socket], [socket] if writing else [], [])

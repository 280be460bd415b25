"""Has the server end a block whose process has frozen, or its locks would hold up every other attempt."""

import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

# Runs one statement with no parameters, and returns its first row if it has one.
Execute = Callable[[str], Sequence[Any] | None]

_MYSQL_TIMEOUTS = ("wait_timeout", "net_read_timeout", "net_write_timeout")


def limit_transaction(execute: Execute, vendor: str, key: str, seconds: float) -> None:
    """Have PostgreSQL end this transaction if it stays idle. The settings end with it, so PgBouncer is safe."""
    if vendor == "postgresql":
        execute(
            f"SELECT set_config('idle_in_transaction_session_timeout', '{math.ceil(seconds * 1000)}', true), "
            f"set_config('application_name', '{_tag(key)}', true)"
        )


@contextmanager
def limited_session(execute: Execute, vendor: str, seconds: float) -> Iterator[None]:
    """Shorten a MySQL connection's timeouts inside the block, since MySQL has none for an idle transaction."""
    if vendor not in ("mysql", "mariadb"):
        yield
        return
    own = execute("SELECT " + ", ".join(f"@@SESSION.{name}" for name in _MYSQL_TIMEOUTS)) or ()
    execute(_set([math.ceil(seconds)] * len(own)))
    try:
        yield
    finally:
        with suppress(Exception):  # the connection is lost, and its settings with it
            execute(_set(own))


def evict(execute: Execute, vendor: str, key: str, seconds: float) -> None:
    """End a PostgreSQL transaction on this key whose client froze in the middle of a statement.

    No timeout ends that.
    """
    if vendor == "postgresql":
        execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            f"WHERE usename = session_user AND application_name = '{_tag(key)}' "
            "AND state = 'active' AND wait_event IN ('ClientRead', 'ClientWrite') "
            f"AND clock_timestamp() - query_start > {seconds / 2:f} * interval '1 second'"
        )


def _tag(key: str) -> str:
    return f"celery_ckpt {uuid.UUID(key)}"


def _set(seconds: Sequence[float]) -> str:
    return "SET " + ", ".join(f"SESSION {name} = {int(n)}" for name, n in zip(_MYSQL_TIMEOUTS, seconds, strict=True))

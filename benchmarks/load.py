"""What a store's server has done so far."""

from contextlib import suppress

import psutil

from tests.support.servers.redis import Redis
from tests.support.servers.sql import Postgres

COLUMNS = ("Server CPU, ms", "Durable writes", "Log, kB", "Growth, kB")


def cpu_seconds(pid: int) -> float:
    """With its children, also those that have ended."""
    first = psutil.Process(pid)
    while first.is_running():
        with suppress(psutil.NoSuchProcess):  # a child has just ended, and its time has gone to its parent
            return sum(sum(process.cpu_times()[:4]) for process in (first, *first.children(recursive=True)))
    raise psutil.NoSuchProcess(pid)


def of_postgres(server: Postgres) -> tuple[float, ...]:
    with server.connect() as connection:
        writes, log, size = connection.execute(
            "SELECT txid_current(), pg_current_wal_lsn() - '0/0', sum(pg_database_size(oid)) FROM pg_database"
        ).fetchone()
    return 1000 * cpu_seconds(server.process.pid), float(writes), float(log) / 1000, float(size) / 1000


def of_redis(server: Redis) -> tuple[float, ...]:
    with server.client() as client:
        # A rewrite of the log would shorten it.
        client.config_set("auto-aof-rewrite-percentage", 0)
        info = client.info("all")
    # A script that changes anything is one MULTI in the log.
    writes = sum(log.read_bytes().count(b"\r\nMULTI\r\n") for log in server.folder.glob("appendonlydir/*.incr.aof"))
    return 1000 * cpu_seconds(server.process.pid), writes, info["aof_current_size"] / 1000, info["used_memory"] / 1000

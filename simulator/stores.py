"""Opens a real store whose server reads the virtual clock, and whose every round trip can go wrong.

The product's statements and scripts run as they are. Each server is only given another source of time.
"""

import sqlite3
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from hashlib import sha1
from typing import TypeVar
from unittest.mock import patch

import redis
import sqlalchemy as sa

from celery_ckpt.errors import StoreRefused, StoreUnavailable
from celery_ckpt.settings import Settings
from celery_ckpt.store.factory import open_store
from celery_ckpt.store.redis import server as redis_server
from celery_ckpt.store.sql import tables
from simulator.faults import ROUND_TRIP, Faults
from simulator.scheduler import Scheduler
from tests.support.servers.redis import Redis
from tests.support.servers.sql import Postgres

T = TypeVar("T")

EPOCH = 1_000_000_000.0
_KINDS = (*ROUND_TRIP, "store outage", "store refuses", "run refused", "store goes back")


class _Down(ConnectionError):
    pass


class SimulatedStore(ABC):
    """One backend, which all simulated processes share. It keeps nothing between two calls but its connections."""

    def __init__(self) -> None:
        self.down_until = 0.0
        self.refuses_until: dict[str | None, float] = {}  # for each run, and for all of them under None
        self.restores = 0
        self._stack = ExitStack()
        self._scheduler: Scheduler | None = None
        self._faults: Faults

    def __enter__(self) -> "SimulatedStore":
        with self._stack:
            # The server's own timeouts run on real time, and a long lease keeps them out of the way.
            self.backend = open_store(Settings(store_url=self._start(), lease=3600)).backend
            self._stack.callback(self.backend.close)
            self._intercept()
            self._refuse_on_cue("claim", lambda claim: claim.ticket.run)
            self._refuse_on_cue("save_boundary", lambda run_id, _: run_id)
            self._refuse_on_cue("change_run", lambda write: write.run_id)
            self.backend.identity()
            self._empty = self.copy()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def reset(self, scheduler: Scheduler, faults: Faults) -> None:
        """Empty the store for a new simulation."""
        self._scheduler, self._faults, self.down_until = scheduler, faults, 0.0
        self.refuses_until = {}
        self.restore(self._empty)

    @abstractmethod
    def copy(self) -> object:
        """Return a backup of the whole store."""

    @abstractmethod
    def restore(self, copy: object) -> None:
        """Replace all that the store holds with a backup."""

    @abstractmethod
    def _start(self) -> str:
        """Start the server, and return the store's URL."""

    @abstractmethod
    def _intercept(self) -> None:
        """Route the backend's round trips through the faults."""

    @abstractmethod
    def _set_clock(self) -> None:
        """Tell the server the virtual time."""

    @property
    def _time(self) -> float:
        return EPOCH + (self._scheduler.now if self._scheduler else 0.0)

    @property
    def _is_simulated(self) -> bool:
        return bool(self._scheduler and self._scheduler.current)

    def _refuse_on_cue(self, name: str, run_of: Callable[..., str]) -> None:
        """Have a guarded operation fail as it does on a full disk, or under a trigger that rejects one run's rows."""
        operation = getattr(self.backend, name)

        def refusing(*arguments: object) -> object:
            until = max(self.refuses_until.get(scope, 0.0) for scope in (None, run_of(*arguments)))
            if self._is_simulated and self._scheduler.now < until:
                self._scheduler.sleep(0.001)
                raise StoreRefused("The simulated store refuses this write.")
            return operation(*arguments)

        setattr(self.backend, name, refusing)

    def _arrive(self, restores: int) -> None:
        """Let a request in, unless the server is down or is no longer the one that it was sent to."""
        if self._scheduler.now < self.down_until or restores != self.restores:
            raise _Down
        self._set_clock()

    def _call(self, work: Callable[[], T]) -> T:
        """Make one round trip. Raise `_Down` if it has no reply."""
        if not self._is_simulated:
            self._set_clock()
            return work()

        def arriving(restores: int) -> T:
            self._arrive(restores)
            return work()

        return self._faults.call(_operation(), _KINDS, partial(arriving, self.restores), _Down)


def _operation() -> str:
    """Name the running call after the outermost function of the store's package, such as `store.claim`."""
    frame, name = sys._getframe(), "call"
    while frame and not (
        (module := frame.f_globals["__name__"]).startswith("celery_ckpt.") and ".store." not in module
    ):
        name = frame.f_code.co_name if module.startswith("celery_ckpt.store.") else name
        frame = frame.f_back
    return f"store.{name}"


class _SqlStore(SimulatedStore):
    def _intercept(self) -> None:
        database = self.backend.database
        database.transaction = partial(self._transaction, database.transaction)

    @contextmanager
    def _transaction(self, transaction: Callable, access: str) -> Iterator[sa.Connection]:
        # A transaction holds its locks to the end, so to every other process it is one step.
        with self._round_trip(), transaction(access) as connection:
            yield connection

    @contextmanager
    def _round_trip(self) -> Iterator[None]:
        try:
            with ExitStack() as stack:
                if self._is_simulated:
                    stack.enter_context(self._faults.round_trip(*self._faults.draw(_operation(), _KINDS), _Down))
                    self._arrive(self.restores)
                else:
                    self._set_clock()
                yield
        except _Down:
            raise StoreUnavailable("The simulated store did not answer.") from None


class SqliteStore(_SqlStore):
    def _start(self) -> str:
        self._path = f"{self._stack.enter_context(tempfile.TemporaryDirectory())}/store.db"
        return f"sqlite:///{self._path}"

    def _intercept(self) -> None:
        def add_clock(connection: sqlite3.Connection, _: object) -> None:
            connection.create_function("julianday", 1, lambda _: self._time / 86400 + 2440587.5)

        sa.event.listen(self.backend.database.engine, "connect", add_clock)
        super()._intercept()

    def _set_clock(self) -> None:
        """Do nothing: SQLite calls back for the time."""

    def copy(self) -> sqlite3.Connection:
        copy = sqlite3.connect(":memory:")
        with closing(sqlite3.connect(self._path)) as file:
            file.backup(copy)
        return copy

    def restore(self, copy: sqlite3.Connection) -> None:
        with closing(sqlite3.connect(self._path)) as file:
            copy.backup(file)
        if copy is not self._empty:
            copy.close()


class PostgresStore(_SqlStore):
    def _start(self) -> str:
        server = self._stack.enter_context(Postgres())
        self._admin = self._stack.enter_context(server.connect())
        for statement in (
            # New statistics would change the plans, and with them the order of rows that tie.
            "ALTER SYSTEM SET autovacuum = off",
            "SELECT pg_reload_conf()",
            # A sequence, because every transaction sees its latest value. A schema before pg_catalog hides its names.
            "CREATE SEQUENCE microseconds",
            "CREATE FUNCTION clock_timestamp() RETURNS timestamptz LANGUAGE sql"
            " AS $$ SELECT timestamptz 'epoch' + last_value * interval '1 microsecond' FROM microseconds $$",
            "ALTER DATABASE postgres SET search_path = public, pg_catalog",
        ):
            self._admin.execute(statement)
        return f"postgresql+psycopg://postgres@127.0.0.1:{server.port}/postgres"

    def _intercept(self) -> None:
        super()._intercept()
        database, call = self.backend.database, self.backend.database.call

        def calling(*arguments: object) -> object:
            with self._round_trip():
                return call(*arguments)

        database.call = calling

    def _set_clock(self) -> None:
        self._admin.pgconn.exec_(b"SELECT setval('microseconds', %d)" % round(self._time * 1e6))

    def copy(self) -> dict[str, bytes]:
        found = {}
        for table in tables.metadata.sorted_tables:
            with self._admin.cursor().copy(f"COPY {table.name} TO STDOUT (FORMAT binary)") as rows:
                found[table.name] = b"".join(map(bytes, rows))
        return found

    def restore(self, copy: dict[str, bytes]) -> None:
        self._admin.execute(f"TRUNCATE {', '.join(copy)} {'RESTART IDENTITY' if copy is self._empty else ''}")
        for name, data in copy.items():
            with self._admin.cursor().copy(f"COPY {name} FROM STDIN (FORMAT binary)") as rows:
                rows.write(data)


class RedisStore(SimulatedStore):
    def _start(self) -> str:
        # A small hash keeps its fields in order. A large one's order differs from server to server.
        server = Redis("--hash-max-listpack-entries", 1 << 20, "--hash-max-listpack-value", 1 << 20)
        self._admin = self._stack.enter_context(self._stack.enter_context(server).client())
        scripts = {
            name: script.replace(b"redis.call('TIME')", b"redis.call('HMGET', 'clock', 's', 'us')")
            for name, script in redis_server._SCRIPTS.items()
        }
        digests = {name: sha1(script).hexdigest() for name, script in scripts.items()}
        self._stack.enter_context(patch.multiple(redis_server, _SCRIPTS=scripts, _DIGESTS=digests))
        for script in scripts.values():
            self._admin.script_load(script)
        return server.url()

    def _intercept(self) -> None:
        # A transaction is several commands here, and others come between them.
        with self.backend.server.client() as client:
            client.execute_command = partial(self._command, client.execute_command)
        self.backend.hazards = list

    def _command(self, execute: Callable, *command: object, **options: object) -> object:
        try:
            return self._call(partial(execute, *command, **options))
        except _Down:
            raise redis.ConnectionError("The simulated store did not answer.") from None

    def _set_clock(self) -> None:
        seconds, microseconds = divmod(round(self._time * 1e6), 10**6)
        self._admin.hset("clock", mapping={"s": seconds, "us": microseconds})

    def copy(self) -> dict[bytes, bytes]:
        return {key: self._admin.dump(key) for key in self._admin.keys()}  # noqa: SIM118

    def restore(self, copy: dict[bytes, bytes]) -> None:
        self._admin.flushall()
        for key, data in copy.items():
            self._admin.restore(key, 0, data)


STORES = {"sqlite": SqliteStore, "postgres": PostgresStore, "redis": RedisStore}

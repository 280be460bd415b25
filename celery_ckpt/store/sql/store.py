"""The store protocol on SQL: each operation is a transaction."""

import os
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import sqlalchemy as sa

from celery_ckpt.errors import InvalidSetting
from celery_ckpt.model.records import Event, Lane, Link, RunRecord, Snapshot, ValueKind
from celery_ckpt.model.requests import (
    Amendment,
    Change,
    Claim,
    Claimed,
    Dispatch,
    Heartbeat,
    Outcome,
    Receipt,
    Submission,
)
from celery_ckpt.model.states import RunState
from celery_ckpt.settings import Settings
from celery_ckpt.store.sql import attempts, lanes, outbox, runs, schema
from celery_ckpt.store.sql.database import Database
from celery_ckpt.store.sql.postgres import Postgres
from celery_ckpt.store.sql.session import Session
from celery_ckpt.store.sql.sqlite import Sqlite

# Alembic keeps its context in a module global. Keyed by process, so that a child inherits no held lock.
_preparing: dict[int, threading.Lock] = {}


class SqlStore:
    def __init__(self, settings: Settings) -> None:
        self.database = _database(settings)
        self._settings = settings
        self._identity: str | None = None
        self._lanes: set[str] = set()

    def identity(self) -> str:
        if self._identity is None:
            with _preparing.setdefault(os.getpid(), threading.Lock()):
                self._identity = self._identity or schema.prepare(self.database, migrate=self._settings.auto_migrate)
        return self._identity

    def close(self) -> None:
        self.database.close()

    def create(self, submission: Submission, grace: float) -> Change | None:
        with self._session(write=True) as session:
            return runs.create(session, submission, grace)

    def read(self, run_id: str, links: Collection[str] | None = None) -> Snapshot:
        with self._session(write=False) as session:
            run = session.run(run_id)
            return Snapshot(run.record, tuple(run.links(links)), session.now())

    def values(self, run_id: str, kind: ValueKind, links: Collection[str]) -> dict[str, bytes]:
        with self._session(write=False) as session:
            return {link: data for (link, _), data in session.run(run_id).values(links, [kind]).items()}

    def history(self, run_id: str) -> list[Event]:
        with self._session(write=False) as session:
            return runs.history(session, run_id)

    def runs(self, state: RunState | None, limit: int) -> list[RunRecord]:
        with self._session(write=False) as session:
            return runs.newest(session, state, limit)

    def amend(self, amendment: Amendment, grace: float) -> Change | None:
        with self._session(write=True) as session:
            return runs.amend(session, amendment, grace)

    def claim(self, claim: Claim) -> Claimed | None:
        with self._session(write=True) as session:
            return attempts.claim(session, claim)

    def finish(
        self, run_id: str, link: str, token: str, outcome: Outcome, grace: float, *, if_lapsed: bool = False
    ) -> Change | None:
        with self._session(write=True) as session:
            return attempts.finish(session, run_id, link, token, outcome, grace, if_lapsed)

    def heartbeat(self, beat: Heartbeat) -> float:
        # An idle worker takes the write lock too: that is how it learns that others could renew.
        with self._session(write=True) as session:
            now = session.now()
            outbox.renew(session, beat, now)
        if beat.marks:
            # Lanes are shared, so waiting for one must not hold up the renewals above.
            self._register(beat.marks)
            with self._session(write=True) as session:
                lanes.advance(session, beat, now)
        return now

    def lapsed(self, limit: int) -> list[tuple[str, Link]]:
        with self._session(write=False) as session:
            return attempts.lapsed(session, limit)

    def take_due(self, limit: int, grace: float) -> list[Dispatch]:
        with self._session(write=True) as session:
            return outbox.take_due(session, limit, grace)

    def sent(self, receipts: Sequence[Receipt]) -> None:
        self._register(receipt.ticket.lane for receipt in receipts)
        with self._session(write=True) as session:
            outbox.sent(session, receipts)

    def overdue_lanes(self) -> list[Lane]:
        with self._session(write=False) as session:
            return lanes.overdue(session)

    def resend_overtaken(self, lane: str, sent_before: float, limit: int) -> int:
        with self._session(write=True) as session:
            return lanes.resend_overtaken(session, lane, sent_before, limit)

    def resend_probe(self, lane: str, next_probe_after: float) -> bool:
        with self._session(write=True) as session:
            return lanes.resend_probe(session, lane, next_probe_after)

    def take_unannounced(self, limit: int, grace: float) -> list[str]:
        with self._session(write=True) as session:
            return outbox.take_unannounced(session, limit, grace)

    def announced(self, run_id: str, state_revision: int) -> None:
        with self._session(write=True) as session:
            outbox.announced(session, run_id, state_revision)

    def _register(self, names: Iterable[str]) -> None:
        if new := set(names) - self._lanes:
            with self._session(write=True) as session:
                lanes.register(session, new)
            self._lanes |= new

    @contextmanager
    def _session(self, *, write: bool) -> Iterator[Session]:
        self.identity()
        with self.database.transaction(write=write) as connection:
            yield Session(self.database, connection, self._settings.namespace)


def _database(settings: Settings) -> Database:
    try:
        url = sa.make_url(settings.store_url)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    # An unescaped @ in a password leaves the rest of it in the host, which errors would show.
    if url is not None and "@" not in (url.host or ""):
        if url.get_backend_name() == "sqlite":
            return Sqlite(url, settings)
        if url.get_backend_name() == "postgresql":
            return Postgres(url, settings)
    raise InvalidSetting(
        "ckpt_store_url is not a SQLite or PostgreSQL URL. Write it as 'sqlite:///ckpt.db' or "
        "'postgresql+psycopg://user:password@host/database', with the password percent-encoded."
    )

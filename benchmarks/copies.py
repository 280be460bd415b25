"""Fills a store with copies of one finished run."""

from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from celery_ckpt.model.formats import RUN
from celery_ckpt.store.redis import layout
from celery_ckpt.store.sql import tables
from tests.support.servers.redis import DurableRedis
from tests.support.servers.sql import Postgres

MODEL = "model"


def copy_in_postgres(backend: Any, url: str, copies: int) -> None:
    """Each a second older than the last, with its links, values and history."""
    with sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool).connect() as connection:
        model = connection.scalar(sa.select(tables.runs.c.pk).filter_by(id=MODEL))
        older = {name: f"{name} - n" for name in ("created_at", "updated_at", "shelved_at")}
        for copied in (tables.runs, tables.links, tables.values, tables.events):
            key = "pk" if copied is tables.runs else "run_pk"
            changed = {key: "1000 + n"} | (older | {"id": "'copy ' || n"} if copied is tables.runs else {})
            names = [column.name for column in copied.c if column.name != "pk" or copied is tables.runs]
            columns, values = (", ".join(known.get(name, f'"{name}"') for name in names) for known in ({}, changed))
            connection.exec_driver_sql(
                f"INSERT INTO {copied.name} ({columns}) SELECT {values} "
                f"FROM generate_series(1, {copies}) AS n, {copied.name} WHERE {key} = {model}"
            )
        # What a store that had grown over months would have done long ago.
        for statement in ("SELECT setval('ckpt_runs_pk_seq', max(pk)) FROM ckpt_runs", "VACUUM ANALYZE", "CHECKPOINT"):
            connection.exec_driver_sql(statement)


def copy_in_redis(backend: Any, url: str, copies: int) -> None:
    [record] = backend.records([MODEL])
    with backend.server.client() as client, client.pipeline(transaction=False) as batch:
        fields = client.hgetall(backend.keys.run(MODEL))
        for n in range(1, copies + 1):
            copy = replace(record, id=f"copy {n}", created_at=record.created_at - n, updated_at=record.updated_at - n)
            stored = layout.dump(RUN.dump(copy))
            batch.hset(backend.keys.run(copy.id), mapping=fields | {layout.RUN.encode(): stored})
            for index, score in backend.keys.indexes_of(copy).items():
                batch.zadd(index, {copy.id: score})
            if n % 1000 == 0 or n == copies:
                batch.execute()


FILLED = (("PostgreSQL", Postgres, copy_in_postgres, 1_000_000), ("Redis", DurableRedis, copy_in_redis, 100_000))

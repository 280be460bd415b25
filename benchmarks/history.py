"""What an operator's reads and a sweep cost with many finished runs, and with a tenth as many."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from benchmarks import apps
from benchmarks.timing import interleaved, seconds, table
from celery_ckpt import Run, chain
from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.dashboard import create_app
from celery_ckpt.maintenance.inflight import InFlight
from celery_ckpt.maintenance.leases import LeaseKeeper
from celery_ckpt.maintenance.pruner import Pruner
from celery_ckpt.maintenance.sweeper import Sweeper
from celery_ckpt.model.formats import RUN
from celery_ckpt.store.redis import layout
from celery_ckpt.store.sql import tables
from tests.support.servers.redis import DurableRedis
from tests.support.servers.sql import Postgres

MODEL, FAILED = "model", 20


def _copy_in_postgres(backend: Any, url: str, copies: int) -> None:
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
        connection.exec_driver_sql("ANALYZE")


def _copy_in_redis(backend: Any, url: str, copies: int) -> None:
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


def _reads(stack: ExitStack, store: dict[str, Any], copy: Callable[..., None], size: int) -> dict[str, Any]:
    tasks = apps.make(store | {"task_always_eager": True, "broker_url": "memory://", "ckpt_retention": 10**8})
    app, engine = tasks.app, engine_of(tasks.app)
    stack.callback(engine.store.close)
    chain(tasks.link.s(), tasks.link.s()).apply_async(run_id=MODEL).get()
    for number in range(FAILED):
        chain(tasks.steps.s("no number")).apply_async(run_id=f"failed {number}")
    copy(engine.store.backend, store["ckpt_store_url"], size)
    assert Run(f"copy {size // 2}", app).get() == apps.RESULT
    browser = create_app(app, authorize=lambda request: "bench").test_client()
    rounds = (
        Sweeper(engine, {}).sweep,
        LeaseKeeper(engine, InFlight(), lambda: None).beat,
        partial(engine.store.lapsed, 50),
        Pruner(engine).sweep,
    )

    def page(path: str) -> None:
        assert browser.get(path).status_code == 200

    return {
        "the list": partial(page, "/"),
        "a run's page": partial(page, f"/run?id=copy+{size // 2}"),
        "a metrics scrape": partial(page, "/metrics"),
        "a sweep": lambda: [work() for work in rounds],
    }


def main() -> None:
    rows = []
    for name, kind, copy, size in (
        ("PostgreSQL", Postgres, _copy_in_postgres, 1_000_000),
        ("Redis", DurableRedis, _copy_in_redis, 100_000),
    ):
        with ExitStack() as stack:
            sizes = (size // 10, size)
            reads = {n: _reads(stack, stack.enter_context(kind()).new_store(), copy, n) for n in sizes}
            found = interleaved(
                {(what, n): partial(seconds, read) for n in sizes for what, read in reads[n].items()}, 50, 10
            )
        for what in reads[size]:
            few, many = (found[what, n].median for n in sizes)
            rows.append([f"{name}, {size:,}: {what}", few, many, many / few])
    table("With many finished runs, median ms", ["", "With a tenth", "With all", "Ratio, at most 2"], rows)

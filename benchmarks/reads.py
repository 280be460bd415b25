"""What an app's reads cost: a page of `find_runs` among many runs, `progress()` of a large run, and `aget()`."""

import asyncio
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from benchmarks import apps
from benchmarks.timing import interleaved, seconds, table
from celery_ckpt import Run, chain, find_runs, group
from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.engine import outbox
from celery_ckpt.engine.attempt import claim, new_claim
from celery_ckpt.model.tags import tag_terms
from celery_ckpt.ops.queries import Filter, list_runs
from celery_ckpt.settings import TaskOptions
from celery_ckpt.store.redis import layout
from celery_ckpt.store.sql import tables
from tests.support.servers.redis import DurableRedis
from tests.support.servers.sql import MariaDb, Postgres

SERVERS = {"PostgreSQL": Postgres, "MariaDB": MariaDb, "Redis": DurableRedis, "SQLite": None}
RUNS, LINKS, WAITERS = (100_000, 1_000_000), (50, 50_000), 1000
PAGE, TENANTS, RUNS_OF_A_CUSTOMER, RUNNING = 100, 10, 200, 8
MODEL, CHUNK = "model", 10_000


def deploy(stack: ExitStack, store: str) -> Any:
    """The tasks of an app on a new server. Nothing takes its messages."""
    if kind := SERVERS[store]:
        conf = stack.enter_context(kind()).new_store()
    else:
        conf = {"ckpt_store_url": f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/ckpt.db"}
    tasks = apps.make(conf | {"broker_url": "memory://", "result_backend": None, "ckpt_lease": 3600})
    stack.callback(lambda: engine_of(tasks.app).store.close())
    return tasks


def _terms(number: int, size: int, task: str) -> list[tuple[str, str]]:
    """A tenant has a tenth of all runs, and a customer 200 from all times."""
    tags = {"tenant": str(number % TENANTS), "customer": str(number % (size // RUNS_OF_A_CUSTOMER))}
    return [*tag_terms(tags), ("task", task)]


def _copy_in_sql(backend: Any, size: int, task: str) -> None:
    """Copy the model's record and index it, each a second older than the last. No read here needs its links."""
    runs, numbers = tables.runs, sa.Table("numbers", sa.MetaData(), sa.Column("n", sa.Integer))
    [model], namespace = backend.records([MODEL]), backend._namespace
    with backend.database.transaction("write") as connection:
        numbers.create(connection)
        connection.execute(numbers.insert(), [{"n": n} for n in range(CHUNK)])
    for first in range(0, size, CHUNK):
        number = numbers.c.n + first
        own = {"pk": number + 1000, "id": sa.cast(number, sa.String(10))}
        own |= {name: runs.c[name] - number for name in ("created_at", "updated_at")}
        copies = sa.select(*(own.get(column.name, column) for column in runs.c)).select_from(
            runs.join(numbers, sa.true())
        )
        terms = [
            {"run_pk": n + 1000, "kind": kind, "name": name, "namespace": namespace, "created_at": model.created_at - n}
            for n in range(first, first + CHUNK)
            for kind, name in _terms(n, size, task)
        ]
        with backend.database.transaction("write") as connection:
            connection.execute(runs.insert().from_select(list(runs.c), copies.where(runs.c.id == MODEL)))
            connection.execute(tables.terms.insert(), terms)
    if backend.database.engine.name == "postgresql":
        with backend.database.transaction("statement") as connection:
            connection.exec_driver_sql("ANALYZE")  # as autovacuum would have


def _copy_in_redis(backend: Any, size: int, task: str) -> None:
    [model], keys = backend.records([MODEL]), backend.keys
    with backend.server.client() as client, client.pipeline(transaction=False) as batch:
        for first in range(0, size, CHUNK):
            indexes: dict[str, dict[str, float]] = defaultdict(dict)
            for n in range(first, first + CHUNK):
                copy = replace(model, id=str(n), created_at=model.created_at - n, updated_at=model.created_at - n)
                batch.hset(keys.run(copy.id), layout.RUN, layout.dump_run(copy))
                for index in (keys.runs(None), keys.runs(copy.state), *map(keys.term, _terms(n, size, task))):
                    indexes[index][copy.id] = copy.created_at
            for index, members in indexes.items():
                batch.zadd(index, members)
            batch.execute()


def _pages(stack: ExitStack, store: str, size: int) -> dict[str, Callable[[], None]]:
    tasks = deploy(stack, store)
    app = tasks.app
    app.conf.task_always_eager = True
    chain(tasks.link.s()).apply_async(run_id=MODEL).get()
    (_copy_in_redis if store == "Redis" else _copy_in_sql)(engine_of(app).store.backend, size, tasks.link.name)

    def page(length: int, **filters: Any) -> None:
        assert len(list(find_runs(app, limit=PAGE, **filters))) == length

    def changed() -> None:
        assert list_runs(app, Filter(updated_within=time.time() - newest + 50), limit=PAGE)

    newest = Run(MODEL, app).status().created_at.timestamp()
    return {
        "a tenant's tag": partial(page, PAGE, tags={"tenant": "3"}),
        "a customer's tag": partial(page, PAGE, tags={"customer": "3"}),
        "both tags": partial(page, PAGE, tags={"tenant": "3", "customer": "3"}),
        "a tenant's tag, and a state that none has": partial(page, 0, tags={"tenant": "3"}, state="FAILURE"),
        "a task that all have": partial(page, PAGE, task=tasks.link.name),
        "a task that none has": partial(page, 0, task="other"),
        "the last minute's changes": changed,
    }


def finding(store: str) -> dict[str, tuple[float, float]]:
    with ExitStack() as stack:
        pages = {size: _pages(stack, store, size) for size in RUNS}
        trials = {(what, size): partial(seconds, read) for size in RUNS for what, read in pages[size].items()}
        found = interleaved(trials, 50, 10)
    return {what: (found[what, RUNS[0]].median, found[what, RUNS[1]].median) for what in pages[RUNS[0]]}


def progress(store: str) -> tuple[float, float]:
    def read(run: Run, size: int) -> None:
        found = run.progress()
        assert (found.total, len(found.running)) == (size, RUNNING)

    with ExitStack() as stack:
        trials = {}
        for size in LINKS:
            tasks = deploy(stack, store)
            run, engine = group(tasks.link.s() for _ in range(size - 1)).apply_async(), engine_of(tasks.app)
            for link in engine.store.read(run.id).links[:RUNNING]:
                ticket = outbox.ticket_for(engine, run.id, link, 0.0)
                assert claim(engine, new_claim(engine, ticket, link.name, "bench", TaskOptions()))
            trials[size] = partial(seconds, read, run, size - 1)
        found = interleaved(trials, 200, 20)
    return found[LINKS[0]].median, found[LINKS[1]].median


def waiting(store: str) -> list[object]:
    """The most connections and threads that the waiters have at once, and their share of a core."""
    with ExitStack() as stack:
        tasks = deploy(stack, store)
        runs = [chain(tasks.link.s()).apply_async() for _ in range(WAITERS)]
        backend = engine_of(tasks.app).store.backend

        def connections() -> int:
            if store == "Redis":
                with backend.server.client() as client:
                    return len(client.client_list())
            with backend.database.transaction("statement") as connection:
                query = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"
                return connection.exec_driver_sql(query).scalar_one()

        async def wait() -> list[object]:
            threads, began, used = threading.active_count(), time.monotonic(), time.process_time()
            waiters = [asyncio.create_task(run.aget(propagate=False)) for run in runs]
            counts = []
            for _ in range(50):
                await asyncio.sleep(0.2)
                counts.append((connections(), threading.active_count() - threads))
            share = (time.process_time() - used) / (time.monotonic() - began)
            await asyncio.to_thread(lambda: [run.cancel() for run in runs])
            assert all(isinstance(outcome, Exception) for outcome in await asyncio.gather(*waiters))
            return [*map(max, zip(*counts, strict=True)), share]

        return asyncio.run(wait())


def main() -> None:
    head = ["", "Small", "Large", "Ratio, at most 2"]
    rows = [[store, *(times := progress(store)), times[1] / times[0]] for store in SERVERS]
    table(f"progress() of {LINKS[0]:,} and {LINKS[1]:,} links, median ms", head, rows)
    rows = [[store, *waiting(store)] for store in ("PostgreSQL", "Redis")]
    table(f"{WAITERS:,} aget() waiters", ["", "Connections, with the count's own", "Threads", "Share of a core"], rows)
    for store in SERVERS:
        rows = [[what, few, many, many / few] for what, (few, many) in finding(store).items()]
        table(f"{store}: a page among {RUNS[0]:,} and {RUNS[1]:,} runs, median ms", head, rows)

"""How many links one store serves for each core of its server. Processes call its operations, with no broker."""

import multiprocessing
import statistics
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import apps
from benchmarks.contestants import BareCommit
from benchmarks.copies import FILLED, MODEL
from benchmarks.load import cpu_seconds
from benchmarks.timing import table
from celery_ckpt import chain
from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.catalog import options_of
from celery_ckpt.canvas.submit import Prepared
from celery_ckpt.engine.attempt import new_claim
from celery_ckpt.engine.outbox import ticket_for
from celery_ckpt.model.commands import Outcome
from celery_ckpt.model.records import Event, Snapshot

CONNECTIONS = (1, 8, 64)
LENGTH, ROUNDS, SECONDS, WARM_UP = 40, 3, 3.0, 8
_FORK = multiprocessing.get_context("fork")
# Yields after each link.
Work = Callable[[], Iterator[None]]


def _links(tasks: Any) -> Iterator[None]:
    """Stores runs, and claims and commits their links as a worker does."""
    engine, options = engine_of(tasks.app), options_of(tasks.link)
    store, grace = engine.store, engine.settings.grace
    submission = Prepared(tasks.app, chain([tasks.link.s() for _ in range(LENGTH)]))._submission
    outcome = Outcome(
        state="SUCCESS", event=Event("committed", "bench"), result=engine.codec.encode(apps.RESULT, "json")[0]
    )
    while True:
        change = store.create(replace(submission, run_id=str(uuid.uuid4())), grace)
        while change.messages:
            [message] = change.messages
            ticket = replace(ticket_for(engine, message.run_id, message.link, message.stamp), lane="lane")
            claim = new_claim(engine, ticket, uuid.uuid4().hex, "bench", options)
            claimed = store.claim(claim)
            seen = Snapshot(claimed.run, (claimed.link,), message.stamp)
            change = store.complete(ticket.run, ticket.link, claim.token, outcome, grace, seen=seen)
            yield
        assert change.run.state == "SUCCESS"


def _bare_commits(bare: BareCommit) -> Iterator[None]:
    while True:
        yield bare.steps(2)


def _drive(work: Work, counts: Any, place: int) -> None:
    for _ in work():
        counts[place] += 1


def _measure(server: Any, work: Work, connections: int) -> tuple[float, float]:
    """Links a second, and for each second of the server's CPU."""
    counts = _FORK.RawArray("q", connections)
    drivers = [_FORK.Process(target=_drive, args=(work, counts, place)) for place in range(connections)]
    with ExitStack() as stack:
        for driver in drivers:
            driver.start()
            stack.callback(driver.join)
            stack.callback(driver.kill)
        while min(counts) < WARM_UP:
            assert all(driver.is_alive() for driver in drivers)
            time.sleep(0.05)
        samples = []
        for pause in (SECONDS, 0):
            samples.append((sum(counts), time.perf_counter(), cpu_seconds(server.process.pid)))
            time.sleep(pause)
        assert all(driver.is_alive() for driver in drivers)
    links, seconds, cpu = (after - before for before, after in zip(*samples, strict=True))
    return links / seconds, links / cpu


def _store(server: Any, copy: Callable[..., None], size: int) -> Work:
    store = server.new_store() | {"broker_url": "memory://"}
    eager = apps.make(store | {"task_always_eager": True})
    chain(eager.link.s(), eager.link.s()).apply_async(run_id=MODEL).get()
    if size:
        copy(engine_of(eager.app).store.backend, store["ckpt_store_url"], size)
    engine_of(eager.app).store.close()
    return partial(_links, apps.make(store))


def main() -> None:
    found = defaultdict(list)
    for name, kind, copy, size in FILLED:
        with kind() as empty, kind() as full:
            works = {
                f"{name}, empty": (empty, _store(empty, copy, 0)),
                f"{name}, {size:,} finished runs": (full, _store(full, copy, size)),
            }
            if name == "PostgreSQL":
                works["two bare commits"] = (empty, partial(_bare_commits, BareCommit(empty)))
            for connections in CONNECTIONS * ROUNDS:
                for label, (server, work) in works.items():
                    found[label, connections].append(_measure(server, work, connections))

    def cell(samples: list[tuple[float, float]]) -> str:
        rate, for_a_core = map(statistics.median, zip(*samples, strict=True))
        return f"{for_a_core:,.0f} ({rate:,.0f})"

    rows = [[label, *(cell(found[label, n]) for n in CONNECTIONS)] for label in dict.fromkeys(k[0] for k in found)]
    table("Links a second for each core of the server (and as reached)", ["Connections", *map(str, CONNECTIONS)], rows)

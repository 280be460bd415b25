"""What an operator's reads and a sweep cost with many finished runs, and with a tenth as many."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from benchmarks import apps
from benchmarks.copies import FILLED, MODEL
from benchmarks.timing import interleaved, seconds, table
from celery_ckpt import Run, chain
from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.dashboard import create_app
from celery_ckpt.maintenance.inflight import InFlight
from celery_ckpt.maintenance.leases import LeaseKeeper
from celery_ckpt.maintenance.pruner import Pruner
from celery_ckpt.maintenance.sweeper import Sweeper

FAILED = 20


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
    for name, kind, copy, size in FILLED:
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

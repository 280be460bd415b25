"""Where a link's CPU time goes, on PostgreSQL, beside a stock link that makes two bare commits."""

import os
import time
from collections import Counter
from contextlib import ExitStack

import psutil

from benchmarks.contestants import Floors, OnCelery
from benchmarks.field import Field
from benchmarks.load import cpu_seconds
from benchmarks.speed import LENGTH
from benchmarks.timing import table

ROUNDS, RUNS = 10, 5


def _used(field: Field, site: OnCelery) -> Counter[str]:
    stages = Counter(site.tasks.app.send_task("stages").get(timeout=60))
    main = sum(psutil.Process(site.worker.pid).cpu_times()[:2])
    return Counter(
        {
            "the sender": sum(os.times()[:2]),
            "the broker": cpu_seconds(field.broker.process.pid),
            "PostgreSQL": cpu_seconds(field.postgres.process.pid),
            "the worker's main process": main,
            **{f"child: {name}": seconds for name, seconds in stages.items()},
            "child: the rest": cpu_seconds(site.worker.pid) - main - stages.total(),
            "from submit to result": time.perf_counter(),
        }
    )


def report(field: Field) -> None:
    with ExitStack() as stack:
        sites = {
            name: kind(stack, field.folder, f"timed{number}", like.conf, module="benchmarks.timed_app")
            for number, (name, kind, like) in enumerate(
                [("Stock, two commits", Floors, field.floors), ("Ours", OnCelery, field.ours["PostgreSQL"])]
            )
        }
        found: dict[str, Counter[str]] = {name: Counter() for name in sites}
        for number in range(ROUNDS + 1):
            for name, site in sites.items():
                before = _used(field, site)
                for _ in range(RUNS):
                    site.run(site.chain(LENGTH))
                if number:
                    found[name].update({part: now - before[part] for part, now in _used(field, site).items()})
    links = ROUNDS * RUNS * LENGTH
    rows = [[part, *(1000 * used[part] / links for used in found.values())] for part in found["Ours"]]
    table("CPU for each link, ms", ["", *found], rows)

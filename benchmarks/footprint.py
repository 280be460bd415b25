"""What the library costs when it is doing nothing."""

import statistics
import subprocess
import sys
import time

import psutil

from benchmarks.contestants import OnCelery
from benchmarks.field import Field
from benchmarks.load import cpu_seconds
from benchmarks.timing import table

IDLE_SECONDS = 30
# Prints the time of an unrelated command, and the part of it that went into loading our entry point.
_COMMAND = """
import time
began = time.perf_counter()
import importlib.metadata
load, ours = importlib.metadata.EntryPoint.load, []
def timed(point):
    before = time.perf_counter()
    found = load(point)
    if point.name == "ckpt":
        ours.append(time.perf_counter() - before)
    return found
importlib.metadata.EntryPoint.load = timed
from celery.bin.celery import celery
celery(["--version"], standalone_mode=False)
print(time.perf_counter() - began, sum(ours))
"""


def _megabytes(site: OnCelery) -> tuple[float, float]:
    """Resident in its main process, and in the largest child."""
    main = psutil.Process(site.worker.pid)
    return main.memory_info().rss / 1e6, max(child.memory_info().rss for child in main.children()) / 1e6


def report(field: Field) -> None:
    sites = {"stock": field.stock, **field.ours}
    for site in sites.values():
        # New processes, whatever the old ones have been through.
        site.restart()
        for _ in range(10):
            site.run(site.chain(40))
    time.sleep(5)
    before = {name: cpu_seconds(site.worker.pid) for name, site in sites.items()}
    time.sleep(IDLE_SECONDS)
    idle = {name: (cpu_seconds(site.worker.pid) - before[name]) / IDLE_SECONDS for name, site in sites.items()}
    stock = _megabytes(field.stock)
    rows = [
        [
            name,
            *(f"{mb:.0f} (+{mb - base:.0f})" for mb, base in zip(_megabytes(site), stock, strict=True)),
            100 * idle[name],
        ]
        for name, site in sites.items()
    ]
    table(
        "A worker. Targets: at most +40 MB, and under 1%",
        ["", "Main process, MB", "Child, MB", "Idle, % of a core"],
        rows,
    )

    runs = [subprocess.check_output([sys.executable, "-c", _COMMAND]).split()[-2:] for _ in range(15)]
    whole, ours = (1000 * statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    table("`celery --version`. Target: under 30 ms", ["In all, ms", "Ours, ms", "Share"], [[whole, ours, ours / whole]])

"""What an effect costs in a link with 10,000 and in one with 100,000, and the memory that passing them again takes."""

from pathlib import Path

import psutil

from benchmarks.rig import STORES, deployment
from benchmarks.timing import seconds
from celery_ckpt import chain
from tests.support.site import Site


def peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def measure(site: Site, size: int) -> tuple[float, float, float]:
    """Milliseconds for each effect made and for each passed, and the peak memory of a process that only passes them."""
    worker = site.worker()
    run = chain(site.tasks.many_effects.s(size)).delay()
    making = seconds(run.get, None, False)
    worker.kill()
    worker = site.worker()
    site.out.set(f"finish {size}")
    run.resume()
    passing = seconds(run.get)
    memory = max(peak_megabytes(child.pid) for child in psutil.Process(worker.container.pid).children())
    worker.kill()
    return making / size * 1000, passing / size * 1000, memory


def main() -> None:
    for store in STORES:
        with deployment(store) as site:
            small, large = measure(site, 10_000), measure(site, 100_000)
        for what, few, many in zip(("ms to make one", "ms to pass one", "MB to resume"), small, large, strict=True):
            print(f"{store}: {what}: {few:.2f} of 10,000, {many:.2f} of 100,000, ratio {many / few:.2f}")

"""What a member of a group costs, in a group of 1,000 and in one of 10,000."""

from celery import group

from benchmarks.rig import STORES, deployment
from benchmarks.timing import seconds
from celery_ckpt import chain
from tests.support.site import Site


def fan_out(site: Site, size: int) -> None:
    members = group(site.tasks.count.s(number) for number in range(size))
    assert chain(members, app=site.app).delay().get() == list(range(1, size + 1))


def main() -> None:
    for store in STORES:
        with deployment(store) as site:
            site.worker(concurrency=2)
            fan_out(site, 100)
            before, large, after = (seconds(fan_out, site, size) / size for size in (1000, 10_000, 1000))
        small = (before + after) / 2
        print(f"{store}: {small * 1000:.2f} ms in 1,000, {large * 1000:.2f} ms in 10,000, ratio {large / small:.2f}")

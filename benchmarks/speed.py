"""Links, steps, long chains, resumes and many runs at once, each from its submission to its result."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import chart, load
from benchmarks.contestants import OnCelery
from benchmarks.field import Field
from benchmarks.timing import Spread, interleaved, seconds, table

LENGTH = 40
STEPS = 100
AT_ONCE = 200


def _link(site: OnCelery, length: int, **options: Any) -> float:
    return seconds(site.run, site.chain(length, **options)) / length


def _each(work: Callable[[int], None], count: int) -> float:
    return seconds(work, count) / count


def _steps(field: Field, count: int) -> dict[Any, Callable[[], float]]:
    contestants = field.peers | {("step", store): site for store, site in field.ours.items()}
    return {name: partial(_each, contestant.steps, count) for name, contestant in contestants.items()}


def _ratios(field: Field, found: dict[Any, Spread], *rows: tuple[str, str, Any]) -> None:
    """Each row names one of ours, what it is held against, and the target."""

    def row(ours: str, other: str, target: Any) -> list[Any]:
        shares = (
            found[ours, store].median / found.get(other, found.get((other, store))).median for store in field.ours
        )
        return [f"{ours} / {other}", target, *shares]

    table("Ratios of medians", ["", "Target", *field.ours], [row(*one) for one in rows])


def _times(field: Field, title: str, found: dict[Any, Spread]) -> None:
    kinds = dict.fromkeys(name[0] for name in found if isinstance(name, tuple))
    rows = [[kind, *(found[kind, store] for store in field.ours)] for kind in kinds]
    table(f"{title}, in ms: median (99th percentile)", ["", *field.ours], rows)
    if others := {name: spread for name, spread in found.items() if isinstance(name, str)}:
        table("The others", list(others), [list(others.values())])


def links_and_steps(field: Field) -> None:
    trials = {
        "stock link": partial(_link, field.stock, LENGTH),
        "stock link, two commits": partial(_link, field.floors, LENGTH),
        "hop, two commits": partial(_each, field.floors.hops, LENGTH),
    }
    for store, site in field.ours.items():
        trials["link", store] = partial(_link, site, LENGTH)
        trials["fused link", store] = partial(_link, site, LENGTH, fuse=True)
    found = interleaved(trials | _steps(field, STEPS), rounds=30, warm_up=3)
    _times(field, f"Each of {LENGTH} links, or of {STEPS} steps", found)
    _ratios(
        field,
        found,
        ("link", "stock link", "at most 1.4"),
        ("link", "stock link, two commits", ""),
        ("link", "hop, two commits", ""),
        ("fused link", "stock link", "at most 0.6"),
        ("step", "DBOS step", "at most 0.4"),
        ("step", "Absurd step", ""),
        ("step", "bare commit", "at most 1.75"),
    )
    chart.draw(found)


def tasks_and_members(field: Field) -> None:
    trials = {
        "stock task": partial(_each, field.stock.lone_tasks, LENGTH),
        "stock member": partial(_each, field.stock.group, LENGTH),
    }
    for store, site in field.ours.items():
        trials["lone task", store] = partial(_each, site.lone_tasks, LENGTH)
        trials["member", store] = partial(_each, site.group, LENGTH)
    found = interleaved(trials, rounds=30, warm_up=3)
    _times(field, f"Each of {LENGTH}", found)
    _ratios(field, found, ("lone task", "stock task", ""), ("member", "stock member", ""))


def long_work(field: Field) -> None:
    found = interleaved(_steps(field, 1000), rounds=7)
    _times(field, "Each of 1,000", found)
    _ratios(field, found, ("step", "DBOS step", ""), ("step", "Absurd step", ""), ("step", "bare commit", ""))

    found = {}
    for store, site in field.ours.items():
        short = partial(_link, site, 100)
        before, long, after = (
            interleaved({"": trial}, rounds, warm_up=0)[""]
            for trial, rounds in ((short, 5), (partial(_link, site, 10_000), 1), (short, 5))
        )
        found["link of 100", store] = Spread((before.median + after.median) / 2, max(before.p99, after.p99))
        found["link of 10,000", store] = long
    _times(field, "Long chains", found)
    _ratios(field, found, ("link of 10,000", "link of 100", "at most 1.3"))


def resuming(field: Field) -> None:
    def resume(site: OnCelery, length: int) -> float:
        run = site.failed_after(length)
        time.sleep(0.2)  # a resume does not follow its failure at once, so nothing is warm
        return seconds(site.resume, run)

    trials = {
        (f"resume after {length:,}", store): partial(resume, site, length)
        for length in (10, 1000)
        for store, site in field.ours.items()
    }
    found = interleaved(trials, rounds=7)
    _times(field, "From resume() to the result", found)
    _ratios(field, found, ("resume after 1,000", "resume after 10", "at most 2"))


def under_load(field: Field) -> None:
    links = AT_ONCE * LENGTH

    def rate(site: OnCelery, **options: Any) -> float:
        return links / seconds(site.at_once, [site.chain(LENGTH, **options) for _ in range(AT_ONCE)])

    def used(meter: Callable[[], tuple[float, ...]], began: tuple[float, ...]) -> list[float]:
        return [(end - start) / links for start, end in zip(began, meter(), strict=True)]

    meters = {"PostgreSQL": partial(load.of_postgres, field.postgres), "Redis": partial(load.of_redis, field.redis)}
    began = meters["PostgreSQL"]()
    rate(field.floors)
    rows, costs = [], [["two bare commits", *used(meters["PostgreSQL"], began)]]
    for store, site in field.ours.items():
        meter, before, rates = meters.get(store), rate(field.stock), []
        for kind, fuse in (("link", False), ("fused link", True)):
            began = meter and meter()
            rates.append(rate(site, fuse=fuse))
            if meter:
                costs.append([f"{store}, {kind}", *used(meter, began)])
        stock = (before + rate(field.stock)) / 2
        rows.append([store, *map(round, (stock, *rates)), *(ours / stock for ours in rates)])
    head = ["", "Stock", "Links", "Fused", "Links / stock, at least 0.7", "Fused / stock, at least 1.5"]
    table(f"Links a second, with {AT_ONCE} runs at once", head, rows)
    head = ["", *load.COLUMNS, "CPU / two bare commits', at most 3"]
    table("The store's load for each link", head, [[*row, row[1] / costs[0][1]] for row in costs])

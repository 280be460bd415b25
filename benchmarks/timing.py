"""Interleaved timing, and tables in the form that the docs use."""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

Name = TypeVar("Name")


class Spread(NamedTuple):
    median: float
    p99: float

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.p99:.2f})"


def seconds(work: Callable[..., Any], *args: Any) -> float:
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def interleaved(trials: Mapping[Name, Callable[[], float]], rounds: int, warm_up: int = 1) -> dict[Name, Spread]:
    """Each trial gives seconds, and the result is in milliseconds. Every round has them all, in a new order."""
    order, shuffler = list(trials), random.Random(0)
    samples: dict[Name, list[float]] = {name: [] for name in trials}
    for _ in range(warm_up + rounds):
        shuffler.shuffle(order)
        for name in order:
            samples[name].append(1000 * trials[name]())
    kept = {name: sorted(found[warm_up:]) for name, found in samples.items()}
    return {name: Spread(statistics.median(found), found[round(0.99 * (rounds - 1))]) for name, found in kept.items()}


def table(title: str, head: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(head)} |\n|{'---|' * len(head)}")
    for row in rows:
        print(f"| {' | '.join(f'{cell:.2f}' if isinstance(cell, float) else str(cell) for cell in row)} |", flush=True)

"""Defines `Limit`, which a task lists in `ckpt_limits`."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from celery_ckpt.errors import InvalidSetting

MAX_CONCURRENCY = 10_000
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_RATE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)/([smhd])")


@dataclass(frozen=True, kw_only=True)
class Limit:
    """How many of a task's links may run at once, or how often one may start, over all runs and workers.

        @app.task(base=CheckpointTask, ckpt_limits=[Limit(concurrency=3), Limit(rate="10/s", key="bank")])

    `rate` is a number for each second, minute, hour or day: "10/s", "100/m", "5/h" or "1/d". Starts are evenly spaced.
    `key` is text, or a function that takes the task's arguments and returns text. Tasks with the same key share the
    limit. It defaults to the task's name.
    """

    concurrency: int | None = None
    rate: str | None = None
    key: str | Callable[..., str | int] | None = None

    def __post_init__(self) -> None:
        if self.concurrency is None and self.rate is None:
            raise InvalidSetting("A Limit needs a concurrency, a rate, or both.")
        if self.concurrency is not None and not is_concurrency(self.concurrency):
            raise InvalidSetting(
                f"A Limit's concurrency is a whole number from 1 to {MAX_CONCURRENCY:,}, not {self.concurrency!r}."
            )
        if self.rate is not None and not self.interval:
            raise InvalidSetting(
                f"A Limit's rate is above 0, as in '10/s', '100/m', '5/h' or '1/d', not {self.rate!r}."
            )
        if not (self.key is None or callable(self.key) or (isinstance(self.key, str) and self.key)):
            raise InvalidSetting(f"A Limit's key is text, or a function of the task's arguments, not {self.key!r}.")

    @property
    def interval(self) -> float | None:
        """The seconds between two starts, or None if it has no rate."""
        found = _RATE.fullmatch(self.rate) if isinstance(self.rate, str) else None
        return _SECONDS[found[2]] / float(found[1]) if found and float(found[1]) else None


def is_concurrency(number: object) -> bool:
    """Return whether a value can be a limit's or a group's concurrency."""
    return type(number) is int and 1 <= number <= MAX_CONCURRENCY

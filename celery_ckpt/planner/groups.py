"""Reads `ckpt_concurrency` and `ckpt_tolerate`."""

import math
import re
from fractions import Fraction

from celery_ckpt.adapter.protocols import Options
from celery_ckpt.errors import InvalidChain
from celery_ckpt.limits import MAX_CONCURRENCY, is_concurrency

GROUP_OPTIONS = ("ckpt_concurrency", "ckpt_tolerate")


def concurrency_of(options: Options, members: int) -> int:
    """Return how many of a group's members may be under way, or 0 if all may."""
    given = options.get("ckpt_concurrency")
    if given is not None and not is_concurrency(given):
        raise InvalidChain(f"ckpt_concurrency is a whole number from 1 to {MAX_CONCURRENCY:,}, not {given!r:.60}.")
    return given if given and given < members else 0


def tolerance_of(options: Options, members: int) -> int | None:
    """Return how many of a group's members may fail, or None if all may."""
    given = options.get("ckpt_tolerate")
    if given is None or isinstance(given, bool):
        return None if given else 0
    if isinstance(given, str) and re.fullmatch(r"(100|[0-9]{1,2})(\.[0-9]{1,9})?%", given):
        given = math.floor(Fraction(given[:-1]) * members / 100)
    if type(given) is not int or given < 0:
        raise InvalidChain(
            f"A group's ckpt_tolerate is True, a count of members or a share such as '1%', not {given!r:.60}."
        )
    return None if given and given >= members else given


def is_tolerant(options: Options) -> bool:
    """Return whether a link or a chain may fail. It takes neither a count nor a concurrency."""
    if options.get("ckpt_concurrency") is not None:
        raise InvalidChain(
            "ckpt_concurrency is for a group. To limit a task, give it ckpt_limits=[Limit(concurrency=n)]."
        )
    if not isinstance(given := options.get("ckpt_tolerate"), bool | None):
        raise InvalidChain(f"On a link or a chain, ckpt_tolerate is True or False, not {given!r:.60}.")
    return bool(given)

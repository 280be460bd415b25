"""Finds where two decoded values differ. Their bytes cannot say, as the order of keys changes those."""

import pickle
import reprlib
from contextlib import suppress
from typing import Any

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def difference(stored: Any, given: Any, path: str) -> str | None:
    """Describe the first difference between two values, or return None if there is none."""
    pending = [(path, stored, given)]
    while pending:
        where, old, new = pending.pop()
        if isinstance(old, dict) and isinstance(new, dict):
            if old.keys() != new.keys():
                gone, added = (_short.repr([k for k in a if k not in b]) for a, b in ((old, new), (new, old)))
                return f"{where} has lost the keys {gone} and gained {added}"
            pending += [(f"{where}[{_short.repr(key)}]", old[key], new[key]) for key in reversed(old)]
        elif isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
            pending += [(f"{where}[{index}]", old[index], new[index]) for index in reversed(range(len(old)))]
        elif not _same(old, new):
            return f"{where} was {_short.repr(old)} and is now {_short.repr(new)}"
    return None


def _same(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    with suppress(Exception):
        if old == new or (old != old and new != new):  # NaN
            return True
    # Objects with no `__eq__` of their own.
    with suppress(Exception):
        return pickle.dumps(old) == pickle.dumps(new)
    return False

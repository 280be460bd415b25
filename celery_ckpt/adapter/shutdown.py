"""Tells a worker's children that it is shutting down, which Celery does not."""

import mmap

# Shared memory, which a fork inherits.
_flag = mmap.mmap(-1, 1)


def reset() -> None:
    """Give a worker a flag of its own, before it forks its pool."""
    global _flag
    _flag = mmap.mmap(-1, 1)


def begin() -> None:
    """Say that the worker is shutting down."""
    _flag[0] = 1


def has_begun() -> bool:
    """Return whether the worker is shutting down."""
    return bool(_flag[0])

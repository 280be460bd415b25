"""Tells a worker's children that it is shutting down, which Celery does not."""

import mmap

# Shared memory, which a fork inherits.
_flag = mmap.mmap(-1, 1)


def reset() -> None:
    """For a worker that is about to fork its pool. Its flag is then its own."""
    global _flag
    _flag = mmap.mmap(-1, 1)


def begin() -> None:
    _flag[0] = 1


def has_begun() -> bool:
    return bool(_flag[0])

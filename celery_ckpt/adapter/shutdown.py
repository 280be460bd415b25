"""Tells a worker's children that it is shutting down, which Celery does not."""

from celery_ckpt.adapter import compat

_FLAG = "celery_ckpt.shutting_down"


def reset(*, shared: bool) -> None:
    """Give a worker a flag of its own, before it starts its pool. Sharing it needs a temporary folder."""
    compat.new_flag(_FLAG, shared=shared)


def begin() -> None:
    """Say that the worker is shutting down."""
    compat.flag(_FLAG).value = True


def has_begun() -> bool:
    """Return whether the worker is shutting down."""
    return compat.flag(_FLAG).value

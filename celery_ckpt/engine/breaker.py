"""Keeps callers that can do without the store from each waiting for one that is down."""

import math
import time
from collections.abc import Callable

from celery_ckpt.errors import StoreUnavailable


class CircuitBreaker:
    """After a call has found the store down, refuses others for as long as that one took."""

    def __init__(self) -> None:
        self._open_until = -math.inf

    def call(self, work: Callable[[], object]) -> None:
        """Do the work, or raise `StoreUnavailable`."""
        if (began := time.monotonic()) < self._open_until:
            raise StoreUnavailable("The store has just failed to answer.")
        try:
            work()
        except StoreUnavailable:
            self._open_until = 2 * time.monotonic() - began
            raise

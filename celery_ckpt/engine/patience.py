import time
from collections.abc import Callable
from itertools import count
from typing import TypeVar

from celery_ckpt.engine.core import Engine, log
from celery_ckpt.errors import StoreUnavailable

T = TypeVar("T")


def retry_while_unavailable(
    engine: Engine, operation: Callable[[], T], interrupted: Callable[[Exception], None] | None = None
) -> T:
    """Outlast a store outage. Giving up on a write would mean running the body again."""
    for tries in count():
        try:
            if tries:
                time.sleep(min(0.05 * 2 ** min(tries, 10), engine.settings.heartbeat_interval))
            return operation()
        except StoreUnavailable as error:
            if tries % 30 == 0:
                log.warning("Waiting for the store: %s", error)
        except engine.publisher.interruptions as error:
            if interrupted:
                interrupted(error)
    raise AssertionError("count() has no end")

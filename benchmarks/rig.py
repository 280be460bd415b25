"""The tests' app and servers, with the default timings."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

from tests.support.servers import redis, sql
from tests.support.site import Site

STORES = {"postgres": sql.Postgres, "redis": redis.DurableRedis}
DEFAULTS = {"ckpt_lease": 30, "ckpt_sweep_interval": 2, "ckpt_resend_after": 30}


@contextmanager
def deployment(store: str) -> Iterator[Site]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = stack.enter_context(redis.Redis())
        stored = stack.enter_context(STORES[store]()).new_store()
        site = Site(folder, broker, broker.conf() | stored | DEFAULTS)
        try:
            yield site
        finally:
            with redirect_stdout(io.StringIO()):  # it prints its workers' logs
                site.close()

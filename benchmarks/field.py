"""All the contestants, side by side on the same servers."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.contestants import Absurd, BareCommit, Dbos, Floors, OnCelery
from tests.support.servers.redis import DurableRedis, Redis
from tests.support.servers.sql import Postgres


class Field:
    def __init__(self, stack: ExitStack) -> None:
        self.folder = folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.broker = stack.enter_context(Redis())
        broker = self.broker.conf()
        self.postgres = stack.enter_context(Postgres())
        self.redis = stack.enter_context(DurableRedis())
        stores = {
            "PostgreSQL": self.postgres.new_store(),
            "Redis": self.redis.new_store(),
            "SQLite": {"ckpt_store_url": f"sqlite:///{folder / 'ckpt.db'}"},
        }
        self.stock = OnCelery(stack, folder, "stock", broker)
        self.ours = {name: OnCelery(stack, folder, name, broker | store) for name, store in stores.items()}
        bare = BareCommit(self.postgres)
        self.floors = Floors(stack, folder, "floors", broker | {"bench_database": bare.database})
        self.peers = {
            "bare commit": bare,
            "DBOS step": Dbos(stack, self.postgres),
            "Absurd step": Absurd(stack, self.postgres),
        }

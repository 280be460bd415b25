"""The app whose runs are kept in each format. It may gain tasks and runs, but those it has must stay as they are."""

import sqlite3
from decimal import Decimal
from types import SimpleNamespace

import sqlalchemy as sa
from celery import group

from tests.support.money_tasks import post

BOOKS = "sqlite:///books.db"
CONF = {"ckpt_namespace": "formats", "ckpt_blob_url": "blobs"}
KEY = "a key that is public, for the tests"
LARGE = "é" * 600_000


def deploy(lab, *, fixed):
    """Its `did` lists the work that is really done."""
    # Pruning asks every engine of this URL, so an earlier test's must follow the working directory too.
    books = sa.create_engine(BOOKS, poolclass=sa.NullPool, creator=lambda: sqlite3.connect("books.db"))
    world = SimpleNamespace(did=[], books=books)

    def work(name, value=None):
        world.did.append(name)
        return value

    @lab.task
    def read(self, large=False):
        return work("read", LARGE if large else {"net": Decimal("1.10")})

    @lab.task
    def split(self, statement):
        work("split")
        return self.replace(group(read.si(), read.si(large=True)))

    @lab.task
    def close(self, before):
        if not fixed:
            raise ValueError("the bank is closed")
        return work("close", before)

    @lab.task
    def settle(self, statement):
        ckpt = self.ckpt
        rate = ckpt.step("rate", work, ("rate", 2))
        loop = ckpt.iterate("entries", ["a", "b", "c"], key=str, state={"keys": []})
        for entry in loop:
            ckpt.atomic(f"post:{entry}", post, (entry,), using=world.books)
            loop.state["keys"].append(ckpt.effect(f"pay:{entry}", lambda key: work("pay", key), lookup=lambda key: key))
        return [statement["net"] * rate, len(set(loop.state["keys"])), ckpt.wait_for("approval", subject=statement)]

    world.read, world.split, world.close, world.settle = read, split, close, settle
    return world


def play(lab):
    """Leave a run in each state that a later release must go on from."""
    world = deploy(lab, fixed=False)
    read, close, settle = world.read.s(), world.close.s(), world.settle.s()
    lab.start(read, run_id="pruned", retention=0)
    lab.cli("prune")
    lab.start(read, run_id="done")
    lab.start(read, world.split.s(), close, run_id="failed")
    lab.start(read, settle, run_id="waiting")
    # With these two, the process dies and nobody recovers the run.
    for run_id, point, boundary in (("paying", "after_work", "pay:b"), ("posting", "after_work", "post:b")):
        lab.crash_at(point, boundary)
        lab.abandon(read, settle, run_id=run_id)
    lab.app.conf.ckpt_encryption_keys = KEY
    lab.start(read, close, run_id="encrypted")
    return world

"""Before a release that changes a format: `python -m tests.formats.capture FOLDER`. It adds what FOLDER lacks."""

import json
import os
import shutil
import sys
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from celery_ckpt import chain
from tests.formats import dumps, payroll, scenario
from tests.support.books import Books
from tests.support.lab import Lab
from tests.support.servers import redis, sql

SERVERS = {"postgres": sql.Postgres, "mariadb": sql.MariaDb, "redis": redis.DurableRedis}


def capture_scenario(kind, store, folder):
    Books(scenario.BOOKS)
    lab = Lab(store | scenario.CONF)
    world = scenario.play(lab)
    lab.engine.store.close()
    lab.app.conf.update(task_always_eager=False, ckpt_encryption_keys=None)
    chain(world.read.s(), world.close.s()).apply_async(run_id="in flight")
    with lab.app.connection() as connection:
        message = connection.SimpleQueue("celery", no_ack=True).get(timeout=1)

    folder.mkdir(parents=True)
    (folder / "message.json").write_text(json.dumps({"headers": message.headers, "body": message.payload}, indent=1))
    (folder / dumps.FILES[kind]).write_text(dumps.dump(kind, store["ckpt_store_url"]))
    (folder / "books.sql").write_text(dumps.dump("sqlite", scenario.BOOKS))
    if kind == "sqlite":
        lab.cli("export", "-o", folder / "export.jsonl")
    shutil.copytree("blobs", folder / "blobs")
    lab.close()


def capture_payroll(kind, store, folder):
    lab = Lab(store | payroll.CONF)
    world = payroll.play(lab)
    lab.engine.store.close()
    lab.app.conf.task_always_eager = False
    payroll.send(lab, world)
    with lab.app.connection() as connection:
        queue = connection.SimpleQueue("celery", no_ack=True)
        messages = [queue.get(timeout=1) for _ in range(queue.qsize())]

    folder.mkdir(parents=True)
    sent = [{"headers": message.headers, "body": message.payload} for message in messages]
    (folder / "messages.json").write_text(json.dumps(sent, indent=1))
    (folder / "paid.json").write_text(json.dumps(world.paid, indent=1))
    (folder / dumps.FILES[kind]).write_text(dumps.dump(kind, store["ckpt_store_url"]))
    if kind == "sqlite":
        lab.cli("export", "-o", folder / "export.jsonl")
    lab.close()


def main(target):
    for (capture, parent), kind in product(
        [(capture_scenario, target), (capture_payroll, target / "payroll")], dumps.FILES
    ):
        if (parent / kind).exists():
            continue
        with ExitStack() as stack:
            os.chdir(stack.enter_context(TemporaryDirectory()))
            # Nothing of this machine goes in.
            stack.enter_context(patch("celery_ckpt.appdb.alchemy.label_of", lambda engine: scenario.BOOKS))
            stack.enter_context(patch("getpass.getuser", lambda: "user"))
            stack.enter_context(patch("socket.gethostname", lambda: "host"))
            stack.enter_context(patch("celery.app.amqp.anon_nodename", lambda: "sender@host"))
            stack.enter_context(patch("traceback.format_exception", lambda *_: ["a traceback\n"]))
            server = stack.enter_context(SERVERS[kind]()) if kind in SERVERS else None
            capture(kind, server.new_store() if server else {"ckpt_store_url": "sqlite:///ckpt.db"}, parent / kind)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

"""Before a release that changes a format: `python -m tests.formats.capture FOLDER`. Never change an older folder."""

import json
import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from celery_ckpt import chain
from tests.formats import dumps, scenario
from tests.support.books import Books
from tests.support.lab import Lab
from tests.support.servers import redis, sql

SERVERS = {"postgres": sql.Postgres, "mariadb": sql.MariaDb, "redis": redis.DurableRedis}


def capture(kind, store, folder):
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


def main(target):
    for kind in dumps.FILES:
        with ExitStack() as stack:
            os.chdir(stack.enter_context(TemporaryDirectory()))
            # Nothing of this machine goes in.
            stack.enter_context(patch("celery_ckpt.appdb.alchemy.label_of", lambda engine: scenario.BOOKS))
            stack.enter_context(patch("getpass.getuser", lambda: "user"))
            stack.enter_context(patch("socket.gethostname", lambda: "host"))
            stack.enter_context(patch("celery.app.amqp.anon_nodename", lambda: "sender@host"))
            stack.enter_context(patch("traceback.format_exception", lambda *_: ["a traceback\n"]))
            server = stack.enter_context(SERVERS[kind]()) if kind in SERVERS else None
            capture(kind, server.new_store() if server else {"ckpt_store_url": "sqlite:///ckpt.db"}, target / kind)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

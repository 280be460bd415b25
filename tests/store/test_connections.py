"""Every store, with many processes."""

import gc
import json
import os
import sqlite3
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import sqlalchemy as sa

from celery_ckpt import StoreUnavailable
from celery_ckpt.store.sql.tables import tasks
from celery_ckpt.store.sql.writer import RunWriter
from tests.store.driving import complete, create, run_link, start, states
from tests.support.kinds import SERVER_STORES
from tests.support.servers.base import free_port
from tests.support.site import ROOT

WRITER = """
import json, sys
import alembic.command
from celery_ckpt.settings import Settings, validate
from celery_ckpt.store.factory import open_store
from tests.store.driving import create, run_link

store = open_store(validate(Settings, json.loads(sys.argv[1]), "the test"))
print("ready", flush=True)
sys.stdin.read()
for number in range(10):
    run_id = f"{sys.argv[2]}:{number}"
    create(store, run_id)
    for name in "abc":
        run_link(store, name, run_id=run_id)
print(store.identity())
"""


@pytest.mark.parametrize("store_conf", ["sqlite", "pgbouncer", *SERVER_STORES], indirect=True)
def test_many_processes_migrate_and_write_at_once(store_conf, store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, json.dumps(store_conf), n], **pipes) for n in "123456"]
    assert [writer.stdout.readline() for writer in writers] == ["ready\n"] * 6
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait(120) for writer in writers] == [0] * 6
    assert {writer.stdout.read().strip() for writer in writers} == {store.identity()}
    assert len(store.runs("SUCCESS", 100)) == 60


def sockets():
    return {connection.laddr for connection in psutil.Process().net_connections("tcp")}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_uses_connections_of_its_own(store_conf, store):
    create(store)
    child = os.fork()
    if child == 0:
        its_own = False
        try:
            inherited = sockets()
            files = [file.path for file in psutil.Process().open_files() if "ckpt.db" in file.path]
            run_link(store, "a")
            on_sqlite = store_conf["ckpt_store_url"].startswith("sqlite")
            its_own = store_conf["ckpt_store_url"][10:] not in files if on_sqlite else bool(sockets() - inherited)
            store.close()
        finally:
            os._exit(not its_own)
    assert os.waitpid(child, 0)[1] == 0
    run_link(store, "b")
    assert states(store) == {"a": "SUCCESS", "b": "SUCCESS", "c": "QUEUED"}


@pytest.mark.parametrize("store_conf", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    "url",
    [
        "sqlite:////no/such/folder/ckpt.db",
        "postgresql://me:hunter2@{}/db?password=hunter2",
        "postgresql+psycopg2://me:hunter2@{}/db",
        "mysql://me:hunter2@{}/db",
        "redis://:hunter2@{}",
        "rediss://{}?password=hunter2",
        "sentinel://:hunter2@{}?master_name=runs",
        "redis+cluster://:hunter2@{}",
    ],
)
def test_an_unreachable_store_is_named_without_its_password(make_store, url):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(StoreUnavailable, match="ckpt_store_url") as raised:
        make_store(ckpt_store_url=url.format(address)).read("run")
    assert (address if "{}" in url else "no/such/folder") in str(raised.value)
    assert "hunter2" not in str(raised.value)
    assert raised.value.__cause__ is None


@pytest.mark.parametrize("store_conf", ["mariadb", "mysql"], indirect=True)
def test_a_write_that_the_server_ends_because_its_process_stalled_is_made_again(make_store, monkeypatch):
    store, stalls, save_run = make_store(ckpt_lease=1), [0, 1.5], RunWriter.save_run
    create(store)
    claimed = start(store, "a")
    monkeypatch.setattr(RunWriter, "save_run", lambda *given: (time.sleep(stalls.pop()), save_run(*given)))
    complete(store, claimed)
    assert (stalls, store.values("run", "result", ["a"])) == ([], {"a": b"result"})


@pytest.mark.parametrize("store_conf", ["mariadb", "mysql"], indirect=True)
def test_a_write_that_the_server_rolls_back_to_end_a_deadlock_is_made_again(store):
    backend, rivals = store.backend, []
    backend.save_tasks({"a": False, "b": False})
    with backend.database.engine.connect() as prompt, ThreadPoolExecutor(1) as pool:

        def lock(name):
            prompt.execute(sa.select(tasks).filter_by(namespace=backend._namespace, name=name).with_for_update())

        # The server rolls back the transaction that has changed fewer rows.
        prompt.execute(tasks.insert(), [{"namespace": "other", "name": n, "checkpointed": True} for n in "0123456789"])
        lock("b")

        @sa.event.listens_for(backend.database.engine, "after_execute")
        def cross(connection, statement, *_):
            if isinstance(statement, sa.Update) and not rivals:
                rivals.append(pool.submit(lambda: (lock("a"), prompt.rollback())))

        backend.save_tasks({"a": True, "b": True})
        rivals[0].result()
    assert backend.tasks() == {"a": True, "b": True}


@pytest.mark.parametrize("store_conf", ["sqlite"], indirect=True)
def test_a_sqlite_that_can_corrupt_its_file_is_a_hazard(store, monkeypatch):
    def is_hazard(*version):
        monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
        return any("walresetbug" in hazard.text and not hazard.certain for hazard in store.backend.hazards())

    affected = [(3, 40, 1), (3, 44, 5), (3, 45, 0), (3, 50, 6), (3, 51, 2)]
    fixed = [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 53, 0)]
    assert [version for version in affected + fixed if is_hazard(*version)] == affected


@pytest.mark.parametrize("store_conf", ["postgres"], indirect=True)
def test_a_value_that_format_1_stored_in_parts_reaches_its_link_whole(store):
    create(store)
    with store.backend.database.transaction("write") as connection:
        for part, data in ((2, b" three"), (1, b" two")):
            connection.exec_driver_sql(
                "INSERT INTO ckpt_values SELECT pk, 'b', 'call', %s, %s FROM ckpt_runs",
                (part, data),
            )
    [message] = run_link(store, "a").messages
    assert message.inputs.call == start(store, "b").inputs.call == b"call b two three"


@pytest.mark.parametrize("store_conf", ["postgres"], indirect=True)
def test_a_write_that_meets_a_cut_connection_does_not_meet_the_pools_others(store, shared_server):
    engine = store.backend.database.engine
    store.identity()
    for connection in [engine.connect() for _ in range(4)]:
        connection.close()
    with shared_server("postgres").connect() as admin:
        ending = "SELECT count(pg_terminate_backend(pid, 10000)) FROM pg_stat_activity WHERE datname = %s"
        assert admin.execute(ending, [engine.url.database]).fetchone() == (4,)
    assert create(store).run.state == "STARTED"


@pytest.mark.parametrize("store_conf", ["postgres", "pgbouncer-psycopg2"], indirect=True)
def test_no_connection_holds_on_to_a_large_value(store):
    create(store)
    tracemalloc.start()
    try:
        run_link(store, "a", result=os.urandom(8 << 20))
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 4 << 20
    finally:
        tracemalloc.stop()

"""What is particular to the SQL store: its schema, its connections and its errors."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from celery_ckpt import InvalidSetting, StoreUnavailable
from celery_ckpt.settings import Settings
from celery_ckpt.store.opening import open_store
from celery_ckpt.store.sql import schema, tables
from tests.store.driving import create, run_link, states
from tests.support.servers import free_port
from tests.support.site import ROOT

pytestmark = pytest.mark.parametrize("store_url", ["sqlite", "postgres"], indirect=True)

WRITER = """
import sys
import alembic.command
from celery_ckpt.settings import Settings
from celery_ckpt.store.opening import open_store
from tests.store.driving import create, run_link

store = open_store(Settings(store_url=sys.argv[1]))
print("ready", flush=True)
sys.stdin.read()
for number in range(10):
    run_id = f"{sys.argv[2]}:{number}"
    create(store, run_id)
    for name in "abc":
        run_link(store, name, run_id=run_id)
print(store.identity())
"""


def execute(store, statement):
    with store.database.transaction(write=True) as connection:
        connection.execute(sa.text(statement))


def test_the_migrated_schema_is_the_declared_one(store):
    store.identity()
    with store.database.transaction(write=False) as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []
    assert ScriptDirectory(str(Path(schema.__file__).with_name("migrations"))).get_current_head() == schema.HEAD


def test_many_processes_migrate_and_write_at_once(store_url, store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, store_url, str(n)], **pipes) for n in range(8)]
    assert [writer.stdout.readline() for writer in writers] == ["ready\n"] * 8
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait(120) for writer in writers] == [0] * 8
    assert {writer.stdout.read().strip() for writer in writers} == {store.identity()}
    assert len(store.runs("SUCCESS", 100)) == 80


def test_a_newer_schema_is_refused_with_both_versions(make_store):
    store = make_store()
    store.identity()
    execute(store, f"UPDATE {schema.VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(InvalidSetting, match=f"schema 9999.*up to {schema.HEAD}"):
        make_store().identity()


def test_without_auto_migrate_no_table_is_made(make_store):
    careful = make_store(auto_migrate=False)
    with pytest.raises(InvalidSetting, match="has schema none"):
        careful.identity()
    assert sa.inspect(careful.database.engine).get_table_names() == []
    assert make_store().identity() == careful.identity()


def test_a_forked_child_uses_connections_of_its_own(store):
    create(store)
    with store.database.transaction(write=False) as connection:
        inherited = connection.connection.driver_connection
    child = os.fork()
    if child == 0:
        shared = True
        try:
            run_link(store, "a")
            with store.database.transaction(write=False) as connection:
                shared = connection.connection.driver_connection is inherited
            store.close()
        finally:
            os._exit(shared)
    assert os.waitpid(child, 0)[1] == 0
    run_link(store, "b")
    assert states(store) == {"a": "SUCCESS", "b": "SUCCESS", "c": "QUEUED"}


def test_an_unreachable_store_is_named_without_its_password(store_url, tmp_path):
    if store_url.startswith("sqlite"):
        url, shown = f"sqlite:///{tmp_path}/missing/ckpt.db", "missing/ckpt.db"
    else:
        url, shown = f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db?password=hunter2", "me:***@127.0.0.1"
    with pytest.raises(StoreUnavailable, match="ckpt_store_url") as raised:
        open_store(Settings(store_url=url)).read("run")
    assert shown in str(raised.value)
    assert "hunter2" not in str(raised.value)

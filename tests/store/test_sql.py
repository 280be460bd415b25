"""The SQL store's schema."""

import re
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from celery_ckpt import InvalidSetting
from celery_ckpt.store.sql import schema, tables
from tests.store.driving import create

pytestmark = pytest.mark.parametrize("store_conf", ["sqlite", "postgres", "mariadb", "mysql"], indirect=True)


def execute(store, *statements):
    with store.backend.database.transaction("write") as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


def differences(store):
    with store.backend.database.transaction("read") as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        return compare_metadata(context, tables.metadata)


def test_the_migrated_schema_is_the_declared_one(store):
    store.identity()
    assert differences(store) == []
    assert ScriptDirectory(str(Path(schema.__file__).with_name("migrations"))).get_current_head() == schema.HEAD


def test_the_script_makes_the_same_schema(make_store):
    store = make_store(ckpt_auto_migrate=False)
    statements = re.split(r";\n\n(?! )", store.backend.upgrade_script())
    execute(store, *[part for part in statements if re.search("CREATE|INSERT|ALTER|UPDATE", part)])
    assert differences(store) == []
    assert create(store)
    assert store.backend.upgrade_script() == f"-- The schema is at {schema.HEAD} already.\n"


def test_a_migration_that_was_cut_short_is_finished(make_store):
    store = make_store()
    store.identity()
    execute(store, f"DELETE FROM {schema.VERSION_TABLE}", "DROP TABLE ckpt_lanes")
    assert make_store().identity() == store.identity()
    assert differences(store) == []


def test_a_newer_schema_is_refused_with_both_versions(make_store):
    store = make_store()
    store.identity()
    execute(store, f"UPDATE {schema.VERSION_TABLE} SET version_num = '9999'")
    for operation in (make_store().identity, store.backend.upgrade, store.backend.upgrade_script):
        with pytest.raises(InvalidSetting, match=f"schema 9999.*up to {schema.HEAD}"):
            operation()


def test_without_auto_migrate_no_table_is_made(make_store):
    careful = make_store(ckpt_auto_migrate=False)
    with pytest.raises(InvalidSetting, match=r"has schema none.*ckpt db upgrade"):
        careful.identity()
    assert sa.inspect(careful.backend.database.engine).get_table_names() == []
    assert careful.backend.upgrade() == schema.HEAD
    assert make_store().identity() == careful.identity()

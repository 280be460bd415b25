"""Brings a database to the schema that this code needs, however many processes try at once."""

import io
import os
import threading
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

import sqlalchemy as sa

from celery_ckpt.errors import InvalidSetting, StoreUnavailable
from celery_ckpt.store.sql import procedures, tables
from celery_ckpt.store.sql.dialects.base import Database
from celery_ckpt.store.sql.dialects.postgres import Postgres

if TYPE_CHECKING:
    from alembic.config import Config

HEAD = "0002"
VERSION_TABLE = "ckpt_schema_version"

# Alembic keeps its context in a module global. Keyed by process, so that a child inherits no held lock.
_alembic: dict[int, threading.Lock] = {}


def prepare(database: Database, *, migrate: bool) -> str:
    """Check the schema, upgrade it if allowed, and return the store's identity."""
    with database.transaction("read") as connection:
        found = _version(connection, database)
    if found != HEAD:
        if not migrate:
            raise InvalidSetting(
                f"{database.label} has schema {found or 'none'} and this version needs {HEAD}. "
                "Run: celery -A app ckpt db upgrade"
            )
        upgrade(database)
    while True:
        with database.transaction("read") as connection:
            if identity := _slot(connection, "store"):
                return str(identity)
        with database.transaction("write") as connection:
            connection.execute(database.insert_if_absent(tables.identity), {"slot": "store", "id": uuid.uuid4().hex})


def upgrade(database: Database) -> None:
    """Run the migrations that are missing, under a lock."""
    # Alembic is slow to import, and most processes find the schema current.
    from alembic import command

    with _alembic.setdefault(os.getpid(), threading.Lock()), database.transaction("write") as connection:
        database.lock_schema(connection)
        if _version(connection, database) != HEAD:
            # Even with IF NOT EXISTS, creating a schema needs a right that its owner may lack.
            missing = database.schema is not None and not sa.inspect(connection).has_schema(database.schema)
            command.upgrade(_config(database, connection=connection, create_schema=missing), HEAD)


def script(database: Database) -> str:
    """Return the SQL that takes the store from its version to the current one."""
    from alembic import command

    note, missing = "", database.schema is not None
    try:
        with database.transaction("read") as connection:
            found = _version(connection, database)
            missing = database.schema is not None and not sa.inspect(connection).has_schema(database.schema)
    except StoreUnavailable:
        found, note = None, "-- The store could not be read, so this script is for an empty one.\n"
    if found == HEAD:
        return f"-- The schema is at {HEAD} already.\n"
    output = io.StringIO()
    config = _config(database, dialect_name=database.engine.dialect.name, create_schema=missing, literal_binds=True)
    config.output_buffer = output
    with _alembic.setdefault(os.getpid(), threading.Lock()):
        command.upgrade(config, f"{found}:{HEAD}" if found else HEAD, sql=True)
    return note + output.getvalue()


def _config(database: Database, **attributes: object) -> "Config":
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    config.attributes["procedures"] = procedures.definitions(database.prefix) if isinstance(database, Postgres) else []
    config.attributes.update(attributes, version_table=VERSION_TABLE, version_table_schema=database.schema)
    return config


def _slot(connection: sa.Connection, name: str) -> str | None:
    found: str | None = connection.scalar(sa.select(tables.identity.c.id).filter_by(slot=name))
    return found


def _version(connection: sa.Connection, database: Database) -> str | None:
    """Return the schema's version, or None. A later schema that this code can use counts as its own."""
    if not sa.inspect(connection).has_table(VERSION_TABLE, database.schema):
        return None
    table = sa.table(VERSION_TABLE, sa.column("version_num"), schema=database.schema)
    found: str | None = connection.scalar(sa.select(table))
    if found is None or found <= HEAD:
        return found
    if (_slot(connection, "oldest schema") or found) > HEAD:
        raise InvalidSetting(
            f"{database.label} has schema {found}, and this version of celery_ckpt knows only up to {HEAD}. "
            "Upgrade celery_ckpt in this process."
        )
    return HEAD

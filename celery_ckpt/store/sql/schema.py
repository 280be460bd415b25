"""Brings a database to the schema that this code needs, however many processes try at once."""

from pathlib import Path

import sqlalchemy as sa

from celery_ckpt.errors import InvalidSetting
from celery_ckpt.store.sql import tables
from celery_ckpt.store.sql.database import Database

HEAD = "0001"
VERSION_TABLE = "ckpt_schema_version"


def prepare(database: Database, *, migrate: bool) -> str:
    """Check the schema, upgrade it if allowed, and return the store's identity."""
    with database.transaction(write=False) as connection:
        found = _version(connection, database)
    if found != HEAD:
        if not migrate:
            raise InvalidSetting(
                f"{database.label} has schema {found or 'none'} and this version needs {HEAD}. "
                "Start one process with ckpt_auto_migrate=True to upgrade it."
            )
        upgrade(database)
    with database.transaction(write=False) as connection:
        return str(connection.execute(sa.select(tables.identity.c.id)).scalar_one())


def upgrade(database: Database) -> None:
    # Alembic is slow to import, and most processes find the schema current.
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    with database.transaction(write=True) as connection:
        database.lock_schema(connection)
        if _version(connection, database) != HEAD:
            config.attributes.update(connection=connection, version_table=VERSION_TABLE)
            command.upgrade(config, HEAD)


def _version(connection: sa.Connection, database: Database) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    found: str | None = connection.scalar(sa.select(sa.table(VERSION_TABLE, sa.column("version_num"))))
    if found is not None and found > HEAD:
        raise InvalidSetting(
            f"{database.label} has schema {found}, and this version of celery_ckpt knows only up to {HEAD}. "
            "Upgrade celery_ckpt in this process."
        )
    return found

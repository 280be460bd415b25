"""Migration steps that are safe to repeat. MySQL commits each one, so a crash can leave a migration half done."""

from typing import Any

import sqlalchemy as sa
from alembic import context, op

from celery_ckpt.store.sql.columns import TABLE_OPTIONS


def create_table(name: str, *parts: Any) -> None:
    op.create_table(name, *parts, schema=_schema(), if_not_exists=True, **TABLE_OPTIONS)


def add_columns(table: str, *columns: sa.Column[Any]) -> None:
    present = [] if context.is_offline_mode() else sa.inspect(op.get_bind()).get_columns(table, _schema())
    for column in columns:
        if all(found["name"] != column.name for found in present):
            op.add_column(table, column, schema=_schema())


def create_index(name: str, table: str, columns: list[str], **options: Any) -> None:
    if context.is_offline_mode() or not sa.inspect(op.get_bind()).has_index(table, name, _schema()):
        op.create_index(name, table, columns, schema=_schema(), **options)


def sweep_index(name: str, table: str, *columns: str) -> None:
    where = sa.text(f"{columns[-1]} IS NOT NULL")
    create_index(name, table, ["namespace", *columns], postgresql_where=where, sqlite_where=where)


def _schema() -> str | None:
    schema: str | None = context.config.attributes["version_table_schema"]
    return schema

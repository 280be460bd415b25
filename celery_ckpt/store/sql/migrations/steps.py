"""Provides migration steps that are safe to repeat, since MySQL can leave a migration half done."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import context, op
from sqlalchemy.schema import SchemaItem

_RANGE = 10_000


def create_table(name: str, *parts: SchemaItem) -> None:
    """Create a table unless it exists."""
    op.create_table(name, *parts, schema=_schema(), if_not_exists=True, mysql_engine="InnoDB", mariadb_engine="InnoDB")


def use_innodb_for_version() -> None:
    """On MySQL, move Alembic's own table off the server's default engine, which a crash may leave unreadable."""
    if op.get_context().dialect.name in ("mysql", "mariadb"):
        op.execute(f"ALTER TABLE {context.config.attributes['version_table']} ENGINE = InnoDB")


def add_columns(table: str, *columns: sa.Column[Any]) -> None:
    """Add the columns that a table lacks."""
    present = [] if context.is_offline_mode() else sa.inspect(op.get_bind()).get_columns(table, _schema())
    for column in columns:
        if all(found["name"] != column.name for found in present):
            op.add_column(table, column, schema=_schema())


def create_index(name: str, table: str, columns: list[str], **options: Any) -> None:
    """Create an index unless it exists."""
    if context.is_offline_mode() or not sa.inspect(op.get_bind()).has_index(table, name, _schema()):
        op.create_index(name, table, columns, schema=_schema(), **options)


def sweep_index(name: str, table: str, *columns: str) -> None:
    """Create an index for a sweep, over only the rows whose last column is set where the database can do that."""
    partial_index(name, table, ["namespace", *columns], f"{columns[-1]} IS NOT NULL")


def partial_index(name: str, table: str, columns: list[str], where: str) -> None:
    """Create an index over the rows that meet a condition, or on MySQL over all."""
    create_index(name, table, columns, postgresql_where=sa.text(where), sqlite_where=sa.text(where))


def table(name: str, *columns: str) -> sa.TableClause:
    """Return some of a table's columns, for a statement that moves data."""
    return sa.table(name, *map(sa.column, columns), schema=_schema())


def in_ranges(key: sa.ColumnClause[int]) -> Iterator[sa.ColumnElement[bool]]:
    """Yield conditions that together cover a table, so that no statement outlasts a client's timeout."""
    if context.is_offline_mode():
        yield sa.true()
        return
    first, last = op.get_bind().execute(sa.select(sa.func.min(key), sa.func.max(key))).one()
    for start in () if first is None else range(first, last + 1, _RANGE):
        yield key.between(start, start + _RANGE - 1)


def create_procedures() -> None:
    """Create or replace PostgreSQL's procedures. They are this release's code, so the newest migration calls this."""
    for statement in context.config.attributes["procedures"]:
        op.execute(statement)


def _schema() -> str | None:
    schema: str | None = context.config.attributes["version_table_schema"]
    return schema

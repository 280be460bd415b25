"""The tables of the systems that the reconciliation writes to.

Each destination ignores a write whose key it has seen, and accepts any other. Nothing else stops it
from holding the same journal or payment twice, so `duplicates` is a real count.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from example_project.app import app

metadata = sa.MetaData()


def _table(name: str, *columns: str, keyed: bool = False) -> sa.Table:
    key = [sa.Column("key", sa.Text, primary_key=True)] if keyed else []
    return sa.Table(f"example_{name}", metadata, *key, *(sa.Column(c, sa.Text) for c in ("night", *columns)))


open_items = _table("open_items", "reference", "amount", "account")
payables = _table("payables", "invoice", "amount")
stalls = _table("stalls", "invoice")
journals = _table("journals", "entry", "debit", "credit", "amount", "text", keyed=True)
payments = _table("payments", "invoice", "amount", keyed=True)
notices = _table("notices", "text", keyed=True)


@contextmanager
def transaction() -> Iterator[sa.Connection]:
    with sa.create_engine(app.conf.books_url, poolclass=sa.NullPool).begin() as connection:
        yield connection


def rows_of(table: sa.Table, night: str) -> list[dict[str, Any]]:
    with transaction() as connection:
        return [dict(row) for row in connection.execute(table.select().where(table.c.night == night)).mappings()]


def write_once(table: sa.Table, night: str, rows: list[dict[str, Any]]) -> None:
    if rows:
        with transaction() as connection:
            dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
            connection.execute(dialect.insert(table).on_conflict_do_nothing(), [{**r, "night": night} for r in rows])


def duplicates(night: str) -> int:
    """How many journals, payments and notices arrived beyond the first for the same thing."""
    extra = 0
    for table, subject in ((journals, "entry"), (payments, "invoice"), (notices, "night")):
        subjects = [row[subject] for row in rows_of(table, night)]
        extra += len(subjects) - len(set(subjects))
    return extra

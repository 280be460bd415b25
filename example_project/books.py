"""A stand-in for the accounting system. It would take a journal twice, so `duplicates` is a real count."""

import zlib
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cache
from typing import Any

import sqlalchemy as sa

from example_project.app import app

BANK, RECEIVABLES, PAYABLES, SUSPENSE = "1200 bank", "1400 receivables", "1600 payables", "1590 suspense"
Entry = Mapping[str, Any]
metadata = sa.MetaData()


def _table(name: str, *columns: str) -> sa.Table:
    night = sa.Column("night", sa.Text, index=True)
    return sa.Table(f"example_{name}", metadata, night, *(sa.Column(column, sa.Text) for column in columns))


items = _table("open_items", "item", "account")
invoices = _table("payables", "invoice", "amount")
journals = _table("journals", "entry", "debit", "credit", "amount", "text")
notices = _table("notices", "text")


@cache
def engine() -> sa.Engine:
    return sa.create_engine(app.conf.books_url, pool_pre_ping=True)


def make_up_ledger(night: str, entries: Sequence[Entry]) -> None:
    """Open items for six entries in seven, and from 4 to 40 invoices that are due."""
    metadata.create_all(engine())
    known = [
        {"item": _item(e), "account": RECEIVABLES if e["amount"] > 0 else PAYABLES} for e in entries if e["number"] % 7
    ]
    numbers = range(1, min(max(len(entries) // 3, 4), 40) + 1)
    with engine().begin() as connection:
        _add(connection, items, night, known)
        _add(
            connection,
            invoices,
            night,
            [{"invoice": f"INV-{n:04}", "amount": str(Decimal("87.35") * n)} for n in numbers],
        )


def open_items(night: str) -> dict[str, list[str]]:
    accounts: dict[str, list[str]] = {}
    for row in rows_of(items, night):
        accounts.setdefault(row["item"], []).append(row["account"])
    return accounts


def take_account(accounts: dict[str, list[str]], entry: Entry) -> str:
    """That of an open item with the same reference and amount."""
    candidates = accounts.get(_item(entry))
    return candidates.pop() if candidates else SUSPENSE


def payables(night: str) -> list[dict[str, Any]]:
    return sorted(rows_of(invoices, night), key=lambda payable: payable["invoice"])


def post_journals(connection: sa.Connection, night: str, entries: Sequence[Entry]) -> None:
    rows = []
    for entry in entries:
        debit, credit = (BANK, entry["account"]) if entry["amount"] > 0 else (entry["account"], BANK)
        details = {"entry": str(entry["number"]), "amount": str(abs(entry["amount"])), "text": entry["text"]}
        rows.append({"debit": debit, "credit": credit, **details})
    _add(connection, journals, night, rows)


def sales_of(merchant: str) -> Decimal:
    """A made-up amount, which is the same each time."""
    return Decimal(1000 + zlib.crc32(merchant.encode()) % 500_000).scaleb(-2)


def post_payout(connection: sa.Connection, payout: dict[str, Any]) -> dict[str, Any]:
    _add_payout(connection, payout, PAYABLES, BANK)
    return payout


def reverse_payout(connection: sa.Connection, payout: dict[str, Any]) -> None:
    _add_payout(connection, payout, BANK, PAYABLES)


def paid_out(night: str) -> dict[str, Decimal]:
    """What has left the bank account for each merchant, net of reversals."""
    net: dict[str, Decimal] = {}
    for row in rows_of(journals, night):
        net[row["entry"]] = net.get(row["entry"], Decimal()) + Decimal(row["amount"]) * (
            1 if row["credit"] == BANK else -1
        )
    return {merchant: amount for merchant, amount in net.items() if amount}


def send_notice(connection: sa.Connection, night: str, text: str) -> None:
    _add(connection, notices, night, [{"text": text}])


def duplicates(night: str | None = None) -> int:
    """How many journals and notices arrived beyond the first for the same thing."""
    written = [(row["night"], row.get("entry")) for table in (journals, notices) for row in rows_of(table, night)]
    return len(written) - len(set(written))


def rows_of(table: sa.Table, night: str | None) -> list[dict[str, Any]]:
    with engine().connect() as connection:
        return [
            dict(row)
            for row in connection.execute(table.select().filter_by(**{"night": night} if night else {})).mappings()
        ]


def _add_payout(connection: sa.Connection, payout: Entry, debit: str, credit: str) -> None:
    row = {
        "entry": payout["merchant"],
        "debit": debit,
        "credit": credit,
        "amount": str(payout["amount"]),
        "text": "payout",
    }
    _add(connection, journals, payout["night"], [row])


def _item(entry: Entry) -> str:
    return f"{entry['reference']} {entry['amount']}"


def _add(connection: sa.Connection, table: sa.Table, night: str, rows: list[dict[str, Any]]) -> None:
    if rows:
        connection.execute(table.insert(), [{**row, "night": night} for row in rows])

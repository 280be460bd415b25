"""A stand-in for the accounting system."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from example_project import database
from example_project.statement import Entry

BANK, RECEIVABLES, PAYABLES, SUSPENSE = "1200 bank", "1400 receivables", "1600 payables", "1590 suspense"


def make_up_ledger(night: str, entries: list[Entry]) -> None:
    """Open items for six entries in seven, and from 4 to 40 invoices that are due."""
    with database.transaction() as connection:
        database.metadata.create_all(connection)
    items = [
        {
            "reference": e["reference"],
            "amount": str(e["amount"]),
            "account": RECEIVABLES if e["amount"] > 0 else PAYABLES,
        }
        for e in entries
        if e["number"] % 7
    ]
    invoices = [
        {"invoice": f"INV-{number:04}", "amount": str(Decimal("87.35") * number)}
        for number in range(1, min(max(len(entries) // 3, 4), 40) + 1)
    ]
    database.write_once(database.open_items, night, items)
    database.write_once(database.payables, night, invoices)


def open_items(night: str) -> list[dict[str, Any]]:
    return database.rows_of(database.open_items, night)


def payables(night: str) -> list[dict[str, Any]]:
    return sorted(database.rows_of(database.payables, night), key=lambda payable: payable["invoice"])


def post_journals(night: str, entries_by_key: Mapping[str, Mapping[str, Any]]) -> None:
    rows = []
    for key, entry in entries_by_key.items():
        debit, credit = (BANK, entry["account"]) if entry["amount"] > 0 else (entry["account"], BANK)
        details = {"entry": str(entry["number"]), "amount": str(abs(entry["amount"])), "text": entry["text"]}
        rows.append({"key": key, "debit": debit, "credit": credit, **details})
    database.write_once(database.journals, night, rows)


def send_notice(night: str, text: str, *, key: str) -> None:
    database.write_once(database.notices, night, [{"key": key, "text": text}])

"""For `celery -A example_project.app ckpt drill example_project.drill:night`, with the bank running."""

import uuid
from pathlib import Path

from celery_ckpt import chain
from example_project import bank, books
from example_project.statement import read_statement
from example_project.tasks import reconciliation

STATEMENT = Path(__file__).with_name("statement.sta")


def night(index: int) -> chain:
    """Its payouts are too small to need approval."""
    name = f"night {index} {uuid.uuid4().hex[:8]}"
    books.make_up_ledger(name, read_statement(STATEMENT).entries[:12])
    return reconciliation(name, STATEMENT)


def duplicates() -> int:
    return books.duplicates() + int(bank.call("duplicates"))

"""A stand-in for a bank that honours idempotency keys."""

import time

from example_project import database
from example_project.database import stalls


def transfer(night: str, invoice: str, amount: str, *, key: str) -> None:
    database.write_once(database.payments, night, [{"key": key, "invoice": invoice, "amount": amount}])
    with database.transaction() as connection:
        stalled = connection.execute(stalls.delete().where(stalls.c.night == night, stalls.c.invoice == invoice))
    if stalled.rowcount:
        time.sleep(60)


def stall_once(night: str, invoice: str) -> None:
    """Take this invoice's payment and then hang: the worst moment for the caller to die."""
    database.write_once(stalls, night, [{"invoice": invoice}])


def has_stalled(night: str) -> bool:
    return not database.rows_of(stalls, night)

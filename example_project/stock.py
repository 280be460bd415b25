"""The same writes as a stock Celery chain, for the demo to compare with."""

import uuid
from pathlib import Path
from typing import Any

from celery import chain

from example_project import bank, books
from example_project.app import app
from example_project.statement import read_statement


def reconciliation(night: str, statement: Path) -> Any:
    return chain(post.s(str(statement), night), pay.si(night), notify.si(night))


@app.task
def post(path: str, night: str) -> None:
    items = books.open_items(night)
    entries = [{**entry, "account": books.take_account(items, entry)} for entry in read_statement(Path(path)).entries]
    with books.engine().begin() as connection:
        books.post_journals(connection, night, entries)


@app.task
def pay(night: str) -> None:
    for payable in books.payables(night):
        bank.transfer(bank.login(), str(uuid.uuid4()), night, payable)


@app.task
def notify(night: str) -> None:
    with books.engine().begin() as connection:
        books.send_notice(connection, night, "done")

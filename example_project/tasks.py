"""The reconciliation, with a boundary after each write to another system."""

from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from celery.exceptions import Ignore
from sqlalchemy.exc import OperationalError

from celery_ckpt import CheckpointTask, chain, file_digest
from example_project import bank, books
from example_project.app import app
from example_project.statement import read_statement

Data = dict[str, Any]
APPROVAL_LIMIT = Decimal(1000)
RETRYING = {"autoretry_for": (OSError, OperationalError), "max_retries": 100, "default_retry_delay": 1}


def reconciliation(night: str, statement: Path, encoding: str | None = None) -> chain:
    return chain(
        login.si(),
        read.si(str(statement), encoding) if encoding else read.si(str(statement)),
        match.s(night),
        post.s(night),
        approve.si(night),
        pay.s(night),
        notify.si(night),
    )


@app.task(base=CheckpointTask, ckpt_ttl=bank.TOKEN_LIFE - 1, **RETRYING)
def login() -> str:
    return bank.login()


# Version 1 returned the bare list of entries.
@app.task(
    base=CheckpointTask,
    ckpt_inputs=lambda path, encoding=None: file_digest(path),
    ckpt_version=2,
    ckpt_migrations={1: lambda old: {"entries": old}},
)
def read(path: str, encoding: str | None = None) -> Data:
    return {"entries": read_statement(Path(path), encoding).entries}


@app.task(base=CheckpointTask, bind=True, **RETRYING)
def match(self: CheckpointTask, statement: Data, night: str) -> list[Data]:
    start = {"open": books.open_items(night), "matched": []}
    # Each save writes the whole state, so it is made once for a batch.
    loop = self.ckpt.iterate("entries", statement["entries"], key=lambda entry: entry["number"], every=500, state=start)
    for entry in loop:
        loop.state["matched"].append({**entry, "account": books.take_account(loop.state["open"], entry)})
    return list(loop.state["matched"])


@app.task(base=CheckpointTask, bind=True, **RETRYING)
def post(self: CheckpointTask, entries: list[Data], night: str) -> Data:
    self.ckpt.atomic("journals", books.post_journals, (night, entries), using=books.engine())
    return {
        "entries": len(entries),
        "net": sum((entry["amount"] for entry in entries), Decimal("0.00")),
        "unmatched": [entry for entry in entries if entry["account"] == books.SUSPENSE],
    }


@app.task(base=CheckpointTask, bind=True, **RETRYING)
def approve(self: CheckpointTask, night: str) -> list[Data]:
    payables = self.ckpt.step("payables", books.payables, (night,))
    total = sum(Decimal(payable["amount"]) for payable in payables)
    if total > APPROVAL_LIMIT and not self.ckpt.wait_for(
        "approval", subject=f"{len(payables)} payouts, {total} in all"
    ):
        raise Ignore
    return payables


@app.task(base=CheckpointTask, bind=True, **RETRYING)
def pay(self: CheckpointTask, payables: list[Data], night: str) -> int:
    transfer = partial(bank.transfer, self.ckpt.result_of("login"))  # the token is no part of what is paid
    for payable in payables:
        self.ckpt.effect(payable["invoice"], transfer, (night, payable), idempotent=True, not_applied=bank.TokenExpired)
    return len(payables)


@app.task(base=CheckpointTask, bind=True, **RETRYING)
def notify(self: CheckpointTask, night: str) -> Data:
    summary = {**self.ckpt.result_of("post"), "payouts": self.ckpt.result_of("pay")}
    text = f"{summary['entries']} entries, {len(summary['unmatched'])} to review, {summary['payouts']} payouts"
    self.ckpt.atomic("notice", books.send_notice, (night, text), using=books.engine())
    return summary

"""The reconciliation: five links, with a boundary after each write to another system."""

from collections import defaultdict
from decimal import Decimal
from pathlib import Path
from typing import Any

from celery_ckpt import CheckpointTask, chain
from example_project import bank, books
from example_project.app import app
from example_project.statement import Entry, read_statement

Data = dict[str, Any]


def reconciliation(night: str, statement: Path) -> chain:
    return chain(read.s(str(statement)), match.s(night), post.s(night), pay.s(night), notify.s(night))


@app.task(base=CheckpointTask)
def read(path: str) -> list[Entry]:
    return read_statement(Path(path)).entries


@app.task(base=CheckpointTask)
def match(entries: list[Entry], night: str) -> list[Data]:
    """Give each entry the account of the ledger's open item with the same reference and amount."""
    accounts = defaultdict(list)
    for item in books.open_items(night):
        accounts[item["reference"], Decimal(item["amount"])].append(item["account"])
    matched = []
    for entry in entries:
        candidates = accounts[entry["reference"], entry["amount"]]
        matched.append({**entry, "account": candidates.pop() if candidates else books.SUSPENSE})
    return matched


@app.task(base=CheckpointTask, bind=True)
def post(self: CheckpointTask, entries: list[Data], night: str) -> Data:
    books.post_journals(night, {f"{self.ckpt.key}:{entry['number']}": entry for entry in entries})
    return {
        "entries": len(entries),
        "net": sum((entry["amount"] for entry in entries), Decimal("0.00")),
        "unmatched": [entry for entry in entries if entry["account"] == books.SUSPENSE],
    }


@app.task(base=CheckpointTask, bind=True)
def pay(self: CheckpointTask, summary: Data, night: str) -> Data:
    # A crash in this loop runs it again from the top. The key is what keeps the bank from paying twice.
    payables = books.payables(night)
    for payable in payables:
        bank.transfer(night, payable["invoice"], payable["amount"], key=f"{self.ckpt.key}:{payable['invoice']}")
    return {**summary, "payouts": len(payables)}


@app.task(base=CheckpointTask, bind=True)
def notify(self: CheckpointTask, summary: Data, night: str) -> Data:
    text = f"{summary['entries']} entries, {len(summary['unmatched'])} to review, {summary['payouts']} payouts"
    books.send_notice(night, text, key=self.ckpt.key)
    return summary

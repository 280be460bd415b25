"""The night's settlement: a payout for each merchant, with its journal, at 10 bank calls a second."""

import logging
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from celery_ckpt import CheckpointTask, Failed, Limit, chain, chord, group, signals
from example_project import bank, books
from example_project.app import app
from example_project.tasks import RETRYING

Payout = dict[str, Any]


def night(day: str, merchants: Sequence[str], deadline: datetime) -> chord:
    """Fifty merchants at a time. One in a hundred may fail, to be redone in the morning."""
    settlements = group(settlement(day, merchant) for merchant in merchants)
    return chord(
        settlements.set(ckpt_concurrency=50, ckpt_tolerate="1%"), report.s(), run_id=f"night:{day}", deadline=deadline
    )


def settlement(day: str, merchant: str) -> chain:
    """A run of its own, which waits for any other of this merchant's, and reverses its journal if the payout fails."""
    return chain(
        fetch.s(day, merchant),
        post.s(),
        pay.s(),
        run_id=f"{day}:{merchant}",
        exclusive=f"merchant:{merchant}",
        undo_on_failure=True,
    )


@app.task(base=CheckpointTask, **RETRYING)
def fetch(day: str, merchant: str) -> Payout:
    return {"night": day, "merchant": merchant, "amount": books.sales_of(merchant)}


@app.task(base=CheckpointTask, bind=True, **RETRYING)
def reverse(self: CheckpointTask, _result: Payout | None) -> None:
    self.ckpt.atomic("reversal", books.reverse_payout, (self.ckpt.effects_of()["journal"],), using=books.engine())


@app.task(base=CheckpointTask, bind=True, ckpt_undo=reverse.s(), **RETRYING)
def post(self: CheckpointTask, payout: Payout) -> Payout:
    return self.ckpt.atomic("journal", books.post_payout, (payout,), using=books.engine())


@app.task(base=CheckpointTask, bind=True, ckpt_limits=[Limit(rate="10/s", key="bank")], **RETRYING)
def pay(self: CheckpointTask, payout: Payout) -> Payout:
    self.ckpt.effect("payout", bank.pay_out, (payout,), idempotent=True, not_applied=bank.AccountClosed)
    return payout


@app.task(base=CheckpointTask)
def report(results: list[Payout | Failed]) -> dict[str, Any]:
    failed = [result for result in results if isinstance(result, Failed)]
    return {"paid": len(results) - len(failed), "failed": [result.link for result in failed]}


@signals.run_overdue.connect
def warn(run_id: str, deadline: datetime, **_: object) -> None:
    logging.getLogger(__name__).warning("%s has not ended by %s.", run_id, deadline)

"""What is sent, and what operators do to it. Import this once the example's environment is set."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from celery_ckpt import InvalidAction, Run, chord, group
from example_project import books, drill, settlement, tasks
from example_project.app import app
from example_project.bank_server import Bank

MERCHANTS = 6
REDO = "the account is open again"
ENTRIES = drill.read_statement(drill.STATEMENT).entries
# Returns whether it is done. One that meets an outage is called again.
Step = Callable[[], bool]


class Reconciliation:
    """One in four needs an approval, and one in five is rewound when it has ended."""

    def __init__(self, number: int) -> None:
        self.run = Run(f"night {number}", app)
        self.runs = [self.run]
        books.make_up_ledger(self.run.id, ENTRIES[:12] if number % 4 else ENTRIES)
        self.steps: list[Step] = [self._send, self._follow, *([] if number % 5 else [self._rewind, self._follow])]

    def _send(self) -> bool:
        tasks.reconciliation(self.run.id, drill.STATEMENT).apply_async(run_id=self.run.id, resume=False)
        return True

    def _follow(self) -> bool:
        if self.run.state == "WAITING":
            for link in self.run.status().links:
                if link.awaits:
                    self.run.signal(link.awaits.signal, True, subject=link.awaits.subject)
        return self.run.ready()

    def _rewind(self) -> bool:
        with suppress(InvalidAction):  # the reply to the last try was lost, and a link is running
            self.run.rewind("post")
        return True

    def count(self, bank: Bank) -> tuple[Counter[str], Counter[str]]:
        """What was due, and what arrived."""
        night = self.run.id
        due = Counter(journals=len(ENTRIES), notices=1, payments=len(books.rows_of(books.invoices, night)))
        arrived = Counter({name: len(books.rows_of(getattr(books, name), night)) for name in ("journals", "notices")})
        arrived["payments"] = sum(paid == night for paid, _ in bank.payments.values())
        arrived["duplicates"] = books.duplicates(night) + bank.duplicates(night)
        return due, arrived


class Settlement:
    """Child runs, three at a time and under the bank's rate. One fails and is undone. The run is cancelled on its way
    and resumed, and the failure is then redone."""

    def __init__(self, number: int, bank: Bank) -> None:
        self._day, self._bank = f"day {number}", bank
        self._merchants = [f"M{number}-{place}" for place in range(MERCHANTS)]
        self._closed = self._merchants[number // 10 % MERCHANTS]
        self._cancel_at = number // 10 % (MERCHANTS - 1)
        bank.closed.add(self._closed)
        self.run = Run(self._day, app)
        self.runs = [self.run, *(Run(f"{self._day}:{merchant}", app) for merchant in self._merchants)]
        self.steps: list[Step] = [self._send, self._cancel, self._resume, self.run.ready, self._redo, self.run.ready]

    def _send(self) -> bool:
        members = group(settlement.settlement(self._day, merchant) for merchant in self._merchants)
        night = chord(members.set(ckpt_concurrency=3, ckpt_tolerate=1), settlement.report.s())
        night.apply_async(run_id=self._day, resume=False)
        return True

    def _cancel(self) -> bool:
        if len(self._payouts()) < self._cancel_at:
            return False
        with suppress(InvalidAction):  # it has ended
            self.run.cancel()
        return True

    def _resume(self) -> bool:
        with suppress(InvalidAction):  # it had ended
            self.run.resume()
        return True

    def _redo(self) -> bool:
        self._bank.closed.discard(self._closed)
        with suppress(InvalidAction):  # the reply to the last try was lost
            self.run.resume(tolerated=True, reason=REDO)
        return True

    def _payouts(self) -> list[tuple[str, object]]:
        return [payout for payout in list(self._bank.payouts.values()) if payout[0] in self._merchants]

    def count(self, _bank: Bank) -> tuple[Counter[str], Counter[str]]:
        """What was due, and what arrived."""
        journals, payouts = books.rows_of(books.journals, self._day), self._payouts()
        reversals = sum(row["debit"] == books.BANK for row in journals)
        arrived = Counter(journals=len(journals) - reversals, reversals=reversals, payments=len(payouts))
        arrived["duplicates"] = len(payouts) - len(dict(payouts))
        arrived["unbalanced"] = int(books.paid_out(self._day) != dict(payouts))
        return Counter(journals=MERCHANTS + 1, reversals=1, payments=MERCHANTS), arrived

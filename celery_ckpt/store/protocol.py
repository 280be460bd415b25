"""The operations that the engine needs from a store.

Each is atomic, and durable when it returns. Each sees one namespace, and takes its time from the
store's clock. Each raises `StoreUnavailable` when it cannot tell whether it happened.

`grace` is how long the caller has to publish the dispatches that it gets back. After that,
`take_due` hands them to someone else.
"""

from collections.abc import Collection, Sequence
from typing import Protocol

from celery_ckpt.errors import UnknownRun
from celery_ckpt.model.records import Event, Lane, Link, RunRecord, Snapshot, ValueKind
from celery_ckpt.model.requests import (
    Amendment,
    Change,
    Claim,
    Claimed,
    Dispatch,
    Heartbeat,
    Outcome,
    Receipt,
    Submission,
)
from celery_ckpt.model.states import RunState


class Store(Protocol):
    def identity(self) -> str:
        """A random id, fixed when the store was created."""

    def close(self) -> None: ...

    # Runs. Those that take a run id raise `UnknownRun`.

    def create(self, submission: Submission, grace: float) -> Change | None:
        """Store a run and queue its first links. None if the id is taken."""

    def read(self, run_id: str, links: Collection[str] | None = None) -> Snapshot:
        """The run with the named links, or with all of them."""

    def values(self, run_id: str, kind: ValueKind, links: Collection[str]) -> dict[str, bytes]:
        """The values of this kind that the named links have."""

    def history(self, run_id: str) -> list[Event]:
        """Oldest first."""

    def runs(self, state: RunState | None, limit: int) -> list[RunRecord]:
        """Newest first."""

    def amend(self, amendment: Amendment, grace: float) -> Change | None:
        """Apply an operator's change. None if the run has moved."""

    # Attempts.

    def claim(self, claim: Claim) -> Claimed | None:
        """Start an attempt. None if the ticket is stale. Repeating a claim gives the same answer."""

    def finish(
        self, run_id: str, link: str, token: str, outcome: Outcome, grace: float, *, if_lapsed: bool = False
    ) -> Change | None:
        """End an attempt and queue what follows. None if `token` has lost the link.

        Repeating a finish that went through changes nothing and is accepted again.
        """

    def heartbeat(self, beat: Heartbeat) -> float:
        """Renew leases, hold back resends and advance lanes. Returns the store's time."""

    def lapsed(self, limit: int) -> list[tuple[str, Link]]:
        """Running links whose lease has run out, with their run ids."""

    # The outbox.

    def take_due(self, limit: int, grace: float) -> list[Dispatch]:
        """Links whose `send_at` has come."""

    def sent(self, receipts: Sequence[Receipt]) -> None:
        """Note that messages are in the broker. Links that have moved on are left alone."""

    def overdue_lanes(self) -> list[Lane]:
        """Lanes that hold a link whose `resend_at` has come."""

    def resend_overtaken(self, lane: str, sent_before: float, limit: int) -> int:
        """Make overdue links that were sent before a time due at once. Returns how many."""

    def resend_probe(self, lane: str, next_probe_after: float) -> bool:
        """Make the longest overdue link due at once, if it is time for the lane's next probe."""

    def take_unannounced(self, limit: int, grace: float) -> list[str]:
        """Ids of runs whose `announce_at` has come."""

    def announced(self, run_id: str, state_revision: int) -> None:
        """Note what the result backend was told. If that is out of date, the run is due again."""


def unknown_run(run_id: str, store: str, namespace: str) -> UnknownRun:
    return UnknownRun(
        f"No such run in {store}, namespace {namespace!r}. Check the id, ckpt_store_url and ckpt_namespace.",
        run_id=run_id,
    )

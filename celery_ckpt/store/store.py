"""Defines `Store`, the operations on runs. Each is atomic, and those that take a run id raise `UnknownRun`.

The rules are in `transactions.py`. `grace` is how long the caller has to publish the messages that it gets back, before
a sweeper takes them from the outbox.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from celery_ckpt.model import transitions
from celery_ckpt.model.boundaries import Boundary, BoundaryKey, BoundaryKind
from celery_ckpt.model.commands import (
    BoundaryRead,
    BoundaryWrite,
    Change,
    Claim,
    Claimed,
    Inputs,
    Outcome,
    Result,
    RunUpdate,
    Submission,
)
from celery_ckpt.model.graph import splice_replacements
from celery_ckpt.model.records import Cost, Event, Link, RestoreMark, Snapshot, ValueKey, ValueKind
from celery_ckpt.store import queries, transactions
from celery_ckpt.store.outbox import Outbox
from celery_ckpt.store.runs import RunQueries
from celery_ckpt.store.view import RunView


class Store(Outbox, RunQueries):
    """The runs of one namespace, on any backend."""

    def identity(self) -> str:
        """Return the store's random id, which tickets name."""
        return self.backend.identity()

    def check(self) -> None:
        """Raise once if the store has lost its data. After that, `identity` is the new one."""
        self.backend.now()

    def close(self) -> None:
        """Close this process's connections."""
        self.backend.close()

    def create(self, submission: Submission, grace: float) -> Change | None:
        """Store a run and queue its first links. Return None if the id is taken."""
        record = partial(transitions.new_run, submission)
        return self._notify_observer(
            self.backend.create_run(record, lambda run: transactions.create_run(run, submission, grace))
        )

    def read(self, run_id: str, links: Collection[str] | None = None) -> Snapshot:
        """Return a snapshot of the run with the named links, or with all of them."""

        def snapshot(run: RunView) -> Snapshot:
            found = splice_replacements(run.links(None)) if links is None else tuple(run.links(links))
            keys = {(link.name, name) for link in found for name in (link.doubt, link.awaits) if name}
            return Snapshot(run.record, found, run.now(), run.boundaries(keys))

        if links == () and (sight := self.quick.glance(run_id)):
            return Snapshot(sight.record, (), sight.now)
        return self.backend.on_run(run_id, snapshot, write=False, first=links)

    def outline(self, run_id: str) -> Snapshot:
        """Return a snapshot in which a long stretch of committed links at the start may have only their names."""

        def snapshot(run: RunView) -> Snapshot | None:
            found = queries.read_outline(run)
            return Snapshot(run.record, found, run.now()) if found else None

        return self.backend.on_run(run_id, snapshot, write=False) or self.read(run_id)

    def values(self, run_id: str, kind: ValueKind, links: Collection[str]) -> dict[str, bytes]:
        """Return the values of this kind that the named links have."""
        found = self.backend.on_run(run_id, lambda run: run.values([(link, kind) for link in links]), write=False)
        return {link: data for (link, _), data in found.items() if data is not None}

    def small_values(self, run_id: str, keys: Collection[ValueKey], limit: int) -> dict[ValueKey, bytes | None]:
        """Return those of the values that exist. One of more than `limit` bytes is given as None."""
        return self.backend.on_run(run_id, lambda run: run.values(keys, limit), write=False)

    def result(self, run_id: str, link: str) -> Result:
        """Return a link's result, gathered through joins and replacements. A missing one is empty."""
        return (
            self.backend.on_run(run_id, lambda run: queries.read_results(run, (link,), None), write=False) or (b"",)
        )[0]

    def history(self, run_id: str, revisions: range | None = None) -> list[Event]:
        """Return one event for each revision, oldest first."""
        return self.backend.on_run(
            run_id, lambda run: run.events(revisions or range(1, run.record.revision + 1)), write=False
        )

    def attach(self, run_id: str, name: str, continuation: bytes, grace: float) -> Change:
        """Add a continuation, unless the run has had one of this name."""
        return self.backend.on_run(
            run_id, lambda run: transactions.attach_continuation(run, name, continuation, grace), write=True
        )

    def tasks(self) -> dict[str, bool]:
        """Return the task names that workers have, and whether they checkpoint each."""
        return self.backend.tasks()

    def register_tasks(self, tasks: Mapping[str, bool]) -> None:
        """Record a worker's task names, and whether it checkpoints each."""
        if changed := dict(tasks.items() - self.backend.tasks().items()):
            self.backend.save_tasks(changed)

    def update_run(self, update: RunUpdate, grace: float) -> Change | None:
        """Apply an operator's change. Return None if the run has moved since the change was worked out."""
        self.quick.forget()
        names = [link.name for link in update.links]
        work = partial(transactions.update_run, update=update, grace=grace)
        return self._notify_observer(self.backend.on_run(update.expected.id, work, write=True, first=names))

    def claim(self, claim: Claim) -> Claimed | None:
        """Start an attempt, or return None if the ticket is stale. Repeating a claim gives the same answer."""
        return self._claimed(
            self.quick.change(claim.ticket.run, claim.ticket.link, partial(transactions.claim_link, claim=claim))
        )

    def _claimed(self, started: transactions.ClaimResult | None) -> Claimed | None:
        if started is None:
            return None
        change, link, inputs, next_link = started
        self._notify_observer(change)
        return Claimed(change.run, link, inputs or self.inputs(change.run.id, link), next_link) if link else None

    def inputs(self, run_id: str, link: Link) -> Inputs:
        """Return a link's arguments and the results before them, whatever their size."""
        return self.backend.on_run(run_id, lambda run: queries.read_inputs(run, link, None), write=False) or Inputs(
            b"", ()
        )

    def precedes(self, run_id: str, name: str, link: Link) -> bool:
        """Return whether the link waited for the named one."""
        return self.backend.on_run(run_id, lambda run: queries.precedes(run, name, link), write=False)

    def boundaries(self, run_id: str, keys: Collection[BoundaryKey]) -> dict[BoundaryKey, Boundary]:
        """Return those of the boundaries that exist, with their data."""
        return self.backend.on_run(run_id, lambda run: run.boundaries(keys), write=False)

    def list_boundaries(
        self, run_id: str, links: Collection[str] | None, kinds: Collection[BoundaryKind]
    ) -> list[Boundary]:
        """Return the boundaries of these links and kinds, without their data."""
        return self.backend.on_run(run_id, lambda run: run.list_boundaries(links, kinds), write=False)

    def read_boundaries(self, run_id: str, link: str, token: str, keys: Collection[BoundaryKey]) -> BoundaryRead | None:
        """Read boundaries for a running attempt. Return None if `token` has lost the link."""
        return self.backend.on_run(
            run_id, lambda run: transactions.read_boundaries(run, link, token, keys), write=False, first=[link]
        )

    def read_cached(self, run_id: str, link: str, token: str) -> BoundaryRead | None:
        """Answer `read_boundaries` for no keys from the fast path's cache, if that is under 1 ms old."""
        sight = self.quick.current(run_id, link)
        return (
            BoundaryRead(sight.record.halted, sight.now, {}) if sight and sight.links[link].is_held_by(token) else None
        )

    def save_boundary(self, run_id: str, write: BoundaryWrite) -> BoundaryRead | None:
        """Store a running attempt's write. Return None if its token has lost the link."""
        return self.quick.change(run_id, write.link, partial(transactions.save_boundary, write=write))

    def finish(
        self, run_id: str, link: str, token: str, outcome: Outcome, grace: float, *, if_lapsed: bool = False
    ) -> Change | None:
        """Commit an attempt's outcome and queue what follows. Return None if `token` has lost the link.

        Repeating a finish that went through changes nothing and is accepted again. With `if_lapsed`, a lease that has
        been renewed meanwhile is left alone.
        """
        work = partial(
            transactions.finish_attempt, name=link, token=token, outcome=outcome, grace=grace, if_lapsed=if_lapsed
        )
        if outcome.state == "SUCCESS":
            return self._notify_observer(self.quick.change(run_id, link, work))
        self.quick.forget()
        return self._notify_observer(self.backend.on_run(run_id, work, write=True, first=[link]))

    def finish_and_claim(
        self, run_id: str, link: str, token: str, outcome: Outcome, grace: float, next_claim: Claim
    ) -> tuple[Change | None, Claimed | None]:
        """Do `finish` and, where possible, `claim` in the same write. A link that is claimed needs no message."""

        def both(run: RunView) -> tuple[Change | None, transactions.ClaimResult | None]:
            ended = transactions.finish_attempt(run, link, token, outcome, grace, False)
            return transactions.claim_next(run, ended, next_claim) if ended else (None, None)

        ended, started = self.quick.change(run_id, link, both, ahead=2)
        return self._notify_observer(ended), self._claimed(started)

    def mark_spent(self, run_id: str, link: str) -> None:
        """Record that a link's key was read after its attempt had ended."""
        self.backend.on_run(run_id, partial(transactions.mark_spent, name=link), write=True, first=[link])

    def mark_restored(self, who: str, lost_at: float | None = None) -> bool:
        """Mark the store as restored. Return False if it has been since `lost_at`, the time of a lost write."""
        # After a failover the clock is another machine's, and may be behind.
        earliest = max([lost_at or 0.0, *(run.created_at for run in self.runs(None, 1))])

        def marked(mark: RestoreMark, now: float) -> RestoreMark | None:
            is_known = lost_at is not None and mark.at >= lost_at
            return None if is_known else RestoreMark(max(now, earliest, mark.at + 1e-3), who, is_set=True)

        return self.backend.change_restore_mark(marked)

    def add_checkpoint_time(self, run_id: str, link: str, seconds: float) -> None:
        """Add to the time that a link has spent on checkpoints."""
        more = Cost(checkpoint_seconds=seconds)
        self.backend.update_links([(run_id, link)], lambda _, found, __: replace(found, cost=found.cost + more))

    def lapsed(self, limit: int) -> list[tuple[str, Link]]:
        """Return the running links whose lease has run out, with their run ids."""
        return [(run_id, link) for (run_id, _), link in self.backend.expired("lease_until", limit)]

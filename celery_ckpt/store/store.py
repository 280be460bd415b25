"""The operations on runs. Each is atomic, and those that take a run id raise `UnknownRun`.

`grace` is how long the caller has to publish the dispatches that it gets back. After that, the outbox
hands them to someone else.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from celery_ckpt.errors import InvalidSetting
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
from celery_ckpt.settings import Settings
from celery_ckpt.store import queries, transactions
from celery_ckpt.store.backend import RunView
from celery_ckpt.store.outbox import Outbox
from celery_ckpt.store.runs import RunQueries


class Store(Outbox, RunQueries):
    def identity(self) -> str:
        return self.backend.identity()

    def check(self) -> None:
        """Raises once if the store has lost its data, after which `identity` is the new one."""
        self.backend.now()

    def close(self) -> None:
        self.backend.close()

    def create(self, submission: Submission, grace: float) -> Change | None:
        """Store a run and queue its first links. None if the id is taken."""
        record = partial(transitions.new_run, submission)
        return self._notify_observer(
            self.backend.create_run(record, lambda run: transactions.create_run(run, submission, grace))
        )

    def read(self, run_id: str, links: Collection[str] | None = None) -> Snapshot:
        """The run with the named links, or with all of them."""

        def snapshot(run: RunView) -> Snapshot:
            found = splice_replacements(run.links(None)) if links is None else tuple(run.links(links))
            keys = {(link.name, name) for link in found for name in (link.doubt, link.awaits) if name}
            return Snapshot(run.record, found, run.now(), run.boundaries(keys))

        if links == () and (sight := self.quick.glance(run_id)):
            return Snapshot(sight.record, (), sight.now)
        return self.backend.on_run(run_id, snapshot, write=False, first=links)

    def outline(self, run_id: str) -> Snapshot:
        """As `read`, except that of a long stretch of committed links at the start it may give only the names."""

        def snapshot(run: RunView) -> Snapshot | None:
            found = queries.read_outline(run)
            return Snapshot(run.record, found, run.now()) if found else None

        return self.backend.on_run(run_id, snapshot, write=False) or self.read(run_id)

    def values(self, run_id: str, kind: ValueKind, links: Collection[str]) -> dict[str, bytes]:
        """The values of this kind that the named links have."""
        found = self.backend.on_run(run_id, lambda run: run.values([(link, kind) for link in links]), write=False)
        return {link: data for (link, _), data in found.items() if data is not None}

    def small_values(self, run_id: str, keys: Collection[ValueKey], limit: int) -> dict[ValueKey, bytes | None]:
        """Those that exist. One of more than `limit` bytes is None."""
        return self.backend.on_run(run_id, lambda run: run.values(keys, limit), write=False)

    def result(self, run_id: str, link: str) -> Result:
        """Through joins and replacements. Empty where it is missing."""
        return (
            self.backend.on_run(run_id, lambda run: queries.read_results(run, (link,), None), write=False) or (b"",)
        )[0]

    def history(self, run_id: str, revisions: range | None = None) -> list[Event]:
        """One event for each revision, oldest first."""
        return self.backend.on_run(
            run_id, lambda run: run.events(revisions or range(1, run.record.revision + 1)), write=False
        )

    def attach(self, run_id: str, name: str, continuation: bytes, grace: float) -> Change:
        """Add a continuation, unless the run has had one of this name."""
        return self.backend.on_run(
            run_id, lambda run: transactions.attach_continuation(run, name, continuation, grace), write=True
        )

    def tasks(self) -> dict[str, bool]:
        """The task names that workers have, and whether they checkpoint each."""
        return self.backend.tasks()

    def register_tasks(self, tasks: Mapping[str, bool]) -> None:
        if changed := dict(tasks.items() - self.backend.tasks().items()):
            self.backend.save_tasks(changed)

    def update_run(self, update: RunUpdate, grace: float) -> Change | None:
        """Apply an operator's change. None if the run has moved."""
        self.quick.forget()
        names = [link.name for link in update.links]
        work = partial(transactions.update_run, update=update, grace=grace)
        return self._notify_observer(self.backend.on_run(update.expected.id, work, write=True, first=names))

    def claim(self, claim: Claim) -> Claimed | None:
        """Start an attempt. None if the ticket is stale. Repeating a claim gives the same answer."""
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
        """Whatever their size."""
        return self.backend.on_run(run_id, lambda run: queries.read_inputs(run, link, None), write=False) or Inputs(
            b"", ()
        )

    def precedes(self, run_id: str, name: str, link: Link) -> bool:
        return self.backend.on_run(run_id, lambda run: queries.precedes(run, name, link), write=False)

    def boundaries(self, run_id: str, keys: Collection[BoundaryKey]) -> dict[BoundaryKey, Boundary]:
        return self.backend.on_run(run_id, lambda run: run.boundaries(keys), write=False)

    def list_boundaries(
        self, run_id: str, links: Collection[str] | None, kinds: Collection[BoundaryKind]
    ) -> list[Boundary]:
        """Without their data."""
        return self.backend.on_run(run_id, lambda run: run.list_boundaries(links, kinds), write=False)

    def read_boundaries(self, run_id: str, link: str, token: str, keys: Collection[BoundaryKey]) -> BoundaryRead | None:
        """Boundaries, for a running attempt. None if `token` has lost the link."""
        return self.backend.on_run(
            run_id, lambda run: transactions.read_boundaries(run, link, token, keys), write=False, first=[link]
        )

    def read_cached(self, run_id: str, link: str, token: str) -> BoundaryRead | None:
        """As `look` with no keys, if a write has only just found that out. It costs no round trip."""
        sight = self.quick.current(run_id, link)
        return (
            BoundaryRead(sight.record.halted, sight.now, {}) if sight and sight.links[link].is_held_by(token) else None
        )

    def save_boundary(self, run_id: str, write: BoundaryWrite) -> BoundaryRead | None:
        """None if the entry's token has lost the link."""
        return self.quick.change(run_id, write.link, partial(transactions.save_boundary, write=write))

    def finish(
        self, run_id: str, link: str, token: str, outcome: Outcome, grace: float, *, if_lapsed: bool = False
    ) -> Change | None:
        """End an attempt and queue what follows. None if `token` has lost the link.

        Repeating a finish that went through changes nothing and is accepted again.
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
        """`finish`, and in the same write `claim` if that can be had. A link that is claimed needs no message."""

        def both(run: RunView) -> tuple[Change | None, transactions.ClaimResult | None]:
            ended = transactions.finish_attempt(run, link, token, outcome, grace, False)
            return transactions.claim_next(run, ended, next_claim) if ended else (None, None)

        ended, started = self.quick.change(run_id, link, both, ahead=2)
        return self._notify_observer(ended), self._claimed(started)

    def mark_spent(self, run_id: str, link: str) -> None:
        """For a key that is read after its attempt has ended."""
        self.backend.on_run(run_id, partial(transactions.mark_spent, name=link), write=True, first=[link])

    def mark_restored(self, who: str, lost_at: float | None = None) -> bool:
        """Set the mark of a restored store. False if a mark has been set since `lost_at`, the time of a lost write."""
        # After a failover the clock is another machine's, and may be behind.
        earliest = max([lost_at or 0.0, *(run.created_at for run in self.runs(None, 1))])

        def marked(mark: RestoreMark, now: float) -> RestoreMark | None:
            is_known = lost_at is not None and mark.at >= lost_at
            return None if is_known else RestoreMark(max(now, earliest, mark.at + 1e-3), who, is_set=True)

        return self.backend.change_restore_mark(marked)

    def add_checkpoint_time(self, run_id: str, link: str, seconds: float) -> None:
        more = Cost(checkpoint_seconds=seconds)
        self.backend.update_links([(run_id, link)], lambda _, found, __: replace(found, cost=found.cost + more))

    def lapsed(self, limit: int) -> list[tuple[str, Link]]:
        """Running links whose lease has run out, with their run ids."""
        return [(run_id, link) for (run_id, _), link in self.backend.expired("lease_until", limit)]


def open_store(settings: Settings) -> Store:
    if not settings.store_url.startswith(("redis", "sentinel")):
        from celery_ckpt.store.sql.backend import SqlBackend

        return Store(SqlBackend(settings))
    try:
        from celery_ckpt.store.redis.backend import RedisBackend
    except ModuleNotFoundError as error:
        raise InvalidSetting(
            f"A Redis store needs {error.name}. Install celery_ckpt's `redis` extra, or run: pip install redis"
        ) from None
    return Store(RedisBackend(settings))

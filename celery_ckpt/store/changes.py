"""Moves runs on: stores them, claims and completes their links, and applies operators' updates.

Each is one guarded operation of the backend. A read comes first only where the change depends on other links: when a
result has expired, a member of a tolerant group ends, or a run with `ckpt_inputs` goes on after a break.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from celery_ckpt.errors import StoreUnavailable
from celery_ckpt.model import revisits, tolerance, transitions, writes
from celery_ckpt.model.boundaries import CLEARED_ON_REWIND, WRITES
from celery_ckpt.model.commands import (
    MAX_MESSAGES,
    BoundaryRead,
    BoundaryWrite,
    Change,
    Claim,
    Claimed,
    ExpiredResult,
    Inputs,
    Outcome,
    RunUpdate,
    Submission,
)
from celery_ckpt.model.records import Event, Link, Notice, RunRecord, Snapshot, ValueKey
from celery_ckpt.model.transitions import Moment
from celery_ckpt.model.writes import RunWrite
from celery_ckpt.store import queries, results
from celery_ckpt.store.backend import Backend
from celery_ckpt.store.listener import channel_of, is_announced
from celery_ckpt.store.view import RunView

# Ends of an attempt after which the world may have changed.
_BREAKS = ("crashed", "handed over", "stopped")


class RunChanges:
    """The part of `Store` that changes runs."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.observer: Callable[[Change], None] | None = None  # hears of each revision that this process makes

    def create(self, submission: Submission, grace: float) -> Change | None:
        """Store a run and queue its first links. Return None if the id is taken."""
        return self._apply(writes.of_submission(submission, grace))

    def claim(self, claim: Claim) -> Claimed | None:
        """Start an attempt, or return None if the ticket is stale.

        Of several copies of a message, only the first finds the link queued. Repeating a claim gives the same answer.
        """
        while (claimed := self.backend.claim(claim)) == "late":
            if self._hold_for_checks(claim):
                return None
            claim = replace(claim, stale_after=math.inf)
        return self._report_claim(claimed) if isinstance(claimed, Claimed) else None

    def save_boundary(self, run_id: str, write: BoundaryWrite) -> BoundaryRead | None:
        """Store a running attempt's write. Return None if its token has lost the link."""
        return self.backend.save_boundary(run_id, write)

    def complete(
        self,
        run_id: str,
        name: str,
        token: str,
        outcome: Outcome,
        grace: float,
        *,
        seen: Snapshot | None = None,
        next_claim: Claim | None = None,
        if_lapsed: bool = False,
    ) -> Change | None:
        """Commit an attempt's outcome and queue what follows. Return None if `token` has lost the link.

        `seen` is the run and the link as the attempt knows them. `next_claim` is made in the same write, if that
        queues its link. With `if_lapsed`, a lease that has been renewed meanwhile is left alone. Repeating a commit
        that went through changes nothing, and is accepted again.
        """
        writes_made = seen.links[0].writes if seen else 0
        is_break = outcome.event.action in _BREAKS
        while True:
            # After a break, the run's inputs may have to be checked, which only its present record says.
            if seen is None or is_break:
                seen = self._read_link(run_id, name)
            if not (seen.links and (link := seen.links[0]).is_held_by(token)):
                return self._find_completed(run_id, name, token, outcome, next_claim)
            if link.has_lost(writes_made) or (if_lapsed and (link.lease.until or 0.0) > seen.now):
                return None
            write = writes.of_outcome(seen.run, link, outcome, Moment(seen.now, grace), if_lapsed=if_lapsed)
            if outcome.need:
                write = self.backend.read_run(run_id, partial(_with_renewal, write, outcome.need))
            if outcome.member_result is not None:
                write = self.backend.read_run(run_id, partial(_with_member_ended, write, outcome.member_result))
            if is_break and link.revisit != "check" and not seen.run.halted:
                write = self._with_checks(write, seen.run)
            if change := self._apply(replace(write, next_claim=next_claim) if next_claim else write):
                return replace(change, claimed=self._report_claim(change.claimed)) if change.claimed else change
            seen = None

    def update_run(self, update: RunUpdate, grace: float) -> Change | None:
        """Apply an operator's update. Return None if what it depends on has moved since it was worked out."""
        write = writes.of_update(update, grace)
        if not (update.cancelled or update.ended_by):
            write = self._with_checks(write, update.expected, wakes=bool(update.wakes))
        return self._apply(write)

    def wake(self, run_id: str, name: str) -> bool:
        """Queue a waiting link if its time has come, for the next sweep to send. Return whether it was."""
        seen = self._read_link(run_id, name)
        for link in seen.links:
            if link.state == "WAITING" and (link.outbox.send_at or math.inf) <= seen.now:
                write = writes.of_requeue(seen.run, link, Event("woke", "sweeper", link=name), seen.now)
                return bool(self._apply(write if seen.run.halted else self._with_checks(write, seen.run)))
        return False

    def block(self, seen: Snapshot, links: Sequence[Link], label: str, grace: float) -> Change | None:
        """Have queued links wait for a semaphore. Return None if one has moved since it was read."""
        return self._apply(writes.of_blocking(seen.run, links, label, Moment(seen.now, grace)))

    def unblock(self, seen: Snapshot, links: Sequence[Link], grace: float) -> Change | None:
        """Queue blocked links. Return None if one has moved since it was read."""
        run, write = seen.run, writes.of_unblocking(seen.run, links, Moment(seen.now, grace))
        is_break = seen.now - max(links[0].blocked_at or seen.now, run.checked_at or 0.0) >= grace
        return self._apply(self._with_checks(write, run) if is_break and not (run.halted or run.checks) else write)

    def attach(self, run_id: str, name: str, continuation: bytes, grace: float) -> Change:
        """Add a continuation, unless the run has had one of this name."""
        while True:
            run, had = self.backend.read_run(
                run_id, lambda view: (view.record, view.values([(name, "continuation")], 0))
            )
            if (
                change := Change(run, ())
                if had
                else self._apply(writes.of_continuation(run, name, continuation, grace))
            ):
                return change

    def change_queued(
        self, run_id: str, move: tuple[Link, Link], values: Mapping[ValueKey, bytes], event: Event | None, grace: float
    ) -> Change | None:
        """Change a link that no worker has had yet. Return None if it has moved since it was read."""
        return self._apply(RunWrite(run_id=run_id, grace=grace, event=event, moves=(move,), values=values))

    def mark_spent(self, run_id: str, name: str) -> None:
        """Record that a link's key was read after its attempt had ended."""
        while links := [link for link in self._read_link(run_id, name).links if not link.spent]:
            self._apply(RunWrite(run_id=run_id, moves=((links[0], replace(links[0], spent=True)),)))

    def drop_used_results(
        self, run_id: str, reader: str, blobs_of: Callable[[list[bytes]], list[str]], grace: float
    ) -> Sequence[Notice]:
        """Drop the `ckpt_keep_result=False` results that a link was the last to need.

        Return the notice that is stored with that, if they have blobs to delete.
        """
        while True:
            write, small = self.backend.read_run(run_id, partial(results.find_used_results, reader=reader))
            if not write.moves:
                return ()
            names = " ".join(blobs_of(small))
            if change := self._apply(replace(write, notices=(("blobs", names),), grace=grace) if names else write):
                return change.notices

    def inputs(self, run_id: str, link: Link) -> Inputs:
        """Return a link's arguments and the results before them, whatever their size."""
        return self.backend.read_run(run_id, lambda run: next(queries.read_inputs(run, [link], None))) or Inputs(
            b"", ()
        )

    def _apply(self, write: RunWrite) -> Change | None:
        change = self.backend.change_run(write)
        if change and change.event:
            run = change.run
            if self.observer:
                self.observer(change)
            if run.state_revision == run.revision and not run.is_live and is_announced(run):
                with suppress(StoreUnavailable):  # waiters poll too
                    self.backend.announce(channel_of(self.backend.identity(), run.id))
        return change

    def _report_claim(self, claimed: Claimed) -> Claimed:
        if self.observer and not claimed.is_repeat:
            self.observer(Change(claimed.run, (), (), transitions.start_event(claimed.link, claimed.run.updated_at)))
        return claimed if claimed.inputs else replace(claimed, inputs=self.inputs(claimed.run.id, claimed.link))

    def _read_link(self, run_id: str, name: str) -> Snapshot:
        return self.backend.read_run(
            run_id, lambda run: Snapshot(run.record, tuple(run.links([name])), run.now()), first=[name]
        )

    def _find_completed(
        self, run_id: str, name: str, token: str, outcome: Outcome, next_claim: Claim | None
    ) -> Change | None:
        """Return the answer to a commit whose reply was lost, or None if the attempt was ended in another way."""

        def find(run: RunView) -> tuple[Change, bool] | None:
            # History outlasts the link's own state, which a retry or a rewind may have replaced by now.
            if run.ending_of(token) != outcome.event.action:
                return None
            following = [one for link in run.links([name]) for one in link.plan.successors[:MAX_MESSAGES]]
            links, now = run.links([name, *following]), run.now()
            due = [] if run.record.halted else [link for link in links if transitions.is_due(link, now)]
            has_claimed = next_claim is not None and any(link.is_held_by(next_claim.token) for link in links)
            return Change(run.record, queries.outbox_messages(run, due, now)), has_claimed

        if (found := self.backend.read_run(run_id, find)) is None:
            return None
        return replace(found[0], claimed=self.claim(next_claim)) if next_claim and found[1] else found[0]

    def _hold_for_checks(self, claim: Claim) -> bool:
        """Have a late link wait for a check of its run's inputs. Return False if there are none to check."""
        while True:
            seen = self._read_link(claim.ticket.run, claim.ticket.link)
            links = [link for link in seen.links if transitions.may_claim(seen.run, link, claim)]
            if not (links and transitions.came_late(seen.run, links[0], claim, seen.now)):
                return False
            event = Event("held", claim.worker, "its message came late", link=claim.ticket.link)
            write = writes.of_requeue(seen.run, links[0], event, seen.now)
            # A check that is under way serves this link too.
            if not seen.run.checks and len((write := self._with_checks(write, seen.run)).moves) == 1:
                return False
            if self._apply(write):
                return True

    def _with_checks(self, write: RunWrite, run: RunRecord, *, wakes: bool = False) -> RunWrite:
        """Add a check of the run's inputs to a write, if a link goes on after it."""

        is_undoing = write.fields.get("undo", run.undo) is not None

        def add(view: RunView) -> RunWrite:
            goes_on = (
                wakes or write.ready or revisits.accepts_inputs(write) or queries.has_tasks_after(view, write.releases)
            )
            return (
                revisits.with_checks(write, view.fingerprinted(), Moment(view.now(), write.grace)) if goes_on else write
            )

        return self.backend.read_run(run.id, add) if run.guarded and not is_undoing else write


def _with_member_ended(write: RunWrite, result: bytes, run: RunView) -> RunWrite:
    """End the link's innermost tolerant member that has room, unless it has failed and may have done its work."""
    [(link, after)] = write.moves
    has_failed = after is not None and after.state != "SUCCESS"
    has_written = has_failed and (link.last_write or run.record.reshaped)
    if has_written and tolerance.may_have_done_work(run.list_boundaries([link.name], WRITES)):
        return write
    for member in (one for one in reversed(link.plan.groups) if one.tolerate != 0):
        rest = queries.rest_of_member(run, link, member)
        if has_failed and _has_worked_before(run, rest):
            return write
        if not has_failed or tolerance.has_room(run.record, member, rest):
            return tolerance.with_member_ended(write, run.record, member, rest, result)
    return write


def _has_worked_before(run: RunView, links: Sequence[Link]) -> bool:
    """Return whether one of these links may have done its work before a rewind."""
    spent = {link.name for link in links if link.is_spent}
    records = run.list_boundaries(spent, WRITES) if spent else []
    # One with no records has read its key, or has had members or a child.
    return tolerance.may_have_done_work(records) or bool(spent - {one.link for one in records})


def _with_renewal(write: RunWrite, need: ExpiredResult, run: RunView) -> RunWrite:
    [source] = run.links([need.link])
    steps = run.list_boundaries([source.name], CLEARED_ON_REWIND) if source.state == "SUCCESS" else ()
    return revisits.with_renewal(write, need, source, steps, Moment(run.now(), write.grace))

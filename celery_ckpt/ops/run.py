"""Defines `Run`: one execution of a chain, and what an operator can do to it."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from celery import Signature
from celery.contrib.abortable import AbortableAsyncResult

from celery_ckpt.appdb.locks import refuse_own_lock
from celery_ckpt.engine.actions import Decision, Reads, apply_action, cancel_damaged
from celery_ckpt.engine.core import current_user
from celery_ckpt.engine.deadlines import is_cancel
from celery_ckpt.engine.outcomes import has_lost_result
from celery_ckpt.errors import InvalidAction, NotSupported, RunDamaged
from celery_ckpt.model import actions, preconditions
from celery_ckpt.model.commands import RunUpdate
from celery_ckpt.model.names import clean_text
from celery_ckpt.model.preview import delivered_to, preview
from celery_ckpt.model.records import Event, Snapshot
from celery_ckpt.model.transitions import Moment
from celery_ckpt.model.writes import touched_by
from celery_ckpt.ops.actions import ActionPlanner, answers_by_link
from celery_ckpt.ops.families import why_unwanted
from celery_ckpt.ops.handle import RunHandle
from celery_ckpt.ops.replan import replan
from celery_ckpt.ops.undo import UndoPlanner, redo_run, undo_run
from celery_ckpt.ops.views import ActionResult, SignalResult
from celery_ckpt.payload.digest import digest

_READS: dict[str, Reads] = {"cancel": "record", "resume": "outline"}


class Request(NamedTuple):
    """A front end's order, which may reach a run twice, and the run's revision from before it first could."""

    id: str
    revision: int


class Run(RunHandle):
    """One execution of a chain, by id. It reads the store, so it works in any process that has the app's settings.

        run = Run("reconcile:2026-03-01", app)
        if run.failed():
            run.resume(reason="the bank is back")
        run.get()

    Every action returns which links it reuses and which it runs, and raises `InvalidAction` if it cannot apply. It
    takes `reason`, which history keeps; `dry_run`, which changes nothing; and `if_revision`, which refuses the action
    if the run has moved since `status()` gave that revision. One on a link also takes `attempt`, which refuses it if
    the link has had another since.
    """

    _actor: str | None = None  # who a front end acts for
    _shown: int | None = None  # the revision that they were shown
    _request: Request | None = None
    _cancels_seen_until: float | None = None  # the time of the last cancel of a child run that they were shown

    def resume(
        self,
        *,
        tolerated: bool = False,
        reason: str | None = None,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> ActionResult:
        """Continue a failed, cancelled or parked run, with fresh retry and crash budgets.

        A link that parked after a crash, or as an unmatched member, needs `rerun` or `skip`. An effect that is in doubt
        and cannot be looked up needs `resolve`. With `tolerated`, the members that failed and were tolerated run again
        too, and then what follows them, as after a rewind.
        """
        decide = partial(self._planner(dry_run).resume_by_hand, tolerated, self._cancels_seen_until)
        return self._act(
            "resume", None, decide, reason, dry_run, if_revision, "tolerated members too" if tolerated else None
        )

    def undo(self, *, reason: str | None = None, dry_run: bool = False, if_revision: int | None = None) -> ActionResult:
        """Reverse a run that is at rest: call the `ckpt_undo` of each link that has done its work, the last first.

        A link that has none is left as it is. The run goes forward no more, and ends in UNDONE.
        """
        decide = partial(undo_run, self.app, self._engine, "asked", dry_run=dry_run)
        return self._act("undo", None, decide, reason, dry_run, if_revision)

    def redo(self, *, reason: str | None = None, dry_run: bool = False, if_revision: int | None = None) -> ActionResult:
        """Start an undone run again. The links that were reversed get new keys, and all others keep their records."""
        return self._act("redo", None, partial(redo_run, self._planner(dry_run)), reason, dry_run, if_revision)

    def cancel(
        self, *, reason: str | None = None, dry_run: bool = False, if_revision: int | None = None
    ) -> ActionResult:
        """Start no further link. A running one stops at its next boundary, or commits if it finishes first.

        A run whose own record is damaged in the store is cancelled for good, and can then be pruned.
        """
        try:
            return self._act("cancel", None, actions.cancel, reason, dry_run, if_revision)
        except RunDamaged as error:
            is_meant = if_revision is None and self._shown is None and self._request is None
            if not (is_meant and self._engine.store.run_record(self.id).damage):
                raise
            return ActionResult(cancel_damaged(self._engine, self.id, error, dry_run=dry_run), (), ())

    def revoke(
        self,
        connection: Any = None,
        terminate: bool = False,
        signal: str | None = None,
        wait: bool = False,
        timeout: float | None = None,
    ) -> ActionResult:
        """Cancel the run, by `AsyncResult`'s name for it. With `terminate`, its running links are terminated too."""
        done = self.cancel()
        if terminate and (running := [link.task_id for link in self.status().links if link.state == "STARTED"]):
            options = {"connection": connection, "signal": signal, "reply": wait, "timeout": timeout}
            self.app.control.revoke(running, terminate=True, **options)
        return done

    def abort(self) -> None:
        """Have `is_aborted()` return True in each of the run's links that is an `AbortableTask`."""
        AbortableAsyncResult(self.id, app=self.app).abort()

    def rewind(
        self,
        link: str,
        *,
        forget: Collection[tuple[str, str]] = (),
        attempt: int | None = None,
        reason: str | None = None,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> ActionResult:
        """Run `link` and all after it again. Their effects and atomic blocks are not repeated.

        `forget` lists, as (link, name), those that should be. Each then gets a new key.
        """
        decide = partial(self._planner(dry_run).rewind, link, forget)
        detail = f"forgot {list(forget)}" if forget else None
        return self._act("rewind", link, decide, reason, dry_run, if_revision, detail, attempt)

    def rerun(
        self,
        link: str | None = None,
        *,
        all: bool = False,
        attempt: int | None = None,
        reason: str | None = None,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> ActionResult:
        """Let a link run that parked after a crash, over a changed list or send, or for going past a resolved effect.

        With `all`, say that every unmatched member is new: those of `link`'s replacement, or of the whole run.
        """
        if link is None and (not all or attempt is not None):
            raise InvalidAction("Name the link, or pass all=True with no attempt.", run_id=self.id)
        decide = partial(self._planner(dry_run).rerun, link, all)
        detail = "all unmatched members" if all else None
        return self._act("rerun", link, decide, reason, dry_run, if_revision, detail, attempt)

    def skip(
        self,
        link: str,
        *,
        value: Any,
        attempt: int | None = None,
        reason: str | None = None,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> ActionResult:
        """Commit a failed or parked link with a value given by hand, and go on."""
        decide = partial(self._planner(dry_run).skip, link, value)
        return self._act("skip", link, decide, reason, dry_run, if_revision, attempt=attempt)

    def resolve(
        self,
        link: str,
        effect: str,
        *,
        happened: bool,
        value: Any = ...,
        attempt: int | None = None,
        reason: str | None = None,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> ActionResult:
        """Settle an effect that is in doubt, and go on.

        Pass `happened=True` with the effect's result as `value`, or `happened=False` and no `value`.
        """
        decide = partial(self._planner(dry_run).resolve, link, effect, happened, value)
        detail = f"{effect!r} {'happened' if happened else 'did not happen'}"
        return self._act("resolve", link, decide, reason, dry_run, if_revision, detail, attempt)

    def signal(
        self,
        name: str,
        value: Any = None,
        *,
        subject: Any = None,
        link: str | None = None,
        attempt: int | None = None,
        reason: str | None = None,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> SignalResult:
        """Answer `wait_for(name, subject=subject)`, now or when it comes. The first signal for each wins.

        With `link`, it answers that link alone. Without, it answers every link that waits for it. With `attempt` too,
        it is refused unless that attempt still runs, or still waits for this name and subject.
        """
        if link is None and attempt is not None:
            raise InvalidAction("An attempt is one link's. Name that too.", run_id=self.id)
        decide = partial(self._planner(dry_run).signal, name, value, subject, link, must_answer=attempt is not None)
        # History is not encrypted.
        said = f" = {value!r:.200}" + ("" if subject is None else f" about {subject!r:.500}")
        detail = repr(name) + (
            (f" = {value}" if isinstance(value, bool) else "") if self._engine.codec.cipher else said
        )
        snapshot, update = self._apply("signal", link, decide, reason, dry_run, if_revision, detail, attempt)
        return SignalResult(update is not None, *preview(snapshot, update), delivered_to(snapshot, update))

    def accept_inputs(
        self,
        link: str,
        *,
        attempt: int | None = None,
        reason: str | None = None,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> ActionResult:
        """Keep what a link made of its inputs although they have changed, and go on."""
        decide = partial(actions.accept_inputs, link)
        return self._act("accept_inputs", link, decide, reason, dry_run, if_revision, attempt=attempt)

    def replan(
        self, chain: Signature, *, reason: str | None = None, dry_run: bool = False, if_revision: int | None = None
    ) -> ActionResult:
        """Adopt a new plan, in which every link that has started keeps its name, task, arguments and predecessors."""
        return self._act("replan", None, partial(replan, self.app, self._engine, chain), reason, dry_run, if_revision)

    def _planner(self, dry_run: bool) -> ActionPlanner:
        return ActionPlanner(self.app, self._engine, self.id, dry_run)

    def _act(
        self,
        action: str,
        link: str | None,
        decide: Decision,
        reason: str | None,
        dry_run: bool,
        if_revision: int | None,
        detail: str | None = None,
        attempt: int | None = None,
    ) -> ActionResult:
        snapshot, update = self._apply(action, link, decide, reason, dry_run, if_revision, detail, attempt)
        if action == "cancel":  # it has not waited for its links to be read
            with suppress(RunDamaged):
                snapshot = self._engine.store.read(self.id)
        return ActionResult(update is not None, *preview(snapshot, update))

    def _apply(
        self,
        action: str,
        link: str | None,
        decide: Decision,
        reason: str | None,
        dry_run: bool,
        if_revision: int | None,
        detail: str | None,
        attempt: int | None,
    ) -> tuple[Snapshot, RunUpdate | None]:
        def answer(snapshot: Snapshot, at: Moment, event: Event) -> RunUpdate | None:
            since_request = self._events_since(self._request.revision, snapshot) if self._request else []
            if self._request and any(one.request_id == self._request.id for one in since_request):
                raise InvalidAction("This has been done already.", run_id=self.id)
            if link is not None:
                preconditions.refuse_reversed(snapshot, link)
            if link is not None and attempt is not None:
                preconditions.check_attempt(snapshot, link, attempt)
                if action == "rewind":
                    preconditions.check_unanswered(snapshot, link)
            since_shown = [] if self._shown is None else self._events_since(self._shown, snapshot)
            preconditions.check_untouched(snapshot, since_shown, [link])
            update = decide(snapshot, at, event)
            if update and since_shown:
                preconditions.check_untouched(snapshot, since_shown, touched_by(update))
            if update and snapshot.run.cancelled and not update.cancelled:  # nobody lifts one that they have not seen
                cancels = [one for one in since_request if is_cancel(one)]
                preconditions.check_untouched(snapshot, cancels, [one.link for one in cancels])
            return update

        if not dry_run:
            refuse_own_lock(self._engine.settings.store_url)
        event = Event(
            action,
            self._actor or current_user(),
            clean_text(str(reason)) if reason else None,
            link=link,
            detail=detail and clean_text(detail),
            request_id=self._request.id if self._request else None,
        )
        reads = _READS.get(action, "links")
        return self._reading(
            lambda engine: apply_action(
                engine, self.id, answer, event, dry_run=dry_run, if_revision=if_revision, reads=reads
            )
        )

    def _events_since(self, revision: int, snapshot: Snapshot) -> list[Event]:
        if not 0 <= revision <= snapshot.run.revision:
            raise InvalidAction(f"It has no revision {revision}. Look at it again.", run_id=self.id)
        return self._engine.store.history(self.id, range(revision + 1, snapshot.run.revision + 1))


class GroupRun(Run):
    """What sending a group returns: a `Run` that is also a sequence of its `results`, as a `GroupResult` is."""

    join_native = Run.join

    def get(self, *args: Any, **options: Any) -> Any:
        """Do as `Run.get` does. A `callback` is called for each member, as `join` does it."""
        return self.join(*args, **options) if options.get("callback") else super().get(*args, **options)

    def waiting(self) -> bool:
        """Return whether the run is still going."""
        return not self.ready()

    def save(self) -> None:
        """Refuse, since a restored `GroupResult` would not follow the run through a resume or a replacement."""
        raise NotSupported("It is saved already. In place of GroupResult.restore(id), use Run(id).", run_id=self.id)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.results)

    def __getitem__(self, index: Any) -> Any:
        return self.results[index]

    def __len__(self) -> int:
        return len(self.results)

    def __bool__(self) -> bool:
        return True


def cancel_for_good(run: Run, *, dry_run: bool, **_options: object) -> ActionResult:
    """Give up a run of which any record is damaged, so that it can be pruned."""
    try:
        run._engine.store.read_whole(run.id)
    except RunDamaged as error:
        return ActionResult(cancel_damaged(run._engine, run.id, error, dry_run=dry_run), (), ())
    raise InvalidAction("It is not damaged. Cancel it in the usual way.", run_id=run.id)


def last_answered(run: Run, name: str, subject: Any) -> str | None:
    """Return the link that has last had a signal of its own with this name and subject, if any has."""
    answers = answers_by_link(run._engine, run.id, digest([name, subject]))
    return answers[-1].link if answers else None


def points_of_no_return(run: Run) -> list[str]:
    """Describe the links that an undo would leave as they are, though they have completed an effect or a block."""
    return list(UndoPlanner(run.app, run._engine, run._engine.store.read(run.id), dry_run=True).points_of_no_return())


def resume_listed(run: Run, *, tolerated: bool, reason: str | None, dry_run: bool) -> tuple[ActionResult, list[str]]:
    """Resume a run that nobody has named, unless it is a child that is not wanted.

    It leaves the links that have done their work and lost only its result, and returns those too.
    """
    left: list[str] = []

    def decide(snapshot: Snapshot, at: Moment, event: Event) -> RunUpdate | None:
        left[:] = [link.name for link in snapshot.links if has_lost_result(run._engine, link)]
        update = run._planner(dry_run).resume(tolerated, snapshot, at, event, set(left))
        if update is None or not snapshot.run.parent_link:
            return update
        if why := why_unwanted(run._engine.store, snapshot.run):
            raise InvalidAction(why, run_id=run.id)
        # The notice finds a cancel or a skip in its parent that comes after that look.
        return replace(update, notices=(*update.notices, ("parent", "")))

    return run._act("resume", None, decide, reason, dry_run, None), left

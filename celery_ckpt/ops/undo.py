"""Plans an undo and a redo: finds the work that a run has done, and what reverses each part."""

from base64 import b64decode
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.adapter.protocols import App, Canvas
from celery_ckpt.engine import children, rest
from celery_ckpt.engine.actions import apply_action
from celery_ckpt.engine.core import Engine, current_user, decode_result
from celery_ckpt.engine.members import read_members
from celery_ckpt.engine.outcomes import encrypt_event, error_outcome, has_lost_result
from celery_ckpt.errors import CheckpointError, InvalidAction, RunParked, StoreUnavailable
from celery_ckpt.model import actions, undo
from celery_ckpt.model.boundaries import KEPT_ON_REWIND, WRITES, Boundary, BoundaryKey
from celery_ckpt.model.commands import Plan, RunUpdate
from celery_ckpt.model.graph import counted_links, last_of, tasks_of
from celery_ckpt.model.members import PLAN, Member
from celery_ckpt.model.names import OWN_RESULT_NAME, member_prefix
from celery_ckpt.model.records import Event, Link, Snapshot, Undo
from celery_ckpt.model.transitions import Moment, enqueue
from celery_ckpt.ops.actions import ActionPlanner
from celery_ckpt.ops.blocks import settle_block
from celery_ckpt.payload.failures import Failure
from celery_ckpt.planner.matching import mark_done_by_hand, with_question
from celery_ckpt.planner.undo import Reversal, plan_undo

_COMMITS = ("committed", "replaced", "skip")


@dataclass(frozen=True)
class Work:
    """A link that has done something, even if a rewind has dropped it since."""

    name: str
    options: LinkOptions
    undo: Canvas | bool | None  # as `ckpt_undo` has it
    child: str | None
    has_written: bool  # it has completed an effect or a block
    link: Link | None


class UndoPlanner:
    """Reads what one snapshot's run has done."""

    def __init__(self, app: App, engine: Engine, snapshot: Snapshot, *, dry_run: bool) -> None:
        self._app, self._engine, self._snapshot, self._dry_run = app, engine, snapshot, dry_run
        self._run, self._links = snapshot.run, {link.name: link for link in snapshot.links}

    def undo(self, event: Event, why: Undo) -> RunUpdate:
        """Return the update that starts the undo. Raise `InvalidAction` if the run is not ready for one."""
        self._refuse_unless_ready()
        reversals = {
            work.name: Reversal(
                work.options, work.undo if isinstance(work.undo, Mapping) else None, work.child, self._result(work)
            )
            for work in self._work.values()
            if work.undo or (work.child and work.undo is None)
        }
        plan = plan_undo(self._app, self._engine, self._run, self._order(), reversals)
        update = undo.begin_undo(self._snapshot, event, why, self._asking_about_skipped(plan))
        return replace(update, boundaries=self._settled)

    def points_of_no_return(self) -> Iterator[str]:
        """Describe each link, here or in a child run, with no `ckpt_undo` and an effect, a block or a skip."""
        for work in self._work.values():
            if work.undo is None and (work.has_written or (work.link and work.link.skipped)):
                yield f"link {work.name!r}"
        for work, child in self._children:
            if work.undo is None:
                yield from (f"{link} of run {work.child!r}" for link in child.points_of_no_return())

    @cached_property
    def _children(self) -> list[tuple[Work, "UndoPlanner"]]:
        """The child runs that have been sent, and have no undo yet. Raises `InvalidAction` if one is gone."""
        store, run_id, found = self._engine.store, self._run.id, []
        works = [work for work in self._work.values() if work.child]
        stored = {one.id: one for one in store.backend.records({work.child or "" for work in works})}
        for work in works:
            child = stored.get(work.child or "")
            if not children.has_sent(store, run_id, work.name, work.child or "", child):
                continue
            if child and not (child.pruned or child.damage):
                if child.undo is None:
                    found.append((work, UndoPlanner(self._app, self._engine, store.read(child.id), dry_run=True)))
            elif work.undo is None:
                message = f"Its child run {work.child!r} is pruned, damaged or missing, so it cannot be reversed."
                raise InvalidAction(message, run_id=run_id, link=work.name)
        return found

    def _refuse_unless_ready(self) -> None:
        snapshot, store = self._snapshot, self._engine.store
        if not rest.is_at_rest(store, self._run):
            message = "It is still going. Cancel it, wait until nothing of it runs, then undo it."
            raise InvalidAction(message, run_id=self._run.id)
        for link in snapshot.links:
            if link.state == "PARKED" and link.parked_by != "no return":
                raise actions.refusal(
                    snapshot, link, "It is parked, so nobody knows what it has done. Answer it first."
                )
        for one in self._writes:
            if (one.kind, one.state) == ("effect", "open"):
                message = f"Its effect {one.name!r} is in doubt. Resolve that first."
                raise InvalidAction(message, run_id=self._run.id, link=one.link)
        for _, child in self._children:
            child._refuse_unless_ready()

    @cached_property
    def _writes(self) -> list[Boundary]:
        return self._engine.store.list_boundaries(self._run.id, None, KEPT_ON_REWIND)

    @cached_property
    def _settled(self) -> dict[BoundaryKey, Boundary | None]:
        """The blocks that were cut short, each as its database has it."""
        cut_short = (one for one in self._writes if (one.kind, one.state) == ("atomic", "open"))
        return {
            one.key: settle_block(self._app, self._engine, self._run.id, one, dry_run=self._dry_run)
            for one in cut_short
        }

    @cached_property
    def _history(self) -> list[Event]:
        return self._engine.store.history(self._run.id)

    @cached_property
    def _work(self) -> dict[str, Work]:
        engine, codec = self._engine, self._engine.codec
        written = {one.link for one in self._writes if (self._settled.get(one.key) or one).state == "done"}
        worked = set(written)
        for event in reversed(self._history if self._run.plan_version else ()):  # a rewind leaves no other trace
            if event.action == "redo":
                break
            worked.update([event.link or ""] if event.action in _COMMITS else ())
        found = {}
        for link in tasks_of(self._snapshot.links):
            if (
                link.name in worked
                or link.committed
                or has_lost_result(engine, link)
                or (link.plan.child and link.attempts)
            ):
                options = LinkOptions.decode(link.plan.options, codec)
                its_undo = self._undo_of(link.plan.task, options)
                found[link.name] = Work(link.name, options, its_undo, link.plan.child, link.name in written, link)
        for _, member in self._dropped:
            if member.name in worked or (member.child and member.attempts):
                options = (
                    LinkOptions.decode(b64decode(member.undo_options), codec) if member.undo_options else LinkOptions()
                )
                its_undo = self._undo_of(member.task, options)
                found[member.name] = Work(member.name, options, its_undo, member.child, member.name in written, None)
        return found

    @cached_property
    def _dropped(self) -> list[tuple[str, Member]]:
        """The links that rewinds and replans have dropped, each with the link of today's plan that it came from."""
        found: list[tuple[str, Member]] = []
        origins = {name: name for name in (*self._links, PLAN)} if self._run.reshaped else {}
        while origins:
            lists = read_members(self._engine, self._run.id, origins)
            level = [
                (origins[parent], member)
                for parent, members in lists.items()
                for member in members.values()
                if member.name not in self._links and member.task
            ]
            found += level
            origins = {member.name: origin for origin, member in level}
        return found

    def _undo_of(self, task: str, options: LinkOptions) -> Canvas | bool | None:
        if options.undo or options.needs_no_undo:
            return options.undo or False
        known = self._engine.catalog(task)  # a lone task's, or one that a deploy has added
        return cast("Canvas | bool | None", known.options.undo if known else None)

    def _result(self, work: Work) -> object:
        """Return a link's own result. Its replacement's is not that: the members have undos of their own."""
        link = work.link
        if link and link.replaced_by:
            link = self._links.get(member_prefix(link.name) + OWN_RESULT_NAME)
        if work.child or not (link and link.committed) or link.result.dropped:
            return None
        return decode_result(self._engine.codec, self._engine.store.result(self._run.id, link.name))

    def _order(self) -> dict[str, Sequence[str]]:
        """Return what each link came after. Dropped ones follow today's members, in the order that they ran."""
        dropped = [(origin, member.name) for origin, member in self._dropped if member.name in self._work]
        ran_at = {event.link: at for at, event in enumerate(self._history if dropped else ())}
        behind: dict[str, list[str]] = defaultdict(list)
        for origin, name in sorted(dropped, key=lambda pair: ran_at.get(pair[1], 0)):
            behind[origin if origin == PLAN else last_of(self._links, origin).name].append(name)
        order: dict[str, Sequence[str]] = {}
        for link in self._snapshot.links:
            before = [behind[name][-1] if behind.get(name) else name for name in link.plan.after]
            order |= _in_a_row([link.name, *behind.get(link.name, ())], before)
        return order | _in_a_row(behind[PLAN], list(order))

    def _asking_about_skipped(self, plan: Plan) -> Plan:
        def asking(link: Link) -> Link:
            forward = self._links.get(link.plan.undoes or "")
            if forward is None or not forward.skipped or forward.plan.child:
                return link
            question = (
                f"It reverses {forward.name!r}, which was skipped. If that work was done, call rerun({link.name!r}). "
                f"If there is nothing to reverse, call skip({link.name!r}, value=None)."
            )
            return with_question(self._engine, self._run.id, link, question)

        return replace(plan, links=tuple(map(asking, plan.links)))


def _in_a_row(names: Sequence[str], first_after: Sequence[str]) -> dict[str, Sequence[str]]:
    return {name: [names[at - 1]] if at else first_after for at, name in enumerate(names)}


def undo_run(
    app: App, engine: Engine, why: Undo, snapshot: Snapshot, _at: Moment, event: Event, *, dry_run: bool
) -> RunUpdate | None:
    """Plan an undo, unless one has begun."""
    app.loader.import_default_modules()
    return None if snapshot.run.undo else UndoPlanner(app, engine, snapshot, dry_run=dry_run).undo(event, why)


def undo_failed_run(app: App, engine: Engine, run_id: str) -> None:
    """Start the undo of a run that has failed and come to rest, or park it if that cannot reverse all."""

    def decide(snapshot: Snapshot, _at: Moment, event: Event) -> RunUpdate | None:
        if not (snapshot.run.wants_undo and rest.is_at_rest(engine.store, snapshot.run)):
            return None
        in_doubt = [snapshot.boundaries.get((link.name, link.doubt or "")) for link in snapshot.links]
        if any(one and one.kind == "effect" for one in in_doubt):  # its answer lets the link go on
            return None
        planner = UndoPlanner(app, engine, snapshot, dry_run=False)
        try:
            if (point := next(planner.points_of_no_return(), None)) is None:
                return planner.undo(event, "failed")
            why = f"{point} has completed an effect or block or was skipped, and has no ckpt_undo: a point of no return"
        except StoreUnavailable:
            raise
        except (CheckpointError, TypeError) as error:
            why = f"its undo could not start: {error}"
        return _parked(engine, snapshot, why)

    apply_action(engine, run_id, decide, Event("undo", current_user(), "it has failed, and has undo_on_failure"))


def _parked(engine: Engine, snapshot: Snapshot, why: str) -> RunUpdate:
    link = next(link for link in counted_links(snapshot) if link.state == snapshot.run.state)
    how = (
        "raised Ignore"
        if link.state == "IGNORED"
        else f"failed ({Failure.decode(link.error, engine.codec).summary[:500]})"
    )
    parked = RunParked(
        f"It {how}, and nothing was undone, because {why.rstrip('.')}. To go on, fix the cause and resume the run. To "
        "reverse what can be, call undo().",
        run_id=snapshot.run.id,
        link=link.name,
    )
    event = replace(error_outcome("PARKED", "parked", link, parked).event, who=current_user(), link=link.name)
    return undo.park_instead(snapshot, encrypt_event(engine, event), link)


def redo_run(planner: ActionPlanner, snapshot: Snapshot, at: Moment, event: Event) -> RunUpdate:
    """Plan a redo: new keys for the links that were reversed, and a rewind to them."""
    run, store = snapshot.run, planner.engine.store
    if run.state != "UNDONE":
        advice = "Let its undo end first, or resume that." if run.undo else "Only an undone run can be redone."
        raise InvalidAction(f"It is {run.state}. {advice}", run_id=run.id)
    records = store.list_boundaries(run.id, None, (*WRITES, "kept addition"))
    # One that was skipped as it asked has had nothing to reverse.
    undos = [one for one in snapshot.links if one.plan.undoes and one.plan.parent is None and not one.unmatched]
    reversed_links = {one.plan.undoes or "" for one in undos}
    by_hand = {one.name for one in snapshot.links if one.skipped} - {
        one.plan.undoes for one in undos if not one.plan.child
    }
    by_hand |= {one.plan.undoes or "" for one in undos if one.skipped}
    update, cleared = undo.redo(snapshot, at, event, reversed_links)
    keys = undo.new_keys(reversed_links, (one for one in records if one.link in reversed_links), run.redos + 1, at.now)

    def asking(link: Link) -> Link:
        # No answer from before the undo must fit.
        link = mark_done_by_hand(planner.engine, run.id, replace(link, attempts=link.attempts + 1))
        return enqueue(link, at) if link.state == "QUEUED" else link  # which parks it

    links = tuple(asking(link) if link.name in by_hand else link for link in update.links)
    return planner.clearing(replace(update, links=links), cleared, keys, by_hand)

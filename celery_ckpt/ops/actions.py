"""Plans the actions that need more than a snapshot: stored values, boundaries, or the app's own database."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.adapter.protocols import App, Canvas
from celery_ckpt.appdb.lookup import find_databases
from celery_ckpt.engine.core import Engine
from celery_ckpt.engine.members import digests_of, dump_members, read_members
from celery_ckpt.engine.submit import link_difference, plan_difference
from celery_ckpt.errors import InvalidAction, UnreadableValue, UnstorableValue
from celery_ckpt.model import actions
from celery_ckpt.model.boundaries import (
    CLEARED_ON_REWIND,
    KEPT_ON_REWIND,
    QUESTION,
    SIGNALS,
    TOMBSTONE,
    AppDatabase,
    AtomicRecord,
    Boundary,
    BoundaryKey,
)
from celery_ckpt.model.commands import Plan, RunUpdate
from celery_ckpt.model.graph import downstream_of, has_started, merge_plan, predecessors
from celery_ckpt.model.members import (
    PLAN,
    Members,
    as_member,
    identify,
    inherit_counts,
    record_progress,
    spent_among,
    stem_of,
    unfinished_among,
)
from celery_ckpt.model.names import idempotency_key, is_name, member_prefix, run_key
from celery_ckpt.model.records import ASKING, Event, Link, Snapshot
from celery_ckpt.model.resolve import clear_boundaries, forget_effects, resolve_effect
from celery_ckpt.model.transitions import Moment
from celery_ckpt.payload.compare import difference
from celery_ckpt.payload.digest import digest
from celery_ckpt.payload.failures import Failure
from celery_ckpt.payload.versions import result_metadata
from celery_ckpt.planner.compile import plan_of
from celery_ckpt.planner.links import Origin
from celery_ckpt.planner.shapes import kind_of


@dataclass(frozen=True)
class ActionPlanner:
    """Reads what an action needs from the store, and returns its `RunUpdate`.

    These reads come after the snapshot. They are current if the update applies, since any attempt in between would have
    moved its link.
    """

    app: App
    engine: Engine
    run_id: str
    dry_run: bool

    def skip(self, name: str, value: Any, snapshot: Snapshot, at: Moment, event: Event) -> RunUpdate | None:
        """Plan a skip, and make sure that the link's unfinished atomic blocks can no longer commit."""
        link = actions.find_link(snapshot, name)
        stored, value = self._encode(value, link, **result_metadata(self.engine.catalog, link.plan.task, link, at.now))
        if link.skipped and self._equals(self.engine.store.values(self.run_id, "result", [name]).get(name), value):
            return None
        update = actions.skip(name, stored, snapshot, at, event)
        return replace(
            update, boundaries=self._fence_atomics(self.engine.store.list_boundaries(self.run_id, [name], ["atomic"]))
        )

    def rerun(self, name: str | None, every: bool, snapshot: Snapshot, at: Moment, event: Event) -> RunUpdate | None:
        """Plan a rerun. For a link that has parked over what it sends, that answers its question."""
        if every or name is None:
            update = actions.rerun_unmatched(name, snapshot, at, event)
        else:
            update = actions.rerun(name, snapshot, at, event)
        if update is None:
            return None
        changed = {link.name for link in update.links}
        asking = [(one.name, QUESTION) for one in snapshot.links if one.parked_by in ASKING and one.name in changed]
        questions = self.engine.store.boundaries(self.run_id, asking) if asking else {}
        return replace(update, boundaries={key: replace(one, state="done") for key, one in questions.items()})

    def rewind(
        self, name: str, forget: Collection[BoundaryKey], snapshot: Snapshot, at: Moment, event: Event
    ) -> RunUpdate | None:
        """Plan a rewind, with the boundaries that it clears and the effects that it forgets."""
        store = self.engine.store
        undone = {link.name for link in downstream_of(snapshot.links, actions.find_link(snapshot, name).name)}
        keys = [self._forgettable(pair, name, undone) for pair in forget]
        found = store.boundaries(self.run_id, keys)
        forgotten = forget_effects(snapshot, {key: found.get(key) for key in keys}, at.now)
        update = actions.rewind(name, snapshot, at, event, forgets=bool(forgotten))
        if update is None:
            return None
        self._fence_atomics(found.values())
        return replace(
            update,
            boundaries=clear_boundaries(store.list_boundaries(self.run_id, undone, CLEARED_ON_REWIND)) | forgotten,
            values={**update.values, **self._members(update.dropped)},
        )

    def resolve(
        self, name: str, effect: str, happened: bool, value: Any, snapshot: Snapshot, at: Moment, event: Event
    ) -> RunUpdate | None:
        """Plan an answer about an effect in doubt. For an atomic block, check the answer against its database."""
        link = actions.find_link(snapshot, name)
        if not isinstance(happened, bool) or happened == (value is ...):
            raise actions.refusal(
                snapshot, link, "Pass happened=True with its result as `value`, or happened=False alone."
            )
        found = self.engine.store.boundaries(self.run_id, [(name, effect)] if is_name(effect) else []).get(
            (name, effect)
        )
        instead = "" if link.doubt is None else f" {link.doubt!r} is."
        if found is None or found.kind not in KEPT_ON_REWIND:
            raise actions.refusal(snapshot, link, f"No effect named {effect!r} is in doubt.{instead}")
        stored, value = self._encode(value, link) if happened else (None, None)
        if found.state == "open":
            if found.kind == "atomic" and not happened and link.doubt == effect and link.state != "STARTED":
                found = _fence_atomic(self.app, self.engine, self.run_id, found, dry_run=self.dry_run)
            elif found.kind == "atomic" and not _find_atomic_record(
                self.app, self.engine, self.run_id, found, fence=False
            ):
                raise actions.refusal(
                    snapshot, link, f"The block {effect!r} has not committed. Rerun the link, or skip it."
                )
            # From history, because a resume starts the count again.
            retried = any((one.link, one.action) == (name, "retried") for one in self.engine.store.history(self.run_id))
            return resolve_effect(found, stored, snapshot, at, event, has_retried=retried)
        if (found.state == "done") == happened and (not happened or self._equals(found.data, value)):
            return None
        known = "has its result" if found.state == "done" else "did not happen"
        raise actions.refusal(snapshot, link, f"The effect {effect!r} is not in doubt: it {known}.{instead}")

    def signal(
        self, name: str, value: Any, subject: Any, snapshot: Snapshot, at: Moment, event: Event
    ) -> RunUpdate | None:
        """Plan a signal. Repeating one is accepted, and changing its value is refused."""
        if not is_name(name):
            raise InvalidAction(
                f"A signal's name is text of 1 to 200 characters, not {name!r:.60}.", run_id=self.run_id
            )
        try:
            key = (SIGNALS, digest([name, subject]))
        except UnstorableValue as error:
            raise InvalidAction(f"Subjects cannot be compared: {error}", run_id=self.run_id) from None
        stored, value = self._encode(value, None)
        if earlier := self.engine.store.boundaries(self.run_id, [key]).get(key):
            if self._equals(earlier.data, value):
                return None
            message = f"It has had the signal {name!r} for this subject, with another value. The first one stands."
            raise InvalidAction(message, run_id=self.run_id)
        return actions.signal(
            Boundary(link=SIGNALS, name=key[1], kind="signal", state="done", data=stored), snapshot, event
        )

    def _members(self, dropped: Collection[str]) -> actions.Values:
        """Return the new list of members of each link whose replacement is dropped."""
        # As they were planned, not as replacements have spliced them.
        links = self.engine.store.read(self.run_id, dropped).links if dropped else ()
        spent, unfinished, by_parent = spent_among(links), unfinished_among(links), defaultdict(list)
        for link in links:
            by_parent[link.plan.parent or ""].append(link)
        return {
            (parent, "members"): dump_members(record_progress(members, by_parent[parent], spent, unfinished))
            for parent, members in (read_members(self.engine, self.run_id, by_parent) if links else {}).items()
        }

    def _forgettable(self, pair: object, target: str, undone: set[str]) -> BoundaryKey:
        if not (isinstance(pair, list | tuple) and len(pair) == 2 and all(map(is_name, pair))):
            raise InvalidAction(
                f"`forget` is a list of (link, name) pairs, and {pair!r:.60} is none.", run_id=self.run_id
            )
        # A link of an earlier replacement is gone from the plan, and its effects are not.
        if not any(pair[0] == name or pair[0].startswith(member_prefix(name)) for name in undone):
            message = f"A rewind to {target!r} does not run it again, so its effects cannot be forgotten."
            raise InvalidAction(message, run_id=self.run_id, link=pair[0])
        return pair[0], pair[1]

    def _fence_atomics(self, boundaries: Iterable[Boundary]) -> dict[BoundaryKey, Boundary | None]:
        """Make sure that no unfinished block among these can commit any more."""
        unfinished = [one for one in boundaries if (one.kind, one.state) == ("atomic", "open")]
        return {
            one.key: _fence_atomic(self.app, self.engine, self.run_id, one, dry_run=self.dry_run) for one in unfinished
        }

    def _encode(self, value: Any, link: Link | None, /, **metadata: object) -> tuple[bytes, Any]:
        options = LinkOptions.of(link, self.engine.codec) if link else LinkOptions()
        serializer = (options.defaults | options.given).get("serializer", self.app.conf.task_serializer)
        try:
            return self.engine.codec.encode(value, serializer, **metadata)
        except UnstorableValue as error:
            name = link.name if link else None
            raise UnstorableValue(f"The value cannot be stored: {error}", run_id=self.run_id, link=name) from error

    def _equals(self, stored: bytes | None, value: Any) -> bool:
        codec = self.engine.codec.for_display if self.dry_run else self.engine.codec
        return stored is not None and not difference(codec.decode(stored), value, "value")


def _fence_atomic(app: App, engine: Engine, run_id: str, atomic: Boundary, *, dry_run: bool) -> Boundary:
    """Return the block as void, under its next key. Raise `InvalidAction` if it has committed, or may have."""
    if found := _find_atomic_record(app, engine, run_id, atomic, fence=not dry_run):
        shown = "a result that cannot be read here"
        with suppress(UnreadableValue):
            shown = f"the result {engine.codec.for_display.decode(found.result or b'')!r:.500}"
        raise InvalidAction(
            f"The block {atomic.name!r} has committed, under the key {found.key}, with {shown}. Let the link run again "
            f"and find it, or call resolve({atomic.link!r}, {atomic.name!r}, happened=True, value=...).",
            run_id=run_id,
            link=atomic.link,
        )
    return replace(atomic, state="void", generation=atomic.generation + 1)


def _find_atomic_record(app: App, engine: Engine, run_id: str, atomic: Boundary, *, fence: bool) -> AtomicRecord | None:
    """Return the block's record if it has committed. With `fence`, one that has not never will."""
    namespace = engine.settings.namespace
    key = idempotency_key(namespace, run_id, atomic.link, atomic.name, atomic.generation)
    tombstone = AtomicRecord(key, run_key(namespace, run_id), TOMBSTONE)
    try:
        app.loader.import_default_modules()
        databases = [one for one in find_databases(atomic.database or "", engine.settings.lease) if one.has_table()]
        if not databases:
            raise LookupError(f"{atomic.database} has no table of records here")
        records = [_insert_tombstone(database, tombstone) if fence else database.find(key) for database in databases]
    except Exception as error:
        message = f"The block {atomic.name!r} may have committed, and its database cannot be asked: "
        raise InvalidAction(message + Failure.of(error).summary, run_id=run_id, link=atomic.link) from None
    return next((record for record in records if record and not record.is_tombstone), None)


def _insert_tombstone(database: AppDatabase, tombstone: AtomicRecord) -> AtomicRecord:
    try:
        database.evict(tombstone.key)
        with database.transaction(tombstone):
            return tombstone
    except Exception:
        if found := database.find(tombstone.key):
            return found
        raise


def replan(app: App, engine: Engine, chain: Canvas, snapshot: Snapshot, _at: Moment, event: Event) -> RunUpdate | None:
    """Plan a run's change to a new chain. Refuse one that alters a started link, or shifts a spent link's keys."""
    kind_of(chain)
    run = snapshot.run
    links = engine.store.planned_links(run.id)
    old = {link.name: link for link in links if link.plan.parent is None}
    if run.last_link not in old:
        raise InvalidAction("It has just been given another plan. Look at it again.", run_id=run.id)
    try:
        first, last = (LinkOptions.of(link, engine.codec) for link in (links[0], old[run.last_link]))
        plan = plan_of(app, engine, chain, Origin(has_root=True, parent_id=first.parent_id), followed=last.followed)
    except TypeError as error:
        raise InvalidAction(f"The new plan does not fit its tasks: {error}", run_id=run.id) from None
    new = {link.name: link for link in plan.links}
    if not plan_difference(engine, run.id, plan) and all(
        _comparable_options(engine, old[n]) == _comparable_options(engine, new[n]) for n in new
    ):
        return None
    if run.ended_by is not None:
        raise InvalidAction("It ended the run. Rewind to it first.", run_id=run.id, link=run.ended_by)
    calls = engine.store.values(run.id, "call", old)
    for link in filter(has_started, old.values()):
        if found := _describe_change(engine, link, calls.get(link.name, b""), old, new, plan):
            advice = "Keep it as it was, with ckpt_name if its name has shifted, or rewind to before it first."
            raise actions.refusal(snapshot, link, f"It has started, and {found}. {advice}")
    earlier = _attempted_links(engine, run.id, links)
    _refuse_shifted_keys(engine, run.id, earlier, old, plan)
    plan = replace(
        plan,
        links=tuple(inherit_counts(link, earlier.get(link.name)) for link in plan.links),
        unchanged=_unchanged_links(engine, old, calls, plan),
    )
    dropped = {name: member for name, member in earlier.items() if name not in new}
    after = merge_plan(links, plan)
    actions.refuse_dropped(snapshot, after, [link for link in after if not link.committed])
    return RunUpdate(
        expected=run,
        event=event,
        cancelled=run.cancelled,
        plan=plan,
        depends_on=tuple(links),
        values={(PLAN, "members"): dump_members(dropped) if dropped else None},
    )


def _unchanged_links(engine: Engine, old: Mapping[str, Link], calls: Mapping[str, bytes], plan: Plan) -> frozenset[str]:
    """Return the links on their way that the plan repeats exactly. They may start while the plan is being stored."""
    same: set[str] = set()
    for new in plan.links:
        link = old.get(new.name)
        if (
            link is not None
            and (link.state in ("PENDING", "QUEUED") or link.plan.kind == "join")
            and replace(link.plan, successors=new.plan.successors, options=new.plan.options) == new.plan
            and all(name in same for name in link.plan.after if old[name].plan.kind == "join")
            and _comparable_options(engine, link) == _comparable_options(engine, new)
            and not link_difference(engine, link, calls.get(link.name, b""), new, plan.calls.get(new.name, b""))
        ):
            same.add(link.name)
    return frozenset(same)


def _attempted_links(engine: Engine, run_id: str, links: Sequence[Link]) -> Members:
    """Return the links of this plan and of earlier ones that have had an attempt, each with its identity."""
    planned = [link for link in links if link.plan.parent is None]
    calls = engine.store.values(run_id, "call", [link.name for link in planned])
    known = _identities(engine, run_id, planned, calls)
    tried = [link for link in planned if link.attempts]
    members = {link.name: known[link.name] for link in tried}
    progress = record_progress(members, tried, spent_among(links), unfinished_among(links))
    return read_members(engine, run_id, [PLAN])[PLAN] | progress


def _identities(engine: Engine, run_id: str, links: Sequence[Link], calls: Mapping[str, bytes]) -> Members:
    try:
        return identify([*map(as_member, links)], digests_of(engine.codec, calls), {}, {})
    except UnreadableValue as error:
        raise InvalidAction(f"Its arguments cannot be compared, because {error}", run_id=run_id) from None


def _refuse_shifted_keys(engine: Engine, run_id: str, earlier: Members, old: Mapping[str, Link], plan: Plan) -> None:
    """Refuse a plan that gives a spent link's name to other work by position, or its work another name."""
    new = _identities(engine, run_id, plan.links, plan.calls)
    repeats = Counter(map(stem_of, {*earlier, *old, *new}))
    elsewhere = {
        member.identity: name
        for name, member in new.items()
        if name not in plan.named and (name not in earlier or earlier[name].identity != member.identity)
    }
    for name, member in earlier.items():
        if not member.spent or name in plan.named or (name in new and new[name].identity == member.identity):
            continue
        if name in new and repeats[stem_of(name)] > 1:
            trouble = "the new plan gives its name, and so its keys, to other work"
        elif member.identity in elsewhere:
            trouble = f"the new plan gives the same work the name {elsewhere[member.identity]!r}, and so new keys"
        else:
            continue
        advice = f"Set ckpt_name={name!r} on the link that it is, and names of their own on new ones."
        raise InvalidAction(f"It may have done its work, and {trouble}. {advice}", run_id=run_id, link=name)


def _describe_change(
    engine: Engine, link: Link, call: bytes, old: Mapping[str, Link], new: Mapping[str, Link], plan: Plan
) -> str | None:
    if link.name not in new:
        return "the new plan has no such link"
    found = link_difference(engine, link, call, new[link.name], plan.calls[link.name])
    return found or difference(predecessors(link, old), predecessors(new[link.name], new), "what it comes after")


def _comparable_options(engine: Engine, link: Link) -> tuple[object, ...]:
    return LinkOptions.decode(link.plan.options, engine.codec).comparable, link.plan.delay, link.plan.not_before

"""Plans the actions that need more than a snapshot: stored values, boundaries, or the app's own database."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.adapter.protocols import App
from celery_ckpt.engine import rest
from celery_ckpt.engine.core import Engine
from celery_ckpt.engine.members import dump_members, read_members
from celery_ckpt.errors import InvalidAction, UnstorableValue
from celery_ckpt.model import actions, preconditions
from celery_ckpt.model.boundaries import (
    CLEARED_ON_REWIND,
    KEPT_ON_REWIND,
    QUESTION,
    Boundary,
    BoundaryKey,
    address_of,
    is_answer,
    signal_key,
)
from celery_ckpt.model.commands import RunUpdate
from celery_ckpt.model.members import (
    record_progress,
    spent_among,
    unfinished_among,
)
from celery_ckpt.model.names import is_name, member_prefix
from celery_ckpt.model.records import ASKING, Event, Link, RunRecord, Snapshot
from celery_ckpt.model.resolve import clear_boundaries, forget_effects, resolve_effect
from celery_ckpt.model.transitions import Moment
from celery_ckpt.ops.blocks import fence_block, find_record
from celery_ckpt.payload.compare import difference
from celery_ckpt.payload.digest import digest
from celery_ckpt.payload.versions import result_metadata


def answers_by_link(engine: Engine, run_id: str, awaited: str) -> list[Boundary]:
    """Return the signals that single links have had for the waits with this digest, the latest last."""
    listed = engine.store.list_boundaries(run_id, None, ["signal"])
    keys = [one.key for one in listed if address_of(one) == (awaited, one.link)]
    return sorted(engine.store.boundaries(run_id, keys).values() if keys else (), key=lambda one: one.at)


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
        for child in rest.children_of(self.engine.store, self.run_id, [link]):
            if not rest.has_outcome(self.engine.store, child):
                why = (
                    f"Its child run {child.id!r} has been resumed, and goes on. Cancel that first, or resume this run."
                )
                raise actions.refusal(snapshot, link, why)
            update = replace(update, notices=(("child", name),))  # in case it is resumed just now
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
        cleared = actions.cleared_by(snapshot.links, [actions.find_link(snapshot, name).name])
        keys = [self._forgettable(pair, name, {link.name for link in cleared}) for pair in forget]
        found = store.boundaries(self.run_id, keys)
        forgotten = forget_effects(snapshot, {key: found.get(key) for key in keys}, at.now)
        update = actions.rewind(name, snapshot, at, event, forgets=bool(forgotten))
        if update is None:
            return None
        self._fence_atomics(found.values())
        return self.clearing(update, cleared, forgotten)

    def resume(
        self, tolerated: bool, snapshot: Snapshot, at: Moment, event: Event, leaving: Collection[str] = ()
    ) -> RunUpdate | None:
        """Plan a resume, which reaches the child runs that have stopped. With `tolerated`, it rewinds to such links."""
        run, waiting = snapshot.run, [link for link in snapshot.links if link.blocked_by]
        children = [
            child.id
            for child in (rest.children_of(self.engine.store, run.id, waiting) if run.has_children else ())
            if self._has_stopped(child)
        ]
        if tolerated and run.undo is None and (names := [link.name for link in snapshot.links if link.is_tolerated]):
            also = [link for link in actions.resumable(snapshot, children) if link.name not in leaving]
            update = self.run_again(names, also, snapshot, at, event)
            return replace(update, fields=update.fields | {"redone_at": at.now})
        return actions.resume(snapshot, at, event, leaving, children)

    def resume_by_hand(
        self, tolerated: bool, seen_until: float | None, snapshot: Snapshot, at: Moment, event: Event
    ) -> RunUpdate | None:
        """Plan the resume of a run that a person has named. Only that lifts a cancel which a child run has had.

        With `seen_until`, it lifts none that came later.
        """
        update = self.resume(tolerated, snapshot, at, event)
        if update is None or not snapshot.run.has_children:
            return update
        resumed_at = at.now if seen_until is None else max(min(seen_until, at.now), snapshot.run.resumed_at or 0.0)
        return replace(update, fields=update.fields | {"resumed_at": resumed_at or None})

    def run_again(
        self, names: Collection[str], also: Iterable[Link], snapshot: Snapshot, at: Moment, event: Event
    ) -> RunUpdate:
        """Plan a rewind to several links at once. Those in `also` are only queued again."""
        cleared = actions.cleared_by(snapshot.links, names)
        return self.clearing(actions.restart(cleared, snapshot, at, event, also), cleared, {})

    def clearing(
        self,
        update: RunUpdate,
        cleared: Sequence[Link],
        changed: Mapping[BoundaryKey, Boundary | None],
        by_hand: Collection[str] = (),
    ) -> RunUpdate:
        """Add to a rewind the boundaries that it clears or has `changed`, and the members that it drops.

        Those whose work a person may have done or reversed `by_hand` park when they come back.
        """
        names = {link.name for link in cleared}
        found = self.engine.store.list_boundaries(self.run_id, names, CLEARED_ON_REWIND)
        if update.dropped:  # a member's name may go to another, which its signals were not meant for
            found += self.engine.store.list_boundaries(self.run_id, update.dropped, ["signal"])
        members = self._members([name for name in update.dropped if name in names], by_hand)
        return replace(update, boundaries={**clear_boundaries(found), **changed}, values={**update.values, **members})

    def _has_stopped(self, child: RunRecord) -> bool:
        """Return whether a resume would do anything to a child run, or to one of its own."""
        if not (child.cancelled or child.tally["FAILURE"] or child.tally["PARKED"] or child.has_children):
            return False
        snapshot = self.engine.store.read(child.id)
        waiting = [link for link in snapshot.links if link.blocked_by]
        if child.cancelled or actions.resumable(snapshot, ()):
            return not child.wants_undo
        return any(map(self._has_stopped, rest.children_of(self.engine.store, child.id, waiting)))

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
                found = fence_block(self.app, self.engine, self.run_id, found, dry_run=self.dry_run)
            elif found.kind == "atomic" and not find_record(self.app, self.engine, self.run_id, found, fence=False):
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
        self,
        name: str,
        value: Any,
        subject: Any,
        link: str | None,
        snapshot: Snapshot,
        at: Moment,
        event: Event,
        *,
        must_answer: bool,
    ) -> RunUpdate | None:
        """Plan a signal, for one link or for all. Repeating one is accepted, and changing its value is refused.

        One that `must_answer` the wait that its link is at is refused, and not kept, if it would not.
        """
        if not is_name(name):
            raise InvalidAction(
                f"A signal's name is text of 1 to 200 characters, not {name!r:.60}.", run_id=self.run_id
            )
        try:
            awaited = digest([name, subject])
        except UnstorableValue as error:
            raise InvalidAction(f"Subjects cannot be compared: {error}", run_id=self.run_id) from None
        if must_answer and link is not None:
            preconditions.check_answers(snapshot, link, awaited)
        stored, value = self._encode(value, None)
        key = signal_key(awaited, None if link is None else actions.find_link(snapshot, link).name)
        found = self.engine.store.boundaries(self.run_id, {key, signal_key(awaited)})
        sent = Boundary(link=key[0], name=key[1], kind="signal", state="done", data=stored)
        earlier = [one for one in (found.get(key), found.get(signal_key(awaited))) if one][:1]
        is_repeat = bool(earlier)
        if not (earlier or link or any(is_answer(sent, wait) for wait in snapshot.boundaries.values())):
            # With no link waiting, it may be meant for one that someone else has just answered.
            earlier, is_repeat = answers_by_link(self.engine, self.run_id, awaited), snapshot.run.has_ended
        if not all(self._equals(one.data, value) for one in earlier):
            message = f"It has had the signal {name!r} for this subject, with another value. The first one stands."
            raise InvalidAction(message, run_id=self.run_id)
        if earlier and is_repeat:
            return None
        update = actions.signal(sent, snapshot, event)
        if must_answer and link is not None:
            preconditions.check_waiting(snapshot, link)
        return update

    def _members(self, dropped: Collection[str], by_hand: Collection[str]) -> actions.Values:
        """Return the new list of members of each link whose replacement is dropped."""
        # As they were planned, not as replacements have spliced them.
        links = self.engine.store.read(self.run_id, dropped).links if dropped else ()
        spent, unfinished, by_parent = spent_among(links), unfinished_among(links), defaultdict(list)
        for link in links:
            by_parent[link.plan.parent or ""].append(link)
        return {
            (parent, "members"): dump_members(record_progress(members, by_parent[parent], spent, unfinished, by_hand))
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
            one.key: fence_block(self.app, self.engine, self.run_id, one, dry_run=self.dry_run) for one in unfinished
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

"""Records what a link's body sends, so that a later attempt finds it again and does not send it twice.

A send is a run with no id of its own, or a member for the link's group. Its scope is the step, effect or loop item that
it is made in. A later attempt may pass over a finished scope, so sends are counted and compared only within theirs.
"""

import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, Literal, TypeVar

from celery_ckpt.boundaries.effect import save_refusals
from celery_ckpt.boundaries.journal import Journal
from celery_ckpt.boundaries.parks import park_unless_safe_to_start
from celery_ckpt.engine.core import retry_while_unavailable
from celery_ckpt.model.boundaries import QUESTION, Boundary, BoundaryState
from celery_ckpt.model.commands import BoundaryRead
from celery_ckpt.model.names import KEY_NAMESPACE
from celery_ckpt.payload.digest import digest
from celery_ckpt.store.store import Store

SendKind = Literal["send", "addition", "kept addition"]

T = TypeVar("T")

_LISTED = 3
_MAX_BATCH = 1000


@dataclass(frozen=True, kw_only=True)
class Send:
    """One thing that a body sends."""

    tasks: frozenset[str]
    text: str  # for a person to read
    value: Any = None  # an added member's signature
    # `SendLog.match` sets these.
    id: str = ""
    equal: str = ""  # what it has in common with the sends that are equal to it
    scope: str = ""
    name: str | None = None  # of its record, once it has one
    is_made: bool = False  # it is on record as made


@dataclass
class _Series:
    """The records that are numbered together."""

    size: int = 0
    # By scope and id, earlier attempts' sends that this one has yet to make.
    unmatched: defaultdict[str, dict[str, Send]] = field(default_factory=lambda: defaultdict(dict))


class SendLog:
    """One attempt's sends of one kind. An addition is `kept` by a rewind, with the effect or block that made it."""

    def __init__(self, journal: Journal, kind: SendKind) -> None:
        self._journal = journal
        self._kind = kind
        self._counts: Counter[str] = Counter()
        self._series: dict[str, _Series] = {}
        self._additions: list[Send] = []
        self._unsure: set[str] = set()
        self._answered: str | None = None  # the scope in which a person has said that the sends are new
        self._lock = threading.Lock()

    def match(self, send: Send, identity: str) -> Send:
        """Return the send with its id, which is the same on every attempt. Park if it may correct an earlier one.

        `identity` is the digest of its tasks and arguments.
        """
        journal = self._journal
        with self._lock:
            if not journal.in_body:
                return self._from_hook(send, identity)
            journal.raise_if_ended()
            scope = digest([self._kind, journal.inside, [(at.loop, at.key) for at in journal.loops]])[:32]
            send = self._numbered(send, scope, identity)
            if send.equal in self._unsure:
                raise journal.usage_error(
                    f"It has sent {send.text} `within` a transaction, and sends the same again. That may be a second "
                    "try or new work. Give it a run_id."
                )
            unmatched = self._series_of(scope).unmatched[scope]
            if earlier := unmatched.pop(send.id, None):
                journal.used.add(earlier.name or "")
                return replace(send, name=earlier.name, is_made=earlier.is_made)
            # It may be the fallback of a write that is in doubt.
            park_unless_safe_to_start(journal, journal.inside or send.text)
            if alike := [one for one in unmatched.values() if one.tasks & send.tasks]:
                self._park_unless_answered(send, alike)
            return send

    def record(self, send: Send) -> Send:
        """Store that the send is about to be made, unless that is known. End the attempt if its run has halted."""
        journal = self._journal
        if send.name or not journal.in_body:
            return send
        with self._lock:
            save_refusals(journal)
            series = self._series_of(send.scope)
            # An addition is only its record, until the link commits.
            send = replace(send, name=self._name(send.scope, series.size), is_made=self._kind != "send")
            read, value = self._write(send)
            journal.used.add(send.name or "")
            series.size += 1
            if self._kind != "send":
                self._additions.append(replace(send, value=value))
        if not journal.in_boundary:  # an effect that is cut short would be in doubt
            journal.stop_if_halted(read)
        return send

    def record_made(self, send: Send, store: Store) -> None:
        """Store that a recorded run exists, so that no later attempt makes it again, even in another store."""
        if send.name and not send.is_made and self._journal.in_body:
            self._journal.fault_point("after_work", send.name)
            with self._lock:
                self._journal.confirm_sent_run(store, send.id)
                self._write(replace(send, is_made=True))

    def waiting_for_store(self, operation: Callable[[], T]) -> T:
        """Call the store until it answers. A body that heard of an outage might send again, or go another way."""
        journal = self._journal
        if not journal.in_body:
            return retry_while_unavailable(journal.engine, operation)
        answer = journal.retrying(operation)
        journal.raise_if_timed_out()
        return answer

    def take_back(self, send: Send) -> None:
        """Give the next equal send this one's id, because the body has been told that this one was not made."""
        with self._lock:
            self._counts[send.equal] -= 1

    def may_roll_back(self, send: Send) -> None:
        """Refuse equal sends from now on. They are told apart by their order, which a rollback changes."""
        with self._lock:
            self._unsure.add(send.equal)

    def additions(self) -> list[Send]:
        """Return every member that the link's attempts have added, and that no rewind has cleared, in order."""
        self._series_of("")
        return self._additions

    def _from_hook(self, send: Send, identity: str) -> Send:
        """Give an id to what a hook sends. It has no lease to record it under, and cannot park."""
        attempt = self._journal.attempt
        # Each failure is news. A success that a rewind repeats is not.
        is_news = attempt.outcome is not None and attempt.outcome.state != "SUCCESS"
        scope = f"after attempt {attempt.link.attempts}" if is_news else "after" if attempt.ended else "before"
        return self._numbered(send, scope, identity)

    def _numbered(self, send: Send, scope: str, identity: str) -> Send:
        attempt = self._journal.attempt
        # A lone task's run id, and so its key, may come again once that run is pruned.
        key = f"{attempt.read_key()}{attempt.run.delivery or ''}/{scope}/{identity}"
        self._counts[key] += 1
        return replace(send, id=str(uuid.uuid5(KEY_NAMESPACE, f"{key}/{self._counts[key]}")), equal=key, scope=scope)

    def _name(self, scope: str, number: int) -> str:
        # Additions are needed all together, when the link commits.
        return f"#send {scope} {number}" if self._kind == "send" else f"#{self._kind} {number}"

    def _series_of(self, scope: str) -> _Series:
        if (first := self._name(scope, 0)) not in self._series:
            series = _Series()
            for stored in self._read(scope):
                its_scope, tasks, text, value = self._journal.decode(stored.name, stored.data)
                send = Send(tasks=frozenset(tasks), text=text, value=value, id=stored.digest, scope=its_scope)
                series.unmatched[its_scope][send.id] = replace(send, name=stored.name, is_made=stored.state == "done")
                series.size += 1
                if self._kind != "send":
                    self._additions.append(send)
            self._series[first] = series
        return self._series[first]

    def _read(self, scope: str) -> Iterator[Boundary]:
        """Yield earlier attempts' records. They are read by name, since a listing may scan the whole run."""
        journal, attempt, start = self._journal, self._journal.attempt, 0
        if not (attempt.link.writes or (attempt.run.reshaped and attempt.link.attempts > 1)):
            return
        for doublings in count(2):
            names = [self._name(scope, n) for n in range(start, start + min(1 << doublings, _MAX_BATCH))]
            keys = [(journal.link, name) for name in names]
            found = journal.retrying(partial(journal.engine.store.boundaries, attempt.run_id, keys))
            yield from (found[key] for key in keys if key in found)
            if len(found) < len(keys):
                return
            start += len(keys)

    def _park_unless_answered(self, send: Send, earlier: list[Send]) -> None:
        journal, attempt = self._journal, self._journal.attempt.link.attempts
        if self._answered != send.scope:
            asked = journal.read_boundary((journal.link, QUESTION)).found.get((journal.link, QUESTION))
            # An answer is about what the person was shown, so it holds in one scope, for the next attempt.
            if asked and (asked.state, asked.digest, asked.generation + 1) == ("done", send.scope, attempt):
                self._answered = send.scope
        if self._answered == send.scope:
            return
        question = Boundary(link=journal.link, name=QUESTION, kind="question", state="open", digest=send.scope)
        journal.write(replace(question, generation=attempt))
        listed = ", ".join(map(self._describe, earlier[:_LISTED]))
        listed += f" and {len(earlier) - _LISTED:,} more" if earlier[_LISTED:] else ""
        rerun = f"call rerun({journal.link!r}, attempt={attempt})"
        if self._kind == "send":
            journal.park(
                "sends",
                f"It sends {send.text}, which may be a corrected form of what an earlier attempt sent: {listed}. If it "
                f"is new, {rerun}. If not, put the arguments back and resume, "
                f"or call skip({journal.link!r}, value=...).",
            )
        afresh = f" To drop the earlier ones, call rewind({journal.link!r})." if self._kind == "addition" else ""
        journal.park(
            "additions",
            f"It adds {send.text} to its group, which may be a corrected form of what an earlier attempt added: "
            f"{listed}. Added members start only when it commits, so a skip would drop them all. To have both, "
            f"{rerun}.{afresh}",
        )

    def _describe(self, send: Send) -> str:
        if self._kind != "send":
            return send.text
        return f"{send.text} as run {send.id}" + ("" if send.is_made else ", unless no run has that id")

    def _write(self, send: Send) -> tuple[BoundaryRead, Any]:
        """Store a send's record. Return the store's answer, and the send's value as a later attempt will read it."""
        journal, name = self._journal, send.name or ""
        data, stored = journal.encode(name, [send.scope, sorted(send.tasks), send.text, send.value])
        state: BoundaryState = "done" if send.is_made else "open"
        record = Boundary(link=journal.link, name=name, kind=self._kind, state=state, digest=send.id, data=data)
        return journal.write(record, is_progress=send.is_made), stored[-1]

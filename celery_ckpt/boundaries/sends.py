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
from celery_ckpt.model.boundaries import QUESTION, Boundary
from celery_ckpt.model.names import KEY_NAMESPACE
from celery_ckpt.payload.digest import digest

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
    is_recorded: bool = False


@dataclass
class _Series:
    """The records that are numbered together."""

    size: int = 0
    # By scope and id, the names and contents of earlier attempts' sends that this one has yet to make.
    unmatched: defaultdict[str, dict[str, tuple[str, Send]]] = field(default_factory=lambda: defaultdict(dict))


class SendLog:
    """One attempt's sends of one kind."""

    def __init__(self, journal: Journal, kind: Literal["send", "addition"]) -> None:
        self._journal = journal
        self._kind = kind
        self._counts: Counter[str] = Counter()
        self._series: dict[str, _Series] = {}
        self._additions: list[Send] = []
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
            unmatched = self._series_of(scope).unmatched[scope]
            if earlier := unmatched.pop(send.id, None):
                journal.used.add(earlier[0])
                return replace(send, is_recorded=True)
            # It may be the fallback of a write that is in doubt.
            park_unless_safe_to_start(journal, journal.inside or send.text)
            if alike := [one for _, one in unmatched.values() if one.tasks <= send.tasks or send.tasks <= one.tasks]:
                self._park_unless_answered(send, alike)
            return send

    def record(self, send: Send) -> None:
        """Store that the send is being made, unless that is known. End the attempt if its run has halted."""
        journal = self._journal
        if send.is_recorded or not journal.in_body:
            return
        with self._lock:
            save_refusals(journal)
            series = self._series_of(send.scope)
            name = self._name(send.scope, series.size)
            data, stored = journal.encode(name, [send.scope, sorted(send.tasks), send.text, send.value])
            record = Boundary(link=journal.link, name=name, kind=self._kind, state="done", digest=send.id, data=data)
            read = journal.write(record, is_progress=True)
            journal.used.add(name)
            series.size += 1
            if self._kind == "addition":
                self._additions.append(replace(send, value=stored[-1]))
        if not journal.in_boundary:  # an effect that is cut short would be in doubt
            journal.stop_if_halted(read)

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

    def additions(self) -> list[Send]:
        """Return every member that the link's attempts have added since it was last rewound, in order."""
        self._series_of("")
        return self._additions

    def _from_hook(self, send: Send, identity: str) -> Send:
        """Give an id to what a hook sends. It has no lease to record it under, and cannot park."""
        attempt = self._journal.attempt
        # Each failure is news. A success that a rewind repeats is not.
        is_news = attempt.outcome is not None and attempt.outcome.state != "SUCCESS"
        scope = f"after attempt {attempt.link.attempts}" if is_news else "after" if attempt.ended else "before"
        return replace(self._numbered(send, scope, identity), is_recorded=True)

    def _numbered(self, send: Send, scope: str, identity: str) -> Send:
        key = f"{self._journal.attempt.read_key()}/{scope}/{identity}"
        self._counts[key] += 1
        return replace(send, id=str(uuid.uuid5(KEY_NAMESPACE, f"{key}/{self._counts[key]}")), equal=key, scope=scope)

    def _name(self, scope: str, number: int) -> str:
        # Additions are needed all together, when the link commits.
        return f"#send {scope} {number}" if self._kind == "send" else f"#addition {number}"

    def _series_of(self, scope: str) -> _Series:
        if (first := self._name(scope, 0)) not in self._series:
            series = _Series()
            for stored in self._read(scope):
                its_scope, tasks, text, value = self._journal.decode(stored.name, stored.data)
                send = Send(tasks=frozenset(tasks), text=text, value=value, id=stored.digest, scope=its_scope)
                series.unmatched[its_scope][send.id] = (stored.name, send)
                series.size += 1
                if self._kind == "addition":
                    self._additions.append(send)
            self._series[first] = series
        return self._series[first]

    def _read(self, scope: str) -> Iterator[Boundary]:
        """Yield earlier attempts' records. They are read by name, since a listing may scan the whole run."""
        journal, attempt, start = self._journal, self._journal.attempt, 0
        if not (attempt.link.writes or (attempt.run.reshaped and self._kind == "send")):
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
        listed = ", ".join(f"{one.text} as {one.id}" for one in earlier[:_LISTED])
        more = f" and {len(earlier) - _LISTED:,} more" if earlier[_LISTED:] else ""
        journal.park(
            "sends",
            f"It sends {send.text}, which may be a corrected form of what an earlier attempt sent: {listed}{more}. "
            f"If what it sends is new, call rerun({journal.link!r}, attempt={attempt}). If not, put the arguments back "
            f"and resume, or call skip({journal.link!r}, value=...).",
        )

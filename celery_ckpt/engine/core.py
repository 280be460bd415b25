"""Defines `Engine`, which holds an app's settings, store, codec and publisher, and the helpers all parts share."""

import getpass
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol, TypeVar

from celery_ckpt.engine.breaker import CircuitBreaker
from celery_ckpt.engine.restores import RestoreWatch
from celery_ckpt.errors import RunDamaged, StoreRefused, StoreUnavailable, UnknownRun
from celery_ckpt.model.commands import Inputs, OutboxMessage, Result, Submission
from celery_ckpt.model.names import blob_folder, clean_text
from celery_ckpt.model.pending import AppDatabases
from celery_ckpt.model.records import Notice
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.payload.codec import Codec, headers_of
from celery_ckpt.payload.versions import Catalog
from celery_ckpt.settings import Settings
from celery_ckpt.store.store import Store
from celery_ckpt.store.turns import Turns

log = logging.getLogger("celery_ckpt")


# Returns True if the parts after it are not to be given.
NoticeStep = Callable[[], object]
T = TypeVar("T")
# After one of these, waiting for the store does an attempt no good.
OUT_OF_REACH = (UnknownRun, RunDamaged, StoreRefused)


class BrokerUnavailable(Exception):
    """No message can be published for now."""


class Expired(Exception):
    """The link's `expires` has passed."""


class Unsendable(Exception):
    """The link's message cannot be made, or the broker will never take it. The cause is chained."""


class Publisher(Protocol):
    """What the engine needs of Celery."""

    # What a signal handler may raise in the middle of any call, such as a soft time limit.
    interruptions: tuple[type[Exception], ...]
    eager: bool
    skips_sleeps: bool

    def shutting_down(self) -> bool:
        """Return whether the worker that this process is part of has been asked to stop."""

    def first_message(self, submission: Submission) -> AbstractContextManager[bytes | None]:
        """Make the run's first message, to learn its sender's context. Inside, `publish` sends that very message."""

    def sender_context(self, submission: Submission) -> bytes | None:
        """Return that context for a run that is stored later. This does not use the store."""

    def publish(self, message: OutboxMessage, ticket: Ticket) -> Ticket:
        """Send a link's message. Return the ticket as sent, with its lane."""

    def store_run_result(self, run_id: str) -> int:
        """Copy a run's state and result to the result backend. Return the `state_revision` that was copied."""

    def notice_steps(self, run_id: str, notice: Notice, *, in_pool: bool) -> Sequence[NoticeStep] | None:
        """Return the calls that fire a notice's callbacks, errbacks or continuation, or None if it must wait.

        Only a worker's pool may run the app's code, so elsewhere a call sends a message there.
        """

    def undo_failed_run(self, run_id: str) -> None:
        """Start to reverse a run for its `undo_on_failure`, or park it."""

    def pause(self, seconds: float) -> None:
        """Wait in this process, for a start under a rate."""

    def run_eagerly(self, run_id: str) -> None:
        """Run all of a run's queued links in this process, if it is in eager mode."""


@dataclass(frozen=True)
class Engine:
    """Everything that is needed to work on one app's runs."""

    settings: Settings
    store: Store
    codec: Codec
    publisher: Publisher
    catalog: Catalog
    databases: AppDatabases
    restore_watch: RestoreWatch = field(default_factory=lambda: RestoreWatch(current_user()))
    # The runs whose messages this process drops for now, because someone holds their rows.
    locked: Turns = field(default_factory=lambda: Turns("claim the links of", first_wait=5.0))
    # For the senders of pending runs, whom workers stand in for.
    breaker: CircuitBreaker = field(default_factory=CircuitBreaker)

    def blob_folder(self, run_id: str) -> str:
        """Return the folder of a run's blobs."""
        return blob_folder(self.settings.namespace, run_id, self.store.identity())


def decode_result(codec: Codec, result: Result) -> Any:
    """Decode a link's result. A join's becomes the list of its members' results."""
    result = _own_result(result)
    return codec.decode(result) if isinstance(result, bytes) else [decode_result(codec, one) for one in _spread(result)]


def _own_result(result: Result) -> Result:
    """Return a member's result without those of the members that it has added to its group."""
    return result[0] if isinstance(result, tuple) and _has_additions(result) else result


def _spread(members: tuple[Result, ...]) -> Iterator[Result]:
    """Yield a group's results, with those of added members after the member that added them."""
    pending = list(reversed(members))
    while pending:
        member = pending.pop()
        if isinstance(member, tuple) and _has_additions(member):
            pending += reversed(member)
        else:
            yield member


def _has_additions(result: tuple[Result, ...]) -> bool:
    return bool(result) and isinstance(result[0], bytes) and any("adds" in one for one in headers_of(result[0]))


def decode_arguments(codec: Codec, inputs: Inputs) -> tuple[list[Any], dict[str, Any]]:
    """Decode a link's args and kwargs, with the results of the links before it first."""
    args, kwargs = codec.decode(inputs.call)
    return [*(decode_result(codec, result) for result in inputs.results), *args], kwargs


def encode_call(codec: Codec, args: Sequence[Any], kwargs: dict[str, Any], serializer: str) -> bytes:
    """Encode a link's own args and kwargs."""
    return codec.encode([list(args), kwargs], serializer)[0]


def current_user() -> str:
    """Return `user@host` for this process, for history."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    return clean_text(f"{user}@{socket.gethostname()}")


def new_turns(engine: Engine, what: str) -> Turns:
    """Return the memory for a sweep, with a back-off that suits the app's settings."""
    return Turns(what, engine.settings.sweep_interval, 2 * max(engine.settings.lease, engine.settings.sweep_interval))


def retry_while_unavailable(
    engine: Engine,
    operation: Callable[[], T],
    interrupted: Callable[[Exception], None] | None = None,
    *,
    leases: float = 1.0,
) -> T:
    """Call `operation` until the store answers. Giving up on a write would mean running the body again.

    A store that refuses gets so many `leases` to be repaired, and then `StoreRefused` is raised. A soft time limit that
    strikes meanwhile is passed to `interrupted`, and is not raised.
    """
    give_up_at = None
    for tries in count():
        try:
            if tries:
                time.sleep(min(0.05 * 2 ** min(tries, 10), engine.settings.heartbeat_interval))
            return operation()
        except StoreUnavailable as error:
            if isinstance(error, StoreRefused):
                give_up_at = time.monotonic() + leases * engine.settings.lease if give_up_at is None else give_up_at
                if time.monotonic() >= give_up_at:
                    raise
            if tries % 30 == 0:
                log.warning("Waiting for the store: %s", error)
        except engine.publisher.interruptions as error:
            if interrupted:
                interrupted(error)
    raise AssertionError("count() has no end")

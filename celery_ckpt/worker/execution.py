"""Runs a link's body and turns how it ended, in Celery's terms, into one outcome."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from celery.exceptions import Ignore, Reject, Retry

from celery_ckpt.adapter.apps import contexts_of
from celery_ckpt.adapter.catalog import options_of
from celery_ckpt.adapter.context import overriding_headers
from celery_ckpt.adapter.continuations import CANVAS
from celery_ckpt.adapter.options import LinkOptions, start_time, storable_options
from celery_ckpt.adapter.telemetry import log_context
from celery_ckpt.appdb.guard import TransactionGuard, current_guard
from celery_ckpt.boundaries.effect import park_if_in_doubt
from celery_ckpt.boundaries.iterate import park_if_item_missing
from celery_ckpt.boundaries.journal import Interrupted, Journal
from celery_ckpt.boundaries.progress import ProgressReporter
from celery_ckpt.engine import freshness
from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.engine.core import Engine, encode_call, log, retry_while_unavailable
from celery_ckpt.engine.outcomes import error_outcome, no_result_outcome, restore_outcome
from celery_ckpt.errors import LinkFailed, UnreadableValue, UnstorableValue
from celery_ckpt.model.commands import Outcome
from celery_ckpt.model.graph import JOIN_PREFIX
from celery_ckpt.model.records import Event
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.payload.codec import is_large
from celery_ckpt.payload.versions import result_metadata
from celery_ckpt.planner.compile import MAPS, compile_plan
from celery_ckpt.planner.links import PlanBuilder
from celery_ckpt.planner.matching import match_replacement
from celery_ckpt.worker.current import context_value, current_execution, executions

_warned_of_size: set[str] = set()
# The parts of a stock canvas that get a task's result.
_READERS = ("callbacks", "chain", "chord")


class Execution:
    def __init__(self, task: Any, attempt: Attempt, options: LinkOptions) -> None:
        self.task = task
        self.attempt = attempt
        self.entered = False
        self.canvas: dict[str, Any] = {}  # a lone task's, for its body to see
        self._body_returned = False
        self.options = options
        self.sender_context = contexts_of(attempt.engine).decode(attempt.run.context)
        self.redelivered = attempt.link.is_redelivered
        self._serializer: str = options.given.get("serializer") or task.serializer
        # A retry or a replacement. It is recorded when the body ends, however it ends.
        self._asked: tuple[Exception, Outcome] | None = None
        self._guard = TransactionGuard()
        self.journal = Journal(attempt, self._serializer, self._guard.open_transaction)
        self.reporter = ProgressReporter(attempt)
        self.redacts = attempt.engine.codec.cipher is not None  # its result is for the store alone
        self.context: Any = None  # `self.ckpt`, made on first use

    @classmethod
    def begin(
        cls, engine: Engine, task: Any, ticket: Ticket, holder: str, worker: str, *, revoked: bool = False
    ) -> "Execution | None":
        attempt = Attempt.begin(engine, ticket, holder, worker, options_of(task), revoked=revoked)
        return cls._of(task, attempt) if attempt else None

    @classmethod
    def fused(cls, task: Any, attempt: Attempt) -> "Execution | None":
        """For an attempt that was claimed by the commit before it."""
        return cls._of(task, attempt) if attempt.take_over() and attempt.load(options_of(task)) else None

    @classmethod
    def _of(cls, task: Any, attempt: Attempt) -> "Execution | None":
        if renewal := freshness.expiry_outcome(attempt, attempt.inputs.results):
            attempt.finish(renewal)
            return None
        if attempt.link.revisit == "check":
            freshness.recheck_inputs(attempt)
            return None
        if _may_have_run(attempt):
            attempt.finish(restore_outcome(attempt.run_id, attempt.link))
            return None
        try:
            return cls(task, attempt, LinkOptions.of(attempt.link, attempt.engine.codec))
        except UnreadableValue as error:
            attempt.park_unreadable(error)
            return None

    @contextmanager
    def active(self) -> Iterator[None]:
        previous = current_execution.set(self)
        executions.add(self)
        try:
            with context_value(current_guard, self._guard), log_context(self.attempt.run_id, self.attempt.link.name):
                yield
        except Exception as error:
            self.failed_outside_body(error)
            raise
        finally:
            self.reporter.close()
            executions.discard(self)
            current_execution.reset(previous)

    def run(self, body: Callable[[], Any]) -> Any:
        """Returns or raises to the tracer only once the store has the outcome, so hooks never run ahead of it."""
        self.entered = True
        raised = None
        try:
            value, outcome = self._commit_of(body)
        except BaseException as error:
            if not (isinstance(error, Exception) or self.journal.ending):
                raise
            if not (self._body_returned or self.journal.ending):
                self.attempt.fault_point("after_raise")
            raised, outcome = self._ending(error)
            raised.__cause__ = raised.__cause__ if raised is error else error
        # Out here, so that an errback's own exception is not chained to the task's.
        self._record(outcome)
        if self.attempt.next_attempt and not self.task.track_started:
            self.task.request.ignore_result = True  # the copy in the result backend would cost more than the commit
        if raised is None:
            return value
        raise raised

    def ask_retry(self, signal: Retry, options: dict[str, Any], *, new_args: bool, new_kwargs: bool) -> None:
        if self.attempt.ended:
            raise self._problem("retry() came from a hook, after the outcome was recorded. Retry from the body.")
        given = storable_options(self.task.app, options)
        delay, not_before = start_time(signal.sig.options)
        call = None
        results = 0 if new_args else len(self.attempt.inputs.results)
        if new_args or new_kwargs:
            with self._storing("The retry's arguments"):
                call = encode_call(
                    self.attempt.engine.codec, signal.sig.args[results:], signal.sig.kwargs, self._serializer
                )
        changed = replace(self.options, given=self.options.given | given)
        outcome = error_outcome(
            "QUEUED",
            "retried",
            self.attempt.link,
            signal.exc,
            retried=True,
            delay=delay,
            not_before=not_before,
            retry_call=call,
            retry_kind="retry keywords" if results else "retry",
            retry_options=changed.encode(self.attempt.engine.codec) if given else None,
        )
        self._asked = (signal, outcome)

    def ask_replacement(self, canvas: Any) -> Ignore:
        """Returns what the body should raise."""
        attempt, name = self.attempt, self.attempt.link.name
        if attempt.ended:
            raise self._problem("replace() came from a hook, after the outcome was recorded. Call it from the body.")
        if self.journal.in_boundary:
            raise self.journal.usage_error(
                "replace() came from inside a boundary, which it would cut short. Call it after."
            )
        if attempt.options.ttl is not None or attempt.link.revisit:
            raise self.journal.usage_error("A task with ckpt_ttl must return its result, and may not call replace().")
        headers = overriding_headers(self.sender_context or {}, self.options.headers)
        links = PlanBuilder(
            self.task.app, attempt.engine, allow_plain=self.options.allow_plain, parent=name, headers=headers
        )
        plan = compile_plan(links, canvas, after=name, inherited=self.options)
        with self.journal.parking_if_unreadable("an earlier member"):
            plan, members = self.journal.retrying(partial(match_replacement, attempt.engine, attempt.run, name, plan))
        event, signal = Event("replaced", attempt.link.worker or ""), Ignore("Replaced by new task")
        outcome = Outcome(state="SUCCESS", event=event, replacement=plan, members=members)
        self._asked = (signal, replace(outcome, fingerprint=self._fingerprint()))
        return signal

    def encoded_result(self, encode: Callable[[Any], tuple[bytes, Any]], value: Any) -> tuple[bytes, Any]:
        """Encode the task's result. One that cannot be stored, and that nothing will read, is stored as None."""
        try:
            return encode(value)
        except UnstorableValue:
            link, ignored = self.attempt.link, self.options.given.get("ignore_result", self.task.ignore_result)
            is_read = link.plan.parent or link.plan.has_callbacks or any(self.canvas.get(name) for name in _READERS)
            if is_read or not ignored or self.attempt.run.delivery is None:
                raise
        return encode(None)[0], value

    def metadata(self, task: Any) -> dict[str, Any]:
        """For the header of a result of this task. A map's result is a list of its own task's."""
        attempt = self.attempt
        each = task.name in MAPS.values()
        metadata = result_metadata(
            attempt.engine.catalog, attempt.args[0] if each else task.name, attempt.link, attempt.now()
        )
        return metadata | {"each": True} if each else metadata

    def raise_if_asked(self) -> None:
        """For a body that has returned, though it had asked for a retry or been interrupted."""
        if self.journal.ending:
            raise Interrupted
        if self._asked:
            raise self._asked[0]

    def failed_outside_body(self, error: Any) -> None:
        """`before_start` raised, or the result backend did under `track_started`."""
        if not self.attempt.ended:
            cause = error if isinstance(error, Exception) else self._problem("Celery did not run its body.")
            self.attempt.finish(self._ending(cause)[1])

    def _commit_of(self, body: Callable[[], Any]) -> tuple[Any, Outcome]:
        request, link = self.task.request, self.attempt.link
        # Something for the body to clear, which is how Celery users end a chain early.
        request.update(self.canvas)
        request.delivery_info = {**(request.delivery_info or {}), "redelivered": self.redelivered}
        followed = self.options.followed or any(name[0] != JOIN_PREFIX for name in link.plan.successors)
        if followed:
            request.chain = list(request.chain or [{"task": "celery_ckpt.rest_of_chain", "options": {}}])
        began = time.monotonic()
        try:
            self._guard_inputs()
            self.journal.in_body = True
            value = body()
            ends_run = followed and not request.chain
        finally:
            self.journal.in_body = False
            self.attempt.work_seconds = time.monotonic() - began - self.journal.seconds
            request.update(dict.fromkeys(CANVAS))
        self.raise_if_asked()
        self._refuse_unfinished()
        self._body_returned = True
        self.attempt.fault_point("after_body")
        with self._storing("Its body finished, but the result"):
            encode = partial(self.attempt.engine.codec.encode, serializer=self._serializer, **self.metadata(self.task))
            stored, value = self.encoded_result(encode, value)
        if is_large(stored):
            self.redacts = True
            _warn_of_size(self.task.name)
        if self.redacts:
            request.ignore_result = True
        options = self.attempt.options
        return value, Outcome(
            state="SUCCESS",
            event=Event("committed", link.worker or ""),
            result=stored,
            ends_run=ends_run,
            fingerprint=self._fingerprint(),
            renewable=options.ttl is not None,
            transient=None if options.keep_result else hashlib.sha256(stored).hexdigest(),
        )

    def _guard_inputs(self) -> None:
        found, parked = freshness.compare_inputs(self.attempt)
        if parked and self.attempt.link.revisit is None:
            self.journal.end(parked)
        self.journal.fingerprint = None if found == freshness.UNAVAILABLE else found

    def _fingerprint(self) -> str | None:
        """From before the body, so that a change while it ran is noticed. Or from now, if the body made the file."""
        return self.journal.fingerprint or freshness.fingerprint(self.attempt)

    def _refuse_unfinished(self) -> None:
        park_if_in_doubt(self.journal, " So the link may not end.")
        park_if_item_missing(self.journal)

    def _ending(self, error: Any) -> tuple[Exception, Outcome]:
        if self.journal.ending is None:
            raised, outcome = self._asked or self._failure(error)
            if outcome.state in ("SUCCESS", "IGNORED"):
                with suppress(Interrupted):
                    self._refuse_unfinished()
        # A link that waits, parks or is handed over has neither failed nor succeeded, so no hook hears of it.
        return (Ignore(), self.journal.ending) if self.journal.ending else (raised, outcome)

    def _failure(self, error: Exception) -> tuple[Exception, Outcome]:
        link = self.attempt.link
        if isinstance(error, Ignore):
            return error, error_outcome("IGNORED", "ignored", link, None)
        if isinstance(error, Reject) and error.requeue:
            return error, error_outcome("QUEUED", "requeued", link, error, requeued=True)
        if self._body_returned:
            return error, no_result_outcome(self.attempt.run_id, link, "failed", error, returned=True)
        if isinstance(error, Retry):
            error = self._problem("It raised Retry without calling its own retry(). Call self.retry() instead.")
        return error, error_outcome("FAILURE", "failed", link, error)

    def _record(self, outcome: Outcome) -> None:
        # Errbacks may run here, and are no part of this link.
        with context_value(current_execution, None):
            outcome = replace(outcome, progress=self.reporter.latest, begun=self.journal.begun)
            recorded = self.attempt.finish(outcome, in_task=True)
        if not recorded:
            # The link is another attempt's now. This one reaches no hook and no result backend.
            raise Ignore()

    def _problem(self, message: str) -> LinkFailed:
        return LinkFailed(message, run_id=self.attempt.run_id, link=self.attempt.link.name)

    @contextmanager
    def _storing(self, what: str) -> Iterator[None]:
        try:
            yield
        except UnstorableValue as error:
            message = f"{what} cannot be stored: {error} Then resume the run, or skip the link if its work is done."
            raise UnstorableValue(message, run_id=self.attempt.run_id, link=self.attempt.link.name) from error


def _may_have_run(attempt: Attempt) -> bool:
    """Whether a link that may not run twice could have run in the time that a restored store has lost."""
    if not attempt.link.park_on_crash:
        return False
    mark = retry_while_unavailable(attempt.engine, attempt.engine.store.backend.restore_mark)
    return mark.covers(attempt.run) and (attempt.link.rerun_at or 0.0) <= mark.at


def _warn_of_size(task: str) -> None:
    if task not in _warned_of_size:
        _warned_of_size.add(task)
        log.warning(
            "%s returns results over 1 MiB. Return a reference, or set ckpt_blob_url or ckpt_keep_result.", task
        )

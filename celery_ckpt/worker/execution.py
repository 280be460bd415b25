"""Calls a link's body, and turns how it ended, in Celery's terms, into one outcome."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

from celery.exceptions import Ignore, Reject, Retry

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.apps import contexts_of
from celery_ckpt.adapter.continuations import CANVAS
from celery_ckpt.adapter.options import LinkOptions, start_time, storable_options
from celery_ckpt.adapter.protocols import Canvas, Headers, Options, RequestFields, Task
from celery_ckpt.appdb.guard import TransactionGuard
from celery_ckpt.boundaries.iterate import park_if_item_missing
from celery_ckpt.boundaries.journal import Interrupted, Journal
from celery_ckpt.boundaries.parks import park_if_in_doubt
from celery_ckpt.boundaries.progress import ProgressReporter
from celery_ckpt.boundaries.sends import Send, SendKind, SendLog
from celery_ckpt.engine import freshness
from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.engine.core import Engine, encode_call, log
from celery_ckpt.engine.members import call_text
from celery_ckpt.engine.outcomes import error_outcome, no_result_outcome
from celery_ckpt.errors import LinkFailed, UnstorableValue
from celery_ckpt.model.commands import Claim, Outcome, Plan
from celery_ckpt.model.graph import JOIN_PREFIX, group_id, join_of, tasks_of
from celery_ckpt.model.records import Event
from celery_ckpt.payload.codec import is_large
from celery_ckpt.payload.digest import digest
from celery_ckpt.payload.envelope import Header
from celery_ckpt.payload.versions import result_metadata
from celery_ckpt.planner.compile import MAPS
from celery_ckpt.planner.matching import identity_of
from celery_ckpt.planner.shapes import refuse_empty_replacement, task_names
from celery_ckpt.worker.fuse import Fuser
from celery_ckpt.worker.replacement import OWN_RESULT, Replacer

_warned_of_size: set[str] = set()
# The parts of a stock canvas that get a task's result.
_READERS = ("callbacks", "chain", "chord")


class Execution:
    """One attempt's call of its task's body, and all that the body can ask for on the way."""

    def __init__(self, task: Task, attempt: Attempt, options: LinkOptions) -> None:
        self.task = task
        self.attempt = attempt
        self.options = options
        self.entered = False  # `call` has begun, so any further call of the task is a plain function call
        self.sender_context = contexts_of(attempt.engine).decode(attempt.run.context)
        self.guard = TransactionGuard()
        self._serializer: str = options.given.get("serializer") or task.serializer
        self.journal = Journal(attempt, self._serializer, self.guard.open_transaction)
        self._send_logs: dict[SendKind, SendLog] = {}
        self.reporter = ProgressReporter(attempt)
        self.redacts = attempt.engine.codec.cipher is not None  # its result is for the store alone
        self.context: object = None  # `self.ckpt`, made on first use
        # A worker's delivery sets these.
        self.canvas: RequestFields = {}  # a lone task's, for its body to see
        self.redelivered = attempt.link.is_redelivered
        self.fuser: Fuser | None = None
        self._body_returned = False
        # A retry or a replacement. It is the outcome when the body ends, however it ends.
        self._asked: tuple[Exception, Outcome] | None = None
        # What Celery gets once the outcome is committed.
        self._value: Any = None
        self._raised: Exception | None = None

    @property
    def sends(self) -> SendLog:
        """The runs that the body has sent."""
        return self._send_log("send")

    def call(self, body: Callable[[], Any]) -> Outcome:
        """Call the body, and turn however it ends into one outcome. Only an exit of the process gets past this."""
        self.entered = True
        try:
            outcome = self._success_of(body)
        except BaseException as error:
            if not (isinstance(error, Exception) or self.journal.ending):
                raise
            if not (self._body_returned or self.journal.ending):
                self.attempt.fault_point("after_raise")
            self._raised, outcome = self._ending(error)
            if self._raised is not error:
                self._raised.__cause__ = error
        return replace(outcome, progress=self.reporter.latest, begun=self.journal.begun)

    def next_claim(self, outcome: Outcome) -> Claim | None:
        """Return a claim on the next link if it is to be fused to this one."""
        return self.fuser.next_claim(self.attempt, outcome) if self.fuser else None

    def value_or_raise(self) -> Any:
        """Give Celery the body's value, or raise what stands for its outcome."""
        if self.attempt.next_attempt and not self.task.track_started:
            self.task.request.ignore_result = True  # the copy in the result backend would cost more than the commit
        if self._raised is None:
            return self._value
        raise self._raised

    def ask_retry(self, signal: Retry, options: Options, *, new_args: bool, new_kwargs: bool) -> None:
        """Make a retry the attempt's outcome, with the arguments and options that `retry()` was given."""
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
        outcome = replace(
            error_outcome("QUEUED", "retried", self.attempt.link, signal.exc),
            retried=True,
            delay=delay,
            not_before=not_before,
            retry_call=call,
            retry_kind="retry keywords" if results else "retry",
            retry_options=changed.encode(self.attempt.engine.codec) if given else None,
        )
        self._asked = (signal, outcome)

    def ask_replacement(self, canvas: Canvas) -> Ignore:
        """Make a replacement the attempt's outcome, and return the exception that the body should raise."""
        attempt = self.attempt
        if attempt.ended:
            raise self._problem("replace() came from a hook, after the outcome was recorded. Call it from the body.")
        if self.journal.in_boundary:
            raise self.journal.usage_error(
                "replace() came from inside a boundary, which it would cut short. Call it after."
            )
        if attempt.options.ttl is not None or attempt.link.revisit:
            raise self.journal.usage_error("A task with ckpt_ttl must return its result, and may not call replace().")
        refuse_empty_replacement(canvas)
        signal = Ignore("Replaced by new task")
        self._asked = (signal, self._replacing(canvas, None, "replaced"))
        return signal

    def add_member(self, member: Canvas) -> str:
        """Have a task or canvas join the link's group when the link commits, and return its task id."""
        if self.attempt.ended or not self.journal.in_body:
            raise self._problem("add_to_chord() came from a hook. Call it from the body.")
        if self._asked or self.attempt.options.ttl is not None or self.attempt.link.revisit:
            raise self.journal.usage_error("add_to_chord() may not follow retry() or replace(), or go with ckpt_ttl.")
        send, identity = self._describe(self._replacer.check(member), self.attempt.engine)
        additions = self._send_log("kept addition" if self.journal.is_inside_write else "addition")
        return additions.record(additions.match(replace(send, value=member), identity)).id

    def match_run(self, plan: Plan, engine: Engine, context: Headers) -> Send:
        """Return a run that the body sends, with its id. `context` has the headers that the body has switched to."""
        send, identity = self._describe(plan, engine)
        if context:
            advice = "name those that say nothing of the work in ckpt_per_message_headers"
            send = replace(send, text=f"{send.text} with the headers {context!r:.150} ({advice})")
        return self.sends.match(send, identity + digest(context) if context else identity)

    @property
    def is_member(self) -> bool:
        """Whether the link gives a member's result in a group of its own run."""
        return join_of(self.attempt.link) is not None

    def request_fields(self) -> RequestFields:
        """Return what the link's request says of its place in the canvas, beyond what its message does."""
        run, join = self.attempt.run, join_of(self.attempt.link)
        return {} if join is None else {"group": run.id if join == run.last_link else group_id(run.id, join)}

    def encoded_result(self, encode: Callable[[Any], tuple[bytes, Any]], value: Any) -> tuple[bytes, Any]:
        """Encode the task's result. One that cannot be stored, and that nothing will read, is stored as None."""
        if compat.is_result(value) and self._serializer != "pickle":  # as a result backend does
            value = self.journal.retrying(value.as_tuple)
        try:
            return encode(value)
        except UnstorableValue:
            link, ignored = self.attempt.link, self.options.given.get("ignore_result", self.task.ignore_result)
            is_read = link.plan.parent or link.plan.has_callbacks or any(self.canvas.get(name) for name in _READERS)
            if is_read or not ignored or self.attempt.run.delivery is None:
                raise
        return encode(None)[0], value

    def metadata(self, task: Task) -> Header:
        """Return the version metadata stored with a result. A map uses the mapped task's."""
        attempt = self.attempt
        each = task.name in MAPS.values()
        metadata = result_metadata(
            attempt.engine.catalog, attempt.args[0] if each else task.name, attempt.link, attempt.now()
        )
        return metadata | ({"each": True} if each else {"adds": True} if task.name == OWN_RESULT else {})

    def raise_if_asked(self) -> None:
        """Raise again a retry, replacement or interruption that the body has caught and gone past."""
        self.journal.raise_if_ended()
        if self._asked:
            raise self._asked[0]

    def fail_if_not_ended(self, error: object) -> None:
        """Fail the link if Celery never reached `executor.run`, as when `before_start` raised."""
        if not self.attempt.ended:
            cause = error if isinstance(error, Exception) else self._problem("Celery did not run its body.")
            self.attempt.finish(self._ending(cause)[1])

    def close(self) -> None:
        """Stop reporting progress, and drop what refers back here. Such a cycle would keep the arguments in memory."""
        self.reporter.close()
        self.context = self._raised = self._asked = None

    def _success_of(self, body: Callable[[], Any]) -> Outcome:
        """Call the body and encode its result. Every other ending is raised."""
        request, link = self.task.request, self.attempt.link
        # Something for the body to clear, which is how Celery users end a chain early.
        request.update(self.canvas | self.request_fields())
        request.delivery_info = {**(request.delivery_info or {}), "redelivered": self.redelivered}
        followed = self.options.followed or any(name[0] != JOIN_PREFIX for name in link.plan.successors)
        followed &= link.plan.undoes is None
        if followed:
            request.chain = list(request.chain or [{"task": "celery_ckpt.rest_of_chain", "options": {}}])
        began = time.monotonic()
        try:
            self._guard_inputs()
            self.attempt.turn.wait_for_start(self.journal.retrying, self.journal.check_while_waiting)
            # Last of all, since a read or a hook may have stalled for so long that a person has acted.
            if not self.attempt.holds_lease():
                self.journal.requeue("stopped", "it lost its lease")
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
            stored, self._value = self.encoded_result(encode, value)
        if is_large(stored):
            self.redacts = True
            _warn_of_size(self.task.name)
        if self.redacts:
            request.ignore_result = True
        if not ends_run and self._added_members():
            return self._replacing(None, self._value, "committed")
        options = self.attempt.options
        return Outcome(
            state="SUCCESS",
            event=Event("committed", link.worker or ""),
            result=stored,
            ends_run=ends_run,
            fingerprint=self._fingerprint(),
            renewable=options.ttl is not None,
            transient=None
            if options.keep_result or self.options.undo or options.undo
            else hashlib.sha256(stored).hexdigest(),
        )

    def _describe(self, plan: Plan, engine: Engine) -> tuple[Send, str]:
        """Return what the body sends, and the digest by which it is matched. `engine` has compiled the plan."""
        tasks = tasks_of(plan.links)
        text = ", ".join(call_text(engine.codec, link.plan.task, plan.calls[link.name])[:100] for link in tasks[:2])
        more = f" and {len(tasks) - 2:,} more" if tasks[2:] else ""
        with_callbacks = (LinkOptions.of(link, engine.codec) for link in plan.links if link.plan.has_callbacks)
        called = {name for options in with_callbacks for one in options.callbacks for name in task_names(one)}
        send = Send(tasks=frozenset(called | {link.plan.task for link in tasks}), text=f"[{text}{more}]")
        return send, identity_of(engine, plan, vars(self.task.request))

    def _send_log(self, kind: SendKind) -> SendLog:
        return self._send_logs.get(kind) or self._send_logs.setdefault(kind, SendLog(self.journal, kind))

    @property
    def _replacer(self) -> Replacer:
        return Replacer(self.task.app, self.journal, self.options, self.sender_context or {}, self._serializer)

    def _added_members(self) -> list[Canvas]:
        kinds: tuple[SendKind, ...] = ("kept addition", "addition") if self.is_member else ()
        added = [one for kind in kinds for one in self._send_log(kind).additions()]
        return [{**one.value, "options": {**one.value["options"], "task_id": one.id}} for one in added]

    def _replacing(self, replacement: Canvas | None, value: Any, action: str) -> Outcome:
        """Return the outcome that commits the link with a replacement, with added members, or with both."""
        plan, members = self._replacer.plan(replacement, value, self._added_members())
        event = Event(action, self.attempt.link.worker or "")
        return Outcome(state="SUCCESS", event=event, replacement=plan, members=members, fingerprint=self._fingerprint())

    def _guard_inputs(self) -> None:
        found, parked = freshness.compare_inputs(self.attempt)
        if parked and self.attempt.link.revisit is None:
            self.journal.end(parked)
        self.journal.fingerprint = None if found == freshness.UNAVAILABLE else found

    def _fingerprint(self) -> str | None:
        """Return the inputs' fingerprint from before the body, so that a change while it ran is noticed.

        If there was none then, as when the body makes the file, take it now.
        """
        return self.journal.fingerprint or freshness.fingerprint(self.attempt)

    def _refuse_unfinished(self) -> None:
        park_if_in_doubt(self.journal, " So the link may not end.")
        park_if_item_missing(self.journal)

    def _ending(self, error: BaseException) -> tuple[Exception, Outcome]:
        """Return what to raise to Celery, and the outcome, for a body that did not give a result."""
        if self.journal.ending is None:
            raised, outcome = self._asked or self._failure(cast(Exception, error))
            if outcome.state in ("SUCCESS", "IGNORED"):
                with suppress(Interrupted):
                    self._refuse_unfinished()
        # A link that waits, parks or is handed over has neither failed nor succeeded, so no hook hears of it.
        return (Ignore(), self.journal.ending) if self.journal.ending else (raised, outcome)

    def _failure(self, error: Exception) -> tuple[Exception, Outcome]:
        link = self.attempt.link
        if isinstance(error, Ignore) and link.plan.undoes is not None:
            error = self._problem("It raised Ignore, which would leave the undo half done. Resume the run, or skip it.")
        if isinstance(error, Ignore):
            return error, error_outcome("IGNORED", "ignored", link, None)
        if isinstance(error, Reject) and error.requeue:
            return error, replace(error_outcome("QUEUED", "requeued", link, error), requeued=True)
        if self._body_returned:
            return error, no_result_outcome(self.attempt.run_id, link, "failed", error, returned=True)
        if isinstance(error, Retry):
            error = self._problem("It raised Retry without calling its own retry(). Call self.retry() instead.")
        return error, error_outcome("FAILURE", "failed", link, error)

    def _problem(self, message: str) -> LinkFailed:
        return LinkFailed(message, run_id=self.attempt.run_id, link=self.attempt.link.name)

    @contextmanager
    def _storing(self, what: str) -> Iterator[None]:
        try:
            yield
        except UnstorableValue as error:
            message = f"{what} cannot be stored: {error} Then resume the run, or skip the link if its work is done."
            raise UnstorableValue(message, run_id=self.attempt.run_id, link=self.attempt.link.name) from error


def _warn_of_size(task: str) -> None:
    if task not in _warned_of_size:
        _warned_of_size.add(task)
        log.warning(
            "%s returns results over 1 MiB. Return a reference, or set ckpt_blob_url or ckpt_keep_result.", task
        )

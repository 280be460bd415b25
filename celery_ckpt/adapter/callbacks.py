"""Fires callbacks, errbacks and continuations, each from what the store says and not from a worker's memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from celery import Signature
from kombu.exceptions import EncodeError

from celery_ckpt.adapter import broker, compat
from celery_ckpt.adapter.context import Contexts, Sender, merge_headers, overriding_headers
from celery_ckpt.adapter.continuations import WithContext, as_request, with_stable_ids
from celery_ckpt.adapter.messages import ERRBACKS
from celery_ckpt.adapter.options import LinkOptions, route_of
from celery_ckpt.adapter.protocols import App, Canvas, Headers, Options, Request, RequestFields, ResultBackend, Task
from celery_ckpt.adapter.result import read_run_result, redact_error
from celery_ckpt.engine.core import NoticeStep, decode_arguments, decode_result, log
from celery_ckpt.engine.deadlines import is_cancel
from celery_ckpt.errors import InvalidChain, InvalidRunId, NotSupported, RunConflict, UnreadableValue, UnstorableValue
from celery_ckpt.model.graph import tasks_of
from celery_ckpt.model.records import Event, Link, Notice, RunRecord
from celery_ckpt.model.tolerance import TOLERATED
from celery_ckpt.payload.codec import Codec
from celery_ckpt.payload.failures import Failure
from celery_ckpt.store.store import Store

# Trying again would not help.
_PERMANENT_ERRORS = (
    TypeError,
    EncodeError,
    InvalidChain,
    InvalidRunId,
    NotSupported,
    RunConflict,
    UnstorableValue,
    broker.MessageRefused,
)


class _Failures(NamedTuple):
    news: list[Event]
    told: list[Event]  # failures that still stand, and whose shared errbacks have fired since the last resume


class _Sending(NamedTuple):
    """What all the messages of one notice are made with."""

    seed: str
    context: Headers
    with_context: WithContext


class Notifier:
    """Turns a run's notices into calls of the app's callbacks and errbacks, and of the stock canvas around it."""

    def __init__(self, app: App, store: Store, codec: Codec, contexts: Contexts, *, eager: bool) -> None:
        self._app = app
        self._store = store
        self._codec = codec
        self._contexts = contexts
        self._eager = eager

    def notice_steps(self, run_id: str, notice: Notice, *, in_pool: bool) -> list[NoticeStep] | None:
        """Return the calls that deliver a notice, in order. Return None if it must wait."""
        parts = self._parts(run_id, notice, in_pool)
        return parts and [partial(self._give, part) for part in parts]

    def _give(self, part: NoticeStep) -> object:
        with broker.confirming(self._app):
            return compat.as_current_app(self._app, part)

    def _parts(self, run_id: str, notice: Notice, in_pool: bool) -> list[NoticeStep] | None:
        if notice.kind == "callbacks":
            return self._callbacks(run_id, notice, in_pool)
        if notice.kind == "success":
            return self._success(run_id, notice, in_pool)
        endings = _find_failures(self._store, run_id, notice)
        if not endings.news:
            return []
        snapshot = self._store.read(run_id, {event.link or "" for event in endings.news})
        sending = self._sending(snapshot.run, notice, in_pool, snapshot.links if notice.kind == "errbacks" else ())
        fire: NoticeStep = partial(self._errbacks, run_id, notice, endings, sending)
        if notice.kind == "stop":
            request = self._request(run_id, notice, sending)
            fire = partial(self._stop, run_id, endings.news[0], request)
            in_pool = in_pool or not (request.errbacks or request.chord or request.chain)
        # Celery calls most errbacks as functions. They may crash or block, and only the link's workers may know them.
        return [
            fire
            if in_pool or not snapshot.links
            else partial(self._delegate, run_id, notice, snapshot.links[0], sending)
        ]

    def _sending(self, run: RunRecord, notice: Notice, in_pool: bool, about: Sequence[Link] = ()) -> _Sending:
        seed = f"{self._store.identity()}/{run.id}/{notice.revision}/{notice.kind}/{notice.subject}"
        context = self._contexts.decode(run.context)
        for link in about:
            if context:
                context = merge_headers(
                    {}, context, overriding_headers(context, LinkOptions.of(link, self._codec).headers)
                )
        is_stock = run.delivery is not None and notice.kind in ("success", "stop")
        sender: Sender = "other" if not in_pool else "stock canvas" if is_stock else "link"
        return _Sending(seed, context or {}, partial(self._contexts.for_message, context, sender=sender))

    def _delegate(self, run_id: str, notice: Notice, link: Link, sending: _Sending) -> None:
        options = route_of(link.lane) if link.lane else {"route_name": link.plan.task}
        signature = self._app.signature(ERRBACKS, (run_id, *notice[:3]), **options)
        with_stable_ids(self._app, signature, sending.seed, sending.with_context).apply_async()

    def _callbacks(self, run_id: str, notice: Notice, in_pool: bool) -> list[NoticeStep]:
        result = self._store.result(run_id, notice.subject)
        snapshot = self._store.read(run_id, [notice.subject])
        # After a rewind there is no result to give. They fire when the link commits again.
        if result == b"" or not any(link.committed for link in snapshot.links):
            return []
        [link] = snapshot.links
        options = LinkOptions.of(link, self._codec)
        if not options.callbacks:
            return []
        root_id = options.root_id or snapshot.run.root_id
        fields = {"id": link.task_id, "root_id": root_id, "callbacks": options.callbacks}
        request, value = (
            self._as_request(fields, self._sending(snapshot.run, notice, in_pool, snapshot.links)),
            decode_result(self._codec, result),
        )
        return [partial(self._call_back, run_id, callback, value, request) for callback in request.callbacks]

    def _call_back(self, run_id: str, callback: Signature, value: Any, request: Request) -> None:
        with _drop_on_permanent_error(run_id):
            self._send(callback, value, request)

    def _errbacks(self, run_id: str, notice: Notice, endings: _Failures, sending: _Sending) -> None:
        by_name = {event.link or "": event for event in endings.news}
        snapshot = self._store.read(run_id, by_name)
        fired: list[Canvas] = []
        for link in (
            self._store.read(run_id, [event.link or "" for event in endings.told]).links if endings.told else ()
        ):
            fired += [one for one in LinkOptions.of(link, self._codec).shared_errbacks if one not in fired]
        for link in snapshot.links:
            options = LinkOptions.of(link, self._codec)
            watching = options.errbacks if notice.kind == "errbacks" else options.shared_errbacks
            if notice.kind == "overdue":
                watching = self._errbacks_of_run(run_id)
            errbacks = [errback for errback in watching if errback not in fired]
            if not errbacks:
                continue
            fired += errbacks
            event = by_name[link.name]
            fields = {
                "id": event.task_id,
                "task": link.plan.task,
                "root_id": options.root_id or snapshot.run.root_id,
                "errbacks": errbacks,
            }
            # The late link may be another by the time that this is repeated.
            seed = sending.seed if notice.kind == "overdue" else f"{sending.seed}/{link.name}"
            request = self._as_request(fields, sending._replace(seed=seed))
            error, traceback = self._failure(run_id, event, request)
            if not self._eager:
                # An errback that takes only the task's id looks the error up there.
                self._store_error(request, error, traceback)
            with _drop_on_permanent_error(run_id):
                compat.call_errbacks(self._app, request, error, traceback)

    def _errbacks_of_run(self, run_id: str) -> list[Canvas]:
        """Return the errbacks of a whole run, which are those that its first task and its last both have."""
        planned = [link for link in tasks_of(self._store.planned_links(run_id)) if link.plan.parent is None]
        first, last = (LinkOptions.of(link, self._codec) for link in (planned[0], planned[-1]))
        return [one for one in first.errbacks + first.shared_errbacks if one in last.errbacks + last.shared_errbacks]

    def _store_error(self, request: Request, error: Exception, traceback: str) -> None:
        if self._codec.cipher:
            self._app.backend.store_result(request.id, redact_error(error), "FAILURE")
        else:
            self._app.backend.store_result(request.id, error, "FAILURE", traceback=traceback, request=request)

    def _success(self, run_id: str, notice: Notice, in_pool: bool) -> list[NoticeStep] | None:
        found = read_run_result(self._store, self._codec, run_id)
        sending = self._sending(found.run, notice, in_pool)
        request = self._request(run_id, notice, sending)
        if found.run.state != "SUCCESS" or found.error:
            return None  # rewound before this was given
        parts: list[NoticeStep] = [
            partial(self._send, callback, found.value, request) for callback in request.callbacks
        ]
        if request.chain and found.run.ended_by is None:
            *rest, following = request.chain
            following = with_stable_ids(self._app, following, f"{sending.seed}/chain", sending.with_context)
            parts.append(partial(self._send, following, found.value, request, chain=rest))
        keep = not (request.ignore_result or self._eager)
        parts.append(partial(self._backend(request).mark_as_done, request.id, found.value, request, keep))
        return [partial(self._or_fail, run_id, part, request) for part in parts]

    def _or_fail(self, run_id: str, part: NoticeStep, request: Request) -> bool:
        """Call `part`, and return True if it can never succeed. As in Celery, the canvas has then failed."""
        if request.chord and not self._eager:
            broker.check_unblocked(self._app)  # Celery fails a chord for good at any error in sending its body
        try:
            part()
        except _PERMANENT_ERRORS as error:
            log.error("Run %r has succeeded, but the canvas around it cannot go on: %r", run_id, error)
            self._fail(run_id, request, error, None)
            return True
        return False

    def _stop(self, run_id: str, ending: Event, request: Request) -> None:
        if ending.action == "cancel":
            reason, keep = ending.why or "cancelled", self._keeps_errors(request)
            self._backend(request).mark_as_revoked(request.id, reason, request=request, store_result=keep)
        else:
            self._fail(run_id, request, *self._failure(run_id, ending, request))

    def _fail(self, run_id: str, request: Request, error: Exception, traceback: str | None) -> None:
        with _drop_on_permanent_error(run_id):
            keep = self._keeps_errors(request)
            self._backend(request).mark_as_failure(request.id, error, traceback, request=request, store_result=keep)

    def _failure(self, run_id: str, ending: Event, request: Request) -> tuple[Exception, str]:
        """Return a failed link's error and traceback, and put its arguments on the request."""
        for link in self._store.read(run_id, [ending.link or ""]).links:
            with suppress(UnreadableValue):
                request.args, request.kwargs = decode_arguments(self._codec, self._store.inputs(run_id, link))
        failure = Failure.decode(ending.error, self._codec)
        return failure.to_exception(run_id, ending.link or ""), failure.traceback

    def _request(self, run_id: str, notice: Notice, sending: _Sending) -> Request:
        fields = self._codec.decode(self._store.values(run_id, "continuation", [notice.subject])[notice.subject])
        return self._as_request(fields, sending)

    def _as_request(self, fields: RequestFields, sending: _Sending) -> Request:
        return as_request(self._app, sending.context | fields, sending.seed, sending.with_context, eager=self._eager)

    def _task_of(self, request: Request) -> Task | None:
        name = request.get("task")
        return self._app.tasks.get(name) if isinstance(name, str) else None

    def _backend(self, request: Request) -> ResultBackend:
        return (self._task_of(request) or self._app).backend

    def _keeps_errors(self, request: Request) -> bool:
        task = self._task_of(request)
        return not (request.ignore_result or self._eager) or bool(task and task.store_errors_even_if_ignored)

    def _send(self, signature: Signature, value: Any, request: Request, **more: object) -> None:
        options: Options = {"parent_id": request.id, "root_id": request.root_id or request.id, **more}
        if self._app.conf.task_inherit_parent_priority:
            options = {**options, "priority": request.get("priority")}
        (signature.apply if self._eager else signature.apply_async)((value,), **options)


@contextmanager
def _drop_on_permanent_error(run_id: str) -> Iterator[None]:
    try:
        yield
    except _PERMANENT_ERRORS as error:
        log.error("Run %r: a callback or errback cannot be sent, and is dropped: %r", run_id, error)


def _find_failures(store: Store, run_id: str, notice: Notice) -> _Failures:
    if notice.kind == "errbacks":
        return _Failures(store.history(run_id, range(notice.revision, notice.revision + 1)), [])
    if notice.kind == "overdue":
        [event] = store.history(run_id, range(notice.revision, notice.revision + 1))
        links = tasks_of(store.read(run_id).links)
        late = next((link for link in links if not link.has_released), links[-1])
        return _Failures([replace(event, link=late.name, task_id=run_id)], [])
    events = store.history(run_id, range(1, notice.revision + 1))
    events = [replace(event, state=None) if event.detail == TOLERATED else event for event in events]
    if notice.kind == "stop":
        return _Failures([event for event in events if event.state == "FAILURE" or is_cancel(event)][-1:], [])
    failed = {link.name for link in store.read(run_id).links if link.state == "FAILURE"}
    latest: dict[str | None, tuple[int, Event]] = {}
    resumed = 0
    for revision, event in enumerate(events, 1):
        resumed = revision if event.action == "resume" else resumed
        if event.action in ("rewind", "resume"):
            latest = {name: earlier for name, earlier in latest.items() if name in failed}
        latest[event.link] = (revision, event)
    # Format 1 gave no revision.
    told_up_to, standing = int(notice.subject or 0), [one for one in latest.values() if one[1].state == "FAILURE"]
    return _Failures(
        [event for revision, event in standing if revision > told_up_to],
        [event for revision, event in standing if resumed < revision <= told_up_to],
    )

"""Turns a canvas that is being sent into a stored run."""

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar, cast

from celery.result import EagerResult

from celery_ckpt.adapter import broker, compat, telemetry
from celery_ckpt.adapter.apps import contexts_of, engine_of
from celery_ckpt.adapter.context import CORRECTION, DELIVERY, switched_headers
from celery_ckpt.adapter.continuations import CHAIN_TYPE, continuation_of
from celery_ckpt.adapter.protocols import App, Args, Canvas, Headers, Kwargs, Options, Task
from celery_ckpt.adapter.run_options import run_options_of
from celery_ckpt.appdb.locks import has_transaction_on, refuse_own_lock
from celery_ckpt.boundaries.sends import Send
from celery_ckpt.canvas import first_links
from celery_ckpt.engine import relay
from celery_ckpt.engine.core import Engine, current_user
from celery_ckpt.engine.submit import submit
from celery_ckpt.errors import InvalidChain, LinkFailed, UnknownRun
from celery_ckpt.model.commands import Parent, Submission
from celery_ckpt.model.names import is_name, validate_run_id
from celery_ckpt.model.pending import AppTransaction
from celery_ckpt.model.records import Event
from celery_ckpt.model.tags import decode_tags, encode_tags
from celery_ckpt.ops.run import GroupRun, Run
from celery_ckpt.planner.compile import plan_of
from celery_ckpt.planner.links import Origin
from celery_ckpt.planner.matching import identity_of
from celery_ckpt.settings import Settings, validate
from celery_ckpt.worker.current import current_execution

T = TypeVar("T")

STOCK_WITHIN = "A stock canvas does not wait for `within`. Use celery_ckpt's, and give it to that."
# What a stock canvas passes to one of its parts, and the request fields that they become.
_CONTINUATION = {
    "task_id": "id",
    "group_id": "group",
    **{name: name for name in ("chain", "chord", "group_index", "root_id", "parent_id", "reply_to")},
}


class Prepared:
    """A canvas that has been checked and has its `run`, which `start` stores and sends."""

    def __init__(
        self, app: App, canvas: Canvas, *, applied: bool = False, child_of: tuple[Parent, bytes | None] | None = None
    ) -> None:
        """Compile the canvas and give it a run id. `applied` runs it in memory, for `apply()`.

        A child run is `child_of` the running link, with this context, and is kept where its parent is.
        """
        options = canvas["options"]
        given = None if options.get("run_id") is None else validate_run_id(options["run_id"])
        running = current_execution.get()
        self._app, self._engine = app, running.attempt.engine if child_of and running else engine_of(app, eager=applied)
        # `apply()` is a call, which a body that runs again makes again.
        is_sent = not (canvas.get("is_lone") or (applied and not app.conf.task_always_eager))
        self._sender = running if is_sent else None
        submission = _submission(app, self._engine, canvas, is_sent=is_sent)
        if child_of and running:
            tags = encode_tags(decode_tags(running.attempt.run.tags) | decode_tags(submission.options.tags))
            with_tags = replace(submission.options, tags=tags)
            submission = replace(submission, parent=child_of[0], context=child_of[1], options=with_tags)
        self._send: Send | None = None
        self._is_stored = False
        self._transaction = _transaction(self._engine, options, submission)
        if self._sender and given is None:
            switched = _switched_context(self._engine, submission, self._sender.sender_context)
            self._send = self._sender.match_run(submission.plan, self._engine, switched)
        run_id = self._send.id if self._send else given or str(uuid.uuid4())
        # A body that comes by again, as after each sleep, has not asked for its run to be resumed.
        self._resume: bool = options.get("resume", self._send is None)
        trace, trace_state = telemetry.submission_span(run_id)
        self._submission = replace(
            submission,
            run_id=run_id,
            named=self._send is not None or not (given is None or canvas.get("is_lone")),
            trace=trace,
            trace_state=trace_state,
            continuations=_continuations(app, self._engine, run_id, options),
        )
        is_group = any(link.name == submission.plan.last and link.plan.kind == "join" for link in submission.plan.links)
        self.run = (GroupRun if is_group else Run)(run_id, app)
        self.run._applied = applied

    @property
    def identity(self) -> str:
        """The digest of its tasks and their arguments."""
        return identity_of(self._engine, self._submission.plan, {})

    def record(self) -> None:
        """Store with the sending link that it sends this, if its id was made for it."""
        if self._sender and self._send:
            self._send = self._sender.sends.record(self._send)

    def start(self) -> Run:
        """Store the run and send its first links. Return the run, or what a first link's own `apply_async` does."""
        try:
            sent = self._start()
        except Exception:
            if self._sender and self._send and not self._is_stored:
                self._sender.sends.take_back(self._send)
            raise
        if self._is_stored and not self._engine.publisher.eager and (task := self._app.current_worker_task):
            task.add_trail(self._app.AsyncResult(self.run.id))
        return cast(Run, sent)

    def _start(self) -> object:
        engine, submission = self._engine, self._submission
        if self._send and self._send.is_made and not (self._resume or submission.continuations):
            self._is_stored = True
            return self.run
        if self._transaction is None or self._send:
            refuse_own_lock(engine.settings.store_url)
        self.record()
        if submission.reply_to:  # before anyone can run it. Its first message may be late, or another process's
            broker.declare_reply_queue(self._app)
        if self._sender:
            parent, mark = self._sender.attempt.run, self._sender.attempt.answer.mark
            since = (parent.trusted_since or parent.created_at) if mark.covers(parent) else None
            submission = replace(submission, parent_run=parent.id, trusted_since=since)
        if self._transaction:
            self._write_pending(self._transaction, submission)
            return self.run
        # An override may take a lock that only a link which runs would free.
        if (links := first_links.with_overrides(engine, submission)) and not self._on_store(self._is_taken):
            return first_links.send(self._app, engine, submission, links, self.run, self._store)
        self._store(submission, {})
        return self.run

    def _store(self, submission: Submission, refused: dict[str, Exception]) -> None:
        compare = self._send is None
        self._on_store(partial(submit, self._engine, submission, resume=self._resume, compare=compare, refused=refused))
        self._is_stored = True
        if self._sender and self._send:
            self._sender.sends.record_made(self._send, self._engine.store)

    def _write_pending(self, transaction: AppTransaction, submission: Submission) -> None:
        """Write the run in the caller's transaction. A link's send is never noted as made, since that may roll back."""
        engine, compare = self._engine, self._send is None
        if submission.named and compare and not has_transaction_on(engine.settings.store_url):
            relay.refuse_taken_id(engine, submission)
        relay.write_pending(engine, transaction, submission, resume=self._resume, compare=compare)
        if self._sender and self._send:
            self._sender.sends.may_roll_back(self._send)

    def _is_taken(self) -> bool:
        with suppress(UnknownRun):
            return bool(self._submission.named and self._engine.store.run_record(self.run.id))
        return False

    def _on_store(self, operation: Callable[[], T]) -> T:
        if self._sender and self._send and not self._engine.publisher.eager:
            return self._sender.sends.waiting_for_store(operation)
        return operation()


def send(app: App, canvas: Canvas, *, applied: bool = False) -> Run:
    """Store a canvas's run, and send its first links. `applied` runs it in memory, for `apply()`."""
    return Prepared(app, canvas, applied=applied).start()


def fixed_options(app: App, canvas: Canvas) -> Options:
    """Return the options that fix a canvas's run id: the one that it has, or that sending it now would give it."""
    if (given := canvas["options"].get("run_id")) is not None:
        return {"run_id": validate_run_id(given)}
    if current_execution.get() is None:
        return {"run_id": str(uuid.uuid4())}
    prepared = Prepared(app, canvas)
    prepared.record()
    return {"run_id": prepared.run.id, "resume": canvas["options"].get("resume", False)}


def apply(app: App, canvas: Canvas, throw: bool | None) -> Run:
    """Run a canvas in this process, and raise its error if `throw` or `task_eager_propagates` says so."""
    run = send(app, canvas, applied=True)
    has_run = isinstance(run, Run) and canvas["options"].get("within") is None
    if (app.conf.task_eager_propagates if throw is None else throw) and has_run and run.failed():
        raise _original_error(run)
    return run


def apply_alone(task: Task, args: Args | None, kwargs: Kwargs | None, options: Options) -> EagerResult:
    """Run one task in this process as a chain of one, for `Task.apply()`."""
    task_id, throw = options.get("task_id") or str(uuid.uuid4()), options.get("throw")
    options = {name: value for name, value in options.items() if name not in ("throw", "logfile", "loglevel")}
    options["headers"] = {name: value for name, value in (options.get("headers") or {}).items() if name != DELIVERY}
    try:
        engine_of(task.app, eager=True).store.run_record(validate_run_id(task_id))
        run_id = f"{task_id[:160]}~{uuid.uuid4().hex[:16]}"
    except UnknownRun:
        run_id = task_id
    member = task.signature(args, kwargs, options | {"task_id": task_id})
    canvas = {"task": CHAIN_TYPE, "subtask_type": CHAIN_TYPE, "kwargs": {"tasks": [member]}, "is_lone": True}
    return as_eager_result(
        apply(task.app, canvas | {"options": {"run_id": run_id, "allow_plain": True}}, throw), task_id
    )


def as_eager_result(run: Run, task_id: str) -> EagerResult:
    """Return a finished run as Celery's `EagerResult`."""
    state = run.state
    value = _original_error(run) if state == "FAILURE" else None if state == "IGNORED" else run.result
    return EagerResult(task_id, value, "FAILURE" if state == "PARKED" else state, traceback=run.traceback)


def _original_error(run: Run) -> Exception:
    """Return the exception that the task raised if this thread still has it, or else the stored copy."""
    stored: Exception = run.result
    raised = getattr(getattr(engine_of(run.app, eager=True).publisher, "last", None), "result", None)
    same = type(raised) is type(stored) or isinstance(stored, LinkFailed)
    return raised if isinstance(raised, Exception) and same and str(raised)[:200] in str(stored) else stored


def _submission(app: App, engine: Engine, canvas: Canvas, *, is_sent: bool) -> Submission:
    """Compile a canvas to a submission that has no run id yet."""
    options = dict(canvas["options"])
    headers = dict(options.pop("headers", None) or {})
    delivery = str(headers.pop(DELIVERY, None) or uuid.uuid4())[:64]
    context = None
    if correction := headers.get(CORRECTION):  # it is another run's callback, or goes on with that run's canvas
        headers = correction["own"]
        context = (
            None if correction["publisher"] == "stock canvas" else contexts_of(engine).encode(correction["context"])
        )
    root_id, parent_id = _ancestors(app, options)
    origin = Origin(has_root=root_id is not None, parent_id=parent_id, is_sent=is_sent)
    for_plan = {name: value for name, value in options.items() if name not in _CONTINUATION}
    planned = {**canvas, "options": for_plan | ({"headers": headers} if headers else {})}
    is_late = options.get("within") is not None and not engine.publisher.eager  # and must do without the store
    run_options = run_options_of(options, time.time if is_late else engine.store.backend.now)
    plan = plan_of(app, engine, planned, origin, followed=bool(options.get("chain")))
    reply_to = compat.reply_address(app)
    return Submission(
        run_id="",
        plan=plan,
        root_id=root_id or plan.links[0].task_id,
        reply_to=None if engine.publisher.eager else reply_to,
        event=Event("submitted", current_user()),
        context=context,
        delivery=delivery if canvas.get("is_lone") else None,
        retention=_retention(options.get("retention")),
        options=run_options,
    )


def _transaction(engine: Engine, options: Options, submission: Submission) -> AppTransaction | None:
    """Return the transaction that a run is sent `within`, if any."""
    if options.get("within") is None:
        return None
    if any(options.get(name) for name in ("chain", "chord", "group_id")):
        raise InvalidChain(STOCK_WITHIN)
    if submission.options.raise_if_busy:
        raise InvalidChain("With `within`, the run is stored after the commit, too late for if_busy='raise'.")
    return engine.databases.transaction_of(options["within"])


def _switched_context(engine: Engine, submission: Submission, own: Headers | None) -> Headers:
    """Return the headers that publishing would add now, and that differ from those of the sending link's run.

    A body that sends the same canvas for each tenant has nothing else that tells its sends apart.
    """

    def probe() -> Headers:
        context = engine.publisher.sender_context(replace(submission, run_id="unsent"))
        return switched_headers(contexts_of(engine).decode(context) or {}, own or {})

    # One that is new for each message, such as a time, says nothing of the work.
    first = probe()
    return dict(first.items() & probe().items()) if first else {}


def _ancestors(app: App, options: Options) -> tuple[str | None, str | None]:
    """Return the root and the parent of a canvas: those that it is given, or else those of the task that sends it."""
    root_id, parent_id = options.get("root_id"), options.get("parent_id")
    if sender := app.current_worker_task:
        root_id, parent_id = root_id or sender.request.root_id or sender.request.id, parent_id or sender.request.id
    return root_id if is_name(root_id) else None, parent_id if is_name(parent_id) else None


def _continuations(app: App, engine: Engine, run_id: str, options: Options) -> dict[str, bytes]:
    """Return the stock canvas around a submission, if it has one, under the id that its copies share."""
    if not any(options.get(name) for name in ("task_id", "chain", "chord")):
        return {}
    delivery = str((options.get("headers") or {}).get(DELIVERY) or uuid.uuid4())[:64]
    fields = {field: options[name] for name, field in _CONTINUATION.items() if options.get(name) is not None}
    return {delivery: engine.codec.encode(continuation_of({"id": run_id} | fields), app.conf.task_serializer)[0]}


def _retention(given: object) -> float | None:
    if given is None:
        return None
    return validate(Settings, {"ckpt_store_url": "unused", "ckpt_retention": given}, "the run's options").retention

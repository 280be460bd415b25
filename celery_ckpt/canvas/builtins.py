"""Defines the tasks that celery_ckpt adds to an app."""

import socket
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from celery_ckpt.adapter import broker, later_links
from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.continuations import CHAIN_TYPE, CHORD_TYPE, GROUP_TYPE
from celery_ckpt.adapter.messages import (
    APPLY_ASYNC,
    CHILD_RUN,
    CHILD_UNDO,
    ERRBACKS,
    FAILED,
    SUCCEEDED,
    UNDO_FAILED_RUN,
)
from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.adapter.protocols import App, Args, Canvas, Kwargs, Request, Task
from celery_ckpt.canvas.calls import next_call_is_item
from celery_ckpt.canvas.chain import chain
from celery_ckpt.canvas.children import ChildLink
from celery_ckpt.canvas.groups import chord, group
from celery_ckpt.canvas.signature import RunSignature
from celery_ckpt.engine.core import BrokerUnavailable, Engine, log
from celery_ckpt.engine.plain_task import record_plain_task
from celery_ckpt.errors import LinkFailed, NotSupported, StoreUnavailable
from celery_ckpt.model.records import Notice, NoticeKind
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.ops import undo
from celery_ckpt.ops.run import Run
from celery_ckpt.planner.compile import MAPS
from celery_ckpt.settings import TaskOptions, setting_names
from celery_ckpt.worker.current import current_execution, outside_link
from celery_ckpt.worker.replacement import OWN_RESULT

# What the app's base sets for its own tasks does not fit ours.
_UNLIMITED = {**dict.fromkeys(("time_limit", "soft_time_limit", "rate_limit", "expires")), "autoretry_for": ()}
_CANVASES: dict[str, type[RunSignature]] = {CHAIN_TYPE: chain, GROUP_TYPE: group, CHORD_TYPE: chord}


def register(app: App, checkpoint_task: type) -> None:
    """Add the built-in tasks to an app, once. `checkpoint_task` is the class `CheckpointTask`."""
    if vars(app).setdefault("_ckpt_builtins", marker := object()) is not marker:
        return

    # From the app's own base, as Celery's built-in tasks are: an add-on's signal handlers may call its methods.
    bases = (app.Task,) if issubclass(app.Task, checkpoint_task) else (checkpoint_task, app.Task)
    defaults = {name: getattr(checkpoint_task, name) for name in setting_names(TaskOptions)}
    base = type("Builtin", bases, _UNLIMITED | defaults | {"ckpt_call_apply_async": False})

    def add(name: str, function: Callable[..., object], *, checkpointed: bool = False, **options: object) -> None:
        app.task(name=name, base=base, shared=False, lazy=False, ckpt_enabled=checkpointed, **options)(function)

    def each(self: Task, task: str, items: list[Any]) -> list[Any]:
        results = []
        for position, item in enumerate(items):
            with next_call_is_item(position):
                results.append(app.tasks[task](*(item if self.name == MAPS["starmap"] else (item,))))
        return results

    def succeeded(self: Task, value: Any, *, ticket: str, whole: bool, refused: str | None = None) -> None:
        found = Ticket.decode(ticket)
        if not whole:
            log.error(
                "Run %r, link %r ran as a plain task, without its arguments. Deploy its worker.", found.run, found.link
            )
            return
        engine = engine_of(app)
        [link] = engine.store.read(found.run, [found.link]).links
        options = LinkOptions.of(link, engine.codec)
        if link.plan.kind != "plain" and not options.allow_plain:
            log.error(
                "Run %r, link %r ran as a plain task. Make %s a CheckpointTask.", found.run, found.link, link.plan.task
            )
        serializer = (options.defaults | options.given).get("serializer", app.conf.task_serializer)
        record_plain_task(engine, found, str(self.request.origin), "SUCCESS", value, serializer, lost=refused)

    def send_success(self: Task, args: Args, kwargs: Kwargs, **options: Any) -> object:
        """Nothing else would tell that the plain task has run, so a result that is too large is left out."""
        send = partial(cast(Task, base).apply_async, self, **options)
        try:
            with broker.confirming(app):
                return send(args, kwargs)
        except broker.MessageRefused as error:
            return send((None,), kwargs | {"refused": str(error)})
        except BrokerUnavailable as error:
            log.warning("A plain link's result is sent with no confirm, since nothing could send it later: %s", error)
            return send(args, kwargs)

    # Celery calls an errback with three parameters in the worker that failed, if that has it, and else sends it an id.
    def failed(
        request: Request | str,
        error: BaseException | None = None,
        traceback: object = None,
        *,
        ticket: str,
        whole: bool,
    ) -> None:
        if error is None:
            error = LinkFailed(f"Its plain task {request} failed. See that worker's log, then resume the run.")
        record_plain_task(engine_of(app), Ticket.decode(ticket), socket.gethostname(), "FAILURE", error)

    def errbacks(run_id: str, kind: NoticeKind, revision: int, subject: str) -> None:
        for part in (
            engine_of(app).publisher.notice_steps(run_id, Notice(kind, revision, subject, 0.0), in_pool=True) or ()
        ):
            with outside_link():
                part()

    def apply_async(ticket: str) -> None:
        later_links.call_override(app, engine_of(app), Ticket.decode(ticket))

    def own_result(value: Any) -> Any:
        return value

    def child_run(*args: Any, canvas: Canvas, kwargs: Kwargs) -> Any:
        return _child_link().run(canvas, args, kwargs)

    def child_undo() -> None:
        _child_link().undo()

    def undo_failed_run(engine: Engine, run_id: str) -> None:
        undo.undo_failed_run(app, engine, run_id)

    def start(self: Task, *args: Any, **kwargs: Any) -> str:
        """For a sender that could only send the canvas by name."""
        return _rebuilt(self, args, kwargs).apply_async(run_id=self.request.id).id

    def send_canvas(self: Task, args: Args | None = None, kwargs: Kwargs | None = None, **options: Any) -> Run:
        """Beat takes a signature apart, and sends it through the task of its name."""
        return _rebuilt(self, args or (), kwargs or {}).apply_async(**options)

    for name in MAPS.values():
        add(name, each, checkpointed=True, bind=True, ckpt_on_crash=None)
    add(
        SUCCEEDED,
        succeeded,
        bind=True,
        apply_async=send_success,
        ignore_result=True,
        acks_late=True,
        reject_on_worker_lost=True,
        autoretry_for=(StoreUnavailable,),
        max_retries=None,
        default_retry_delay=5,
    )
    add(FAILED, failed, ignore_result=True, acks_late=True, reject_on_worker_lost=True)
    add(
        ERRBACKS,
        errbacks,
        checkpointed=True,
        ignore_result=True,
        # Until a child has stored its run, the message is all that is left of the notice.
        acks_late=True,
        reject_on_worker_lost=True,
        autoretry_for=(Exception,),
        retry_backoff=5,
        max_retries=10,
    )
    add(APPLY_ASYNC, apply_async, ignore_result=True)
    add(OWN_RESULT, own_result, checkpointed=True, ignore_result=True)
    add(CHILD_RUN, child_run, checkpointed=True, ignore_result=True)
    add(CHILD_UNDO, child_undo, checkpointed=True, ignore_result=True)
    add(UNDO_FAILED_RUN, undo_failed_run)
    for name in _CANVASES:
        add(name, start, bind=True, apply_async=send_canvas, acks_late=True)


def _child_link() -> ChildLink:
    if (execution := current_execution.get()) is None or execution.attempt.link.plan.child is None:
        raise NotSupported("This task only stands for a child run. Nest a chain that has a run_id instead.")
    return ChildLink(execution)


def _rebuilt(task: Task, args: Args, kwargs: Kwargs) -> RunSignature:
    return _CANVASES[task.name].from_dict({"args": args, "kwargs": kwargs, "options": {}}, app=task.app)

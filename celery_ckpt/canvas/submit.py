"""Turns a chain that is being sent into a submission."""

import uuid
from collections.abc import Callable

from celery.result import EagerResult

from celery_ckpt.adapter import compat, telemetry
from celery_ckpt.adapter.apps import contexts_of, engine_of
from celery_ckpt.adapter.context import CORRECTION, DELIVERY
from celery_ckpt.adapter.continuations import CHAIN_TYPE, continuation_of
from celery_ckpt.adapter.protocols import App, Args, Canvas, Kwargs, Options, Task
from celery_ckpt.engine.core import Engine, current_user
from celery_ckpt.engine.submit import submit
from celery_ckpt.errors import InvalidRunId, LinkFailed, UnknownRun
from celery_ckpt.model.commands import Submission
from celery_ckpt.model.names import is_name, validate_run_id
from celery_ckpt.model.records import Event
from celery_ckpt.ops.run import Run
from celery_ckpt.planner.compile import plan_of
from celery_ckpt.settings import Settings, validate
from celery_ckpt.worker.current import current_execution

# What a stock canvas passes to one of its parts, and the request fields that they become.
_CONTINUATION = {
    "task_id": "id",
    "group_id": "group",
    **{name: name for name in ("chain", "chord", "group_index", "root_id", "parent_id", "reply_to")},
}


def run_id_for(given: object) -> str:
    """Return the given run id, validated, or else a random one. Inside a link one must be given."""
    if given is not None:
        return validate_run_id(given)
    if execution := current_execution.get():
        raise InvalidRunId(
            "A chain sent from inside a link needs a run id, because this body may run again. "
            'Pass run_id=f"{self.ckpt.key}:...".',
            run_id=execution.attempt.run_id,
            link=execution.attempt.link.name,
        )
    return str(uuid.uuid4())


def send(app: App, chain: Canvas, *, applied: bool = False) -> Run:
    """Store a chain's run, and send its first links. `applied` runs it in memory, for `apply()`."""
    run, start = prepare(app, chain, applied=applied)
    start()
    return run


def prepare(app: App, chain: Canvas, *, applied: bool = False) -> tuple[Run, Callable[[], None]]:
    """Check a chain and encode its arguments. Return its `Run`, and the function that stores and starts it."""
    run = Run(run_id_for(chain["options"].get("run_id")), app)
    run._applied = applied
    engine = engine_of(app, eager=applied)
    submission, resume = _submission(app, engine, run.id, chain), chain["options"].get("resume", True)
    return run, lambda: submit(engine, submission, resume=resume)


def apply(app: App, chain: Canvas, throw: bool | None) -> Run:
    """Run a chain in this process, and raise its error if `throw` or `task_eager_propagates` says so."""
    run = send(app, chain, applied=True)
    if (app.conf.task_eager_propagates if throw is None else throw) and run.failed():
        raise _original_error(run)
    return run


def apply_alone(task: Task, args: Args | None, kwargs: Kwargs | None, options: Options) -> EagerResult:
    """Run one task in this process as a chain of one, for `Task.apply()`."""
    task_id, throw = options.get("task_id") or str(uuid.uuid4()), options.get("throw")
    options = {name: value for name, value in options.items() if name not in ("throw", "logfile", "loglevel")}
    options["headers"] = {name: value for name, value in (options.get("headers") or {}).items() if name != DELIVERY}
    try:
        engine_of(task.app, eager=True).store.read(validate_run_id(task_id), ())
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


def _submission(app: App, engine: Engine, run_id: str, chain: Canvas) -> Submission:
    options = dict(chain["options"])
    headers = dict(options.pop("headers", None) or {})
    delivery = str(headers.pop(DELIVERY, None) or uuid.uuid4())[:64]
    context = None
    if correction := headers.get(CORRECTION):  # it is another run's callback, or goes on with that run's canvas
        headers = correction["own"]
        context = (
            None if correction["publisher"] == "stock canvas" else contexts_of(engine).encode(correction["context"])
        )
    for_plan = {name: value for name, value in options.items() if name not in _CONTINUATION}
    canvas = {**chain, "options": for_plan | ({"headers": headers} if headers else {})}
    plan = plan_of(app, engine, canvas, followed=bool(options.get("chain")))

    continuations = {}
    if any(options.get(name) for name in ("task_id", "chain", "chord")):
        fields = {"id": run_id} | {
            field: options[name] for name, field in _CONTINUATION.items() if options.get(name) is not None
        }
        continuations[delivery] = engine.codec.encode(continuation_of(fields), app.conf.task_serializer)[0]
    root_id = options.get("root_id")
    reply_to = compat.reply_address(app)
    return Submission(
        run_id=run_id,
        plan=plan,
        root_id=str(root_id) if is_name(root_id) else plan.links[0].task_id,
        reply_to=None if engine.publisher.eager else reply_to,
        event=Event("submitted", current_user()),
        continuations=continuations,
        context=context,
        delivery=delivery if chain.get("is_lone") else None,
        trace=telemetry.submission_span(run_id),
        named=options.get("run_id") is not None,
        retention=_retention(options.get("retention")),
    )


def _retention(given: object) -> float | None:
    if given is None:
        return None
    return validate(Settings, {"ckpt_store_url": "unused", "ckpt_retention": given}, "the run's options").retention

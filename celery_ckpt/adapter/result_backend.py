"""Keeps the result backend's copy of a run, which `AsyncResult(run.id)` and Flower read."""

from typing import Any

from celery import states
from celery.contrib.abortable import ABORTED
from kombu.exceptions import EncodeError

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.adapter.protocols import App, Request
from celery_ckpt.adapter.result import RunResult, read_run_result, redact_error
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import UnstorableValue
from celery_ckpt.model.records import RunRecord
from celery_ckpt.model.states import LIVE_STATES, RUN_STATES
from celery_ckpt.payload.codec import REDACTED


def copy_run_result(app: App, engine: Engine, run_id: str) -> int:
    """Copy a run's state and result to the result backend. Return the `state_revision` that was copied."""
    found = read_run_result(engine.store, engine.codec, run_id)
    run, reply_to = found.run, found.run.reply_to
    if run.delivery is not None:  # a lone task that has parked, if it keeps results
        given = LinkOptions.of(engine.store.read(run_id, [run.last_link]).links[0], engine.codec).given
        is_kept = compat.reply_address(app) and not (engine.publisher.eager or given.get("ignore_result"))
        # A stock chord may poll it, and would fail for good.
        is_final = "group_id" in given and engine.settings.parked_state in states.READY_STATES
        reply_to = given.get("reply_to", "") if is_kept and not is_final else None
    if reply_to is not None and _may_copy(app, engine, run):
        _store(app, engine, found, _request(run_id, reply_to))
    return run.state_revision


def update_run_state(app: App, engine: Engine, run: RunRecord, state: str | None, meta: Any) -> None:
    """Copy what a running link has passed to `update_state`, unless that would end the run there or undo an abort."""
    final = (*states.READY_STATES, ABORTED, engine.settings.parked_state)
    if run.reply_to is None or state in final or compat.reorders_states(app):
        return
    if _state_of(app, run.id) not in final:
        app.backend.store_result(run.id, meta, state, request=_request(run.id, run.reply_to))


def _may_copy(app: App, engine: Engine, run: RunRecord) -> bool:
    """Return whether the run's state can be stored without hiding a later result, an abort or a link's progress."""
    parked = engine.settings.parked_state
    is_live = run.state in LIVE_STATES
    if run.is_live and not is_live:  # it is about to be reversed
        return False
    is_unfinished = is_live or (run.state == "PARKED" and parked not in states.READY_STATES)
    if is_unfinished and compat.reorders_states(app):
        return False
    if not is_live:
        return True
    shown = _state_of(app, run.id)
    return shown in (states.PENDING, parked, *RUN_STATES) if run.state == "STARTED" else shown != ABORTED


def _store(app: App, engine: Engine, found: RunResult, request: Request) -> None:
    run, backend, cipher = found.run, app.backend, engine.codec.cipher
    if found.error is None:
        hidden = run.state == "SUCCESS" and bool(cipher or found.large)
        try:
            backend.store_result(run.id, REDACTED if hidden else found.value, run.state, request=request)
        except EncodeError as unfit:
            problem = UnstorableValue(f"It succeeded, but {unfit}. Read it with Run.get().", run_id=run.id)
            backend.store_result(run.id, problem, "FAILURE", request=request)
        return
    # A caller of `AsyncResult.get()` waits for one of Celery's own final states.
    state = {"REVOKED": "REVOKED", "PARKED": engine.settings.parked_state}.get(run.state, "FAILURE")
    hidden = cipher is not None and run.state != "REVOKED"
    error, traceback = (redact_error(found.error), None) if hidden else (found.error, found.traceback)
    # A backend takes an exception only with one of its own states for them.
    value = error if state in states.EXCEPTION_STATES else {"reason": str(error)}
    backend.store_result(run.id, value, state, traceback=traceback, request=request)


def _state_of(app: App, run_id: str) -> object:
    return app.backend.get_task_meta(run_id)["status"]


def _request(run_id: str, reply_to: str) -> Request:
    return compat.make_request({}, id=run_id, reply_to=reply_to, correlation_id=run_id)

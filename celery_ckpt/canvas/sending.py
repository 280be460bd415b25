"""Turns a chain that is being sent into a submission."""

import uuid
from typing import Any

from celery.backends.base import DisabledBackend

from celery_ckpt.bridge.apps import engine_of
from celery_ckpt.canvas.compile import compile_plan
from celery_ckpt.engine.core import this_user
from celery_ckpt.engine.submitting import submit
from celery_ckpt.errors import InvalidRunId, NotSupported
from celery_ckpt.model.names import checked_run_id, is_name
from celery_ckpt.model.records import Event
from celery_ckpt.model.requests import Submission
from celery_ckpt.ops.run import Run
from celery_ckpt.worker.execution import current_execution

RUN_OPTIONS = ("run_id", "resume")
# Celery passes these to whatever it sends. Links go through the app's own pool of producers.
_PLUMBING = ("producer", "connection", "publisher", "add_to_parent", "parent_id", "root_id")


def run_id_for(given: object) -> str:
    if given is not None:
        return checked_run_id(given)
    if execution := current_execution.get():
        raise InvalidRunId(
            "A chain sent from inside a link needs a run id, because this body may run again. "
            'Pass run_id=f"{self.ckpt.key}:...".',
            run_id=execution.attempt.run_id,
            link=execution.attempt.link.name,
        )
    return str(uuid.uuid4())


def send(app: Any, chain: Any) -> Run:
    options = chain.options
    if any(options.get(name) is not None for name in ("chain", "chord", "group_id")):
        raise NotSupported("A run inside a stock canvas is not supported in this version. Use celery_ckpt.chain.")
    run_id = run_id_for(options.get("run_id"))
    engine = engine_of(app)
    for_first_link = {name: value for name, value in options.items() if name not in RUN_OPTIONS + _PLUMBING}
    plan = compile_plan(app, engine.codec, {**chain, "options": for_first_link})
    root_id = options.get("root_id")
    submission = Submission(
        run_id=run_id,
        plan=plan,
        root_id=root_id if is_name(root_id) else plan.links[0].task_id,
        reply_to=None if isinstance(app.backend, DisabledBackend) else app.thread_oid,
        event=Event("submitted", this_user()),
    )
    submit(engine, submission, resume=options.get("resume", True))
    return Run(run_id, app)

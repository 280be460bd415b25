"""Records how a plain task ended. It held no lease, so this is its claim and its commit at once."""

import uuid
from typing import Any

from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.engine.core import Engine
from celery_ckpt.engine.outcomes import with_error
from celery_ckpt.errors import UnstorableValue
from celery_ckpt.model.records import Event
from celery_ckpt.model.requests import Outcome
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.settings import TaskOptions


def report(engine: Engine, ticket: Ticket, worker: str, value: Any, *, failed: bool, serializer: str) -> None:
    # If this process dies between the two writes, the task has run, and a person decides.
    attempt = Attempt.begin(engine, ticket, uuid.uuid4().hex, worker, TaskOptions(on_crash="park"), has_run=True)
    if attempt is None:
        return
    if not failed:
        try:
            stored = engine.codec.encode(value, serializer)[0]
        except UnstorableValue as error:
            value = UnstorableValue(f"The result cannot be stored: {error}", run_id=ticket.run, link=ticket.link)
        else:
            attempt.finish(Outcome(state="SUCCESS", event=Event("committed", worker, "as a plain task"), result=stored))
            return
    attempt.finish(with_error("FAILURE", "failed", attempt.link, value))

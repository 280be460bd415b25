"""Records how a plain task ended. It held no lease, so this is its claim and its commit at once."""

import math
import uuid
from typing import Any, Literal

from celery_ckpt.engine.attempt import Attempt, claim, new_claim
from celery_ckpt.engine.core import Engine
from celery_ckpt.engine.outcomes import error_outcome
from celery_ckpt.errors import UnstorableValue
from celery_ckpt.model.commands import Outcome
from celery_ckpt.model.records import Event
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.settings import TaskOptions

Ending = Literal["SUCCESS", "FAILURE", "IGNORED"]


def record_plain_task(
    engine: Engine,
    ticket: Ticket,
    worker: str,
    ending: Ending,
    value: Any,
    serializer: str = "json",
    *,
    lost: str | None = None,
) -> None:
    """Claim a plain task's link and commit how it ended. `value` is its result or its error.

    `lost` says why a result has not come.
    """
    # If this process dies between the two writes, the task has run, and a person decides.
    parks = TaskOptions(on_crash="park")
    wanted = new_claim(engine, ticket, uuid.uuid4().hex, worker, parks, has_run=True)
    # Only a success comes in a message of its own, which is retried. Nothing else would tell of another ending.
    attempt = claim(engine, wanted, leases=0.0 if ending == "SUCCESS" and not engine.publisher.eager else math.inf)
    if attempt is None:
        return
    if ending == "SUCCESS":
        attempt.finish(_lost(attempt, lost) if lost else _success_outcome(attempt, value, serializer), in_task=True)
    elif ending == "FAILURE":
        attempt.finish(error_outcome("FAILURE", "failed", attempt.link, value), in_task=True)
    else:
        attempt.finish(error_outcome("IGNORED", "ignored", attempt.link, None))


def _success_outcome(attempt: Attempt, value: Any, serializer: str) -> Outcome:
    link = attempt.link
    try:
        stored = attempt.engine.codec.encode(value, serializer)[0]
    except UnstorableValue as error:
        return _lost(attempt, str(error))
    return Outcome(state="SUCCESS", event=Event("committed", link.worker or "", "as a plain task"), result=stored)


def _lost(attempt: Attempt, why: str) -> Outcome:
    problem = UnstorableValue(f"The result cannot be stored: {why}", run_id=attempt.run_id, link=attempt.link.name)
    return error_outcome("FAILURE", "failed", attempt.link, problem, result_lost=True)

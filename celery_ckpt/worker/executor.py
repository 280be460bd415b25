"""Takes a link through its life: claim, run, commit, publish. Start reading here.

Workers, fused links, eager mode and the sandbox all come through `execute`. There are two halves because Celery's
tracer calls the task's body: the claim must come before every hook, and the commit before `on_success`.

    tracer.py -> execute -> delivery.trace -> Celery's tracer -> CheckpointTask.__call__ -> run
"""

from collections.abc import Callable
from typing import Any, TypeVar

from celery.exceptions import Ignore

from celery_ckpt.adapter.catalog import options_of
from celery_ckpt.adapter.protocols import Task
from celery_ckpt.engine.attempt import claim
from celery_ckpt.worker.current import outside_link
from celery_ckpt.worker.delivery import Delivery
from celery_ckpt.worker.execution import Execution
from celery_ckpt.worker.prepare import prepare

T = TypeVar("T")


def execute(task: Task, delivery: Delivery[T]) -> T | None:
    """Claim the delivered link and have Celery run it. Return Celery's report, or None if no body ran."""
    options = options_of(task)
    # Write 1: take the lease, under a new fencing token.
    attempt = claim(delivery.engine, delivery.claim_for(options), limits=options.limits, revoked=delivery.revoked)
    if attempt is None:  # the message is a copy or stale, its run is cancelled, or a limit has blocked it
        return None
    execution = prepare(task, attempt)
    if execution is None:  # the attempt has ended without its body, as when its arguments cannot be read
        return None
    report = delivery.trace(execution)  # Celery calls `before_start`, then `run` below, then the other hooks

    # With fuse=True, each commit may have claimed the next link too.
    while fused := attempt.take_next_attempt():
        attempt = fused
        task = task.app.tasks[attempt.link.plan.task]
        if attempt.may_start_fused() and (execution := prepare(task, attempt)):
            delivery.trace(execution)
    return delivery.confirm_sent(attempt, report)


def run(execution: Execution, body: Callable[[], Any]) -> Any:
    """Run the task's body and commit its outcome. Only then return or raise to Celery, so no hook runs ahead."""
    attempt = execution.attempt
    outcome = execution.call(body)  # a result, an error, a retry, a replacement, a wait or a park
    with outside_link():  # errbacks may run here, and are no part of this link
        # Write 2: store the outcome and queue what follows, if the fencing token still holds the link.
        change = attempt.commit(outcome, execution.next_claim(outcome))
        if change is None:  # the lease was lost: nothing was stored, and no hook may hear of this attempt
            raise Ignore()
        attempt.publish(change, in_task=True)  # a sweeper repeats whatever fails here
    return execution.value_or_raise()

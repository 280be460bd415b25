"""The example's app, with a log of its own that does not depend on the store."""

import json
import os
from typing import Any

from celery.signals import task_prerun, worker_ready

from celery_ckpt.signals import link_finished
from celery_ckpt.worker.current import current_execution
from example_project.app import app as app


def _note(*what: Any) -> None:
    with open(os.environ["SOAK_LOG"], "ab", buffering=0) as event_log:
        event_log.write(json.dumps(what).encode() + b"\n")


@worker_ready.connect
def say_when_consuming(sender: Any, **_: Any) -> None:
    sender.timer.call_after(0, os.write, (2, f"{os.getpid()} is consuming\n".encode()))


@task_prerun.connect
def note_body(**_: Any) -> None:
    if execution := current_execution.get():
        _note("body", execution.attempt.run_id, execution.attempt.link.name, execution.attempt.link.attempts)


@link_finished.connect
def note_ending(action: str, run_id: str, link: str, attempt: int, **_: Any) -> None:
    _note(action, run_id, link, attempt)

"""Decides whether a worker goes straight on to the next link, and makes the request that its message would have."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from celery_ckpt.bridge.catalog import options_of
from celery_ckpt.bridge.messages import lane_of
from celery_ckpt.bridge.options import LinkOptions
from celery_ckpt.engine import outbox
from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.engine.claiming import claim_for
from celery_ckpt.model.copying import replace
from celery_ckpt.model.requests import Claim, Dispatch, Inputs, Outcome
from celery_ckpt.planning.links import is_checkpointed

# From the worker's main process, which alone knows of limits that were set while it ran: the tasks that have any.
LIMITED = "ckpt_limited"
# After this long the next link gets a message, so that revokes, other messages and the pool's recycling get a turn.
MAX_SECONDS = 60.0


class Fuser:
    """For one message, and all the links that follow it."""

    def __init__(self, app: Any, limited: list[str], request: Mapping[str, Any], options: LinkOptions) -> None:
        self._app = app
        self._limited = limited
        # Headers that the app adds when it publishes, such as a tenant's id, are handed on. The link's own are not.
        self._inherited = {
            name: value for name, value in request.items() if name not in options.given.get("headers", ())
        }
        self._until = time.monotonic() + MAX_SECONDS
        self._options: dict[str, Any] = {}

    def onward(self, attempt: Attempt, outcome: Outcome) -> Claim | None:
        """The claim to make with this commit."""
        if attempt.upcoming is None or outcome.result is None or outcome.ends_run or attempt.link.revisit:
            return None
        link, task = attempt.upcoming[0], self._app.tasks.get(attempt.upcoming[0].task)
        if link.kind == "plain" or not is_checkpointed(task) or link.task in self._limited:
            return None
        # A crash in this link's hooks would park the next one, whose body had not begun.
        if link.delay or link.not_before or link.park_on_crash or options_of(task).on_crash == "park":
            return None
        if time.monotonic() > self._until or attempt.engine.courier.shutting_down():
            return None
        # Whatever fails here fails again when the link is sent, which reports it.
        with suppress(Exception):
            return self._claim(attempt, task, outcome.result)
        return None

    def _claim(self, attempt: Attempt, task: Any, result: bytes) -> Claim | None:
        assert attempt.upcoming
        (link, call), engine, now = attempt.upcoming, attempt.engine, attempt.now()
        dispatch = Dispatch(
            run_id=attempt.run_id,
            link=replace(link, epoch=link.epoch + 1, queued_at=now, due_at=now),
            inputs=Inputs(call, () if link.immutable else (result,)),
            root_id=attempt.run.root_id,
            parent_id=attempt.link.task_id,
            stamp=now,
        )
        courier: Any = engine.courier
        stored = LinkOptions.of(link, engine.codec)
        options = courier.composer.routed(dispatch, stored)
        lane = lane_of(options)
        if not stored.fuse or lane != attempt.link.lane or options.get("time_limit") or options.get("soft_time_limit"):
            return None
        self._options = options
        ticket = replace(outbox.ticket_for(engine, attempt.run_id, dispatch.link, now), lane=lane, fuse=True)
        claim = claim_for(engine, ticket, attempt.holder, attempt.link.worker or "", options_of(task))
        return replace(claim, fused_at=attempt.run.size)

    def request(self, task: Any, attempt: Attempt, parent_id: str) -> dict[str, Any]:
        """For the link that was last claimed."""
        link, options = attempt.link, self._options
        stamps = {name: options[name] for name in options.get("stamped_headers") or ()}
        return {
            **self._inherited,
            "task": link.task,
            "id": link.task_id,
            "correlation_id": link.task_id,
            "parent_id": parent_id,
            "shadow": options.get("shadow") or task.shadow_name(attempt.args, attempt.kwargs, options),
            "eta": None,
            "expires": None,
            "argsrepr": options.get("argsrepr", "(<in the store>)"),
            "kwargsrepr": options.get("kwargsrepr", "{<in the store>}"),
            "ignore_result": options.get("ignore_result", task.ignore_result),
            "reply_to": options.get("reply_to", self._inherited.get("reply_to")),
            "stamped_headers": list(stamps) or None,
            "stamps": stamps,
            **options.get("headers", {}),
        }

"""Sends a link that comes after others through its task's own `apply_async`, under `ckpt_call_apply_async`.

An override is the app's code, and may read the tenant from its surroundings. So it is called only in a worker's pool,
in the run's context: by the link before it, or else by a built-in task that a sweeper or an operator sends there.
"""

from dataclasses import replace

from celery.exceptions import SoftTimeLimitExceeded

from celery_ckpt.adapter import compat, overrides
from celery_ckpt.adapter.context import Contexts
from celery_ckpt.adapter.messages import APPLY_ASYNC, lane_of
from celery_ckpt.adapter.options import LinkOptions, route_of
from celery_ckpt.adapter.overrides import Passed
from celery_ckpt.adapter.protocols import App, Options
from celery_ckpt.engine import unsent
from celery_ckpt.engine.core import Engine, decode_arguments, log
from celery_ckpt.errors import StoreUnavailable, UnreadableValue
from celery_ckpt.model.commands import OutboxMessage
from celery_ckpt.model.records import Link
from celery_ckpt.model.ticket import Ticket


def call_override(app: App, engine: Engine, ticket: Ticket) -> None:
    """Call the override of a ticket's link, then store and send what it passes on, or fail the link.

    A ticket that is stale, or whose run has halted, does nothing.
    """
    snapshot = engine.store.read(ticket.run, [ticket.link])
    current = [link for link in snapshot.links if (link.state, link.epoch) == ("QUEUED", ticket.epoch)]
    if snapshot.run.halted or not (current and (link := unsent.take(engine, ticket.run, current[0], snapshot.now))):
        return
    stored, task, has_sent = LinkOptions.of(link, engine.codec), app.tasks.get(link.plan.task), False
    try:
        inputs = engine.store.inputs(ticket.run, link)
        arguments = decode_arguments(engine.codec, inputs)
    except UnreadableValue:  # its worker parks it, and a resume comes back here
        task = None
    if task is None or not getattr(task, overrides.OPTION, None):
        # As on stock Celery, a process that lacks the task sends it by name.
        as_it_is = replace(link, retry_options=replace(stored, calls_apply_async=False).encode(engine.codec))
        unsent.pass_on(engine, ticket.run, (link, as_it_is), None, (0.0, None))
        return

    def on_send(passed: Passed) -> object:
        nonlocal has_sent
        original = decode_arguments(engine.codec, inputs)  # the override may have changed its own in place
        kept = overrides.keep(app, engine.codec, link, original, len(inputs.results), passed)
        unsent.pass_on(engine, ticket.run, (link, kept.link), kept.call, kept.start)
        has_sent = True
        return app.tasks[link.plan.task].AsyncResult(kept.link.task_id)

    try:
        returned = overrides.call(task, arguments, overrides.options_for(link, stored), on_send)
        error: Exception | None = None if has_sent else overrides.not_sent(ticket.run, link, returned)
    except (StoreUnavailable, SoftTimeLimitExceeded):
        raise
    except Exception as raised:
        error = raised
    if error and has_sent:
        why = engine.codec.for_log(repr(error))
        log.warning("Run %r, link %r was sent, and then its apply_async raised %s", ticket.run, link.name, why)
    elif error:
        unsent.fail(engine, ticket.run, link, error, in_pool=True)


def delegation(
    app: App, engine: Engine, contexts: Contexts, message: OutboxMessage, ticket: Ticket
) -> tuple[Ticket, Options]:
    """Return the ticket and the options of the message that has a pool call `call_override`.

    It goes where the link before went, and has that link's headers: on stock Celery, that worker would make the call.
    """
    before = _task_before(engine, message.run_id, message.link)
    stored = LinkOptions.of(before, engine.codec)
    given = stored.given | stored.passed
    route = route_of(before.lane) if before.lane else {name: given[name] for name in ("queue",) if name in given}
    options = compat.route(app, route, before.plan.task, ((), {}), app.tasks.get(before.plan.task))
    ticket = replace(ticket, lane=lane_of(options))
    headers = contexts.for_message(contexts.decode(message.context), given.get("headers", {}), "other")
    return ticket, options | {"args": (ticket.encode(),), "headers": headers, "task_type": app.tasks.get(APPLY_ASYNC)}


def _task_before(engine: Engine, run_id: str, link: Link) -> Link:
    """Return the last task that a link comes after, or the link itself if it is a first one."""
    before = link
    while before.plan.after:
        [before] = engine.store.read(run_id, before.plan.after[-1:]).links
        if before.plan.kind != "join":
            return before
    return link

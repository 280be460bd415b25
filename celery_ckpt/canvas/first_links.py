"""Sends a run's first links through their tasks' own `apply_async`, under `ckpt_call_apply_async`."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timezone

from celery_ckpt.adapter import overrides
from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.adapter.overrides import Kept, Passed
from celery_ckpt.adapter.protocols import App
from celery_ckpt.engine.core import Engine, decode_arguments
from celery_ckpt.model.commands import Inputs, Submission
from celery_ckpt.model.graph import tasks_of
from celery_ckpt.model.records import Link
from celery_ckpt.ops.run import Run

# Stores a run and sends it. The named links fail, with these errors.
Store = Callable[[Submission, dict[str, Exception]], None]


def with_overrides(engine: Engine, submission: Submission) -> list[Link]:
    """Return the first links whose overrides are to be called."""
    return [link for link in submission.plan.links if not link.plan.after and overrides.is_due(link, engine.codec)]


def send(app: App, engine: Engine, submission: Submission, links: list[Link], run: Run, store: Store) -> object:
    """Call the links' overrides, and store the run if any first link is sent. Return what the sender is to get."""
    if sum(not link.plan.after for link in tasks_of(submission.plan.links)) == 1:
        # From inside the override, which may then use the result, or free its lock if the store is away.
        def store_run(kept: Kept) -> Run:
            store(_as_passed_on(engine, submission, [kept]), {})
            return run

        return _call(app, engine, submission, links[0], store_run)
    passed: dict[str, Kept] = {}
    endings: dict[str, object] = {}
    refused: dict[str, Exception] = {}
    is_late = False

    def hold(kept: Kept) -> object:
        nonlocal is_late
        if is_late:  # as on a commit. The others' overrides are called again, in a pool
            is_late = False
            store(_as_passed_on(engine, submission, [kept]), {})
        passed[kept.link.name] = kept
        return app.tasks[kept.link.plan.task].AsyncResult(kept.link.task_id)

    for link in links:
        try:
            endings[link.name] = _call(app, engine, submission, link, hold)
            error: Exception = overrides.not_sent(run.id, link, endings[link.name])
        except Exception as raised:
            error = raised
        if link.name not in passed:
            refused[link.name] = error
    if all(link.name in refused for link in tasks_of(submission.plan.links) if not link.plan.after):
        is_late = True
        if links[0].name not in endings:
            raise refused[links[0].name]
        return endings[links[0].name]
    store(_as_passed_on(engine, submission, list(passed.values())), refused)
    return run


def _call(app: App, engine: Engine, submission: Submission, link: Link, on_send: Callable[[Kept], object]) -> object:
    inputs, options = Inputs(submission.plan.calls[link.name], ()), LinkOptions.of(link, engine.codec)
    eta = link.plan.not_before and datetime.fromtimestamp(link.plan.not_before, timezone.utc)
    start = {name: value for name, value in (("countdown", link.plan.delay), ("eta", eta)) if value}

    def keep(passed: Passed) -> object:
        return on_send(overrides.keep(app, engine.codec, link, decode_arguments(engine.codec, inputs), 0, passed))

    arguments = decode_arguments(engine.codec, inputs)
    return overrides.call(app.tasks[link.plan.task], arguments, overrides.options_for(link, options) | start, keep)


def _as_passed_on(engine: Engine, submission: Submission, passed: list[Kept]) -> Submission:
    """Return the submission with these links. Their own calls stay, for a later send of the same id to compare."""
    links = {link.name: link for link in submission.plan.links}
    for kept in passed:
        # A rewind has the override called again, in a pool that only these options may lead to.
        planned = replace(LinkOptions.of(links[kept.link.name], engine.codec), passed=kept.options.given)
        plan = replace(
            kept.link.plan, options=planned.encode(engine.codec), delay=kept.start[0], not_before=kept.start[1]
        )
        links[kept.link.name] = replace(kept.link, plan=plan)
    first = submission.plan.links[0]
    return replace(
        submission,
        plan=replace(submission.plan, links=tuple(links.values())),
        root_id=links[first.name].task_id if submission.root_id == first.task_id else submission.root_id,
        changed_calls={kept.link.name: kept.call[1] for kept in passed if kept.call},
    )

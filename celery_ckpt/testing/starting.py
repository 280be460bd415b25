"""Commits the links before a given one by hand, so that a test starts in the middle."""

from collections.abc import Mapping
from typing import Any

from celery_ckpt.engine import outbox
from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import InvalidAction
from celery_ckpt.model import actions
from celery_ckpt.model.commands import Outcome
from celery_ckpt.model.records import Event
from celery_ckpt.payload.versions import result_metadata
from celery_ckpt.settings import TaskOptions


def _commit_links_before(app: Any, engine: Engine, run_id: str, name: str, results: Mapping[str, Any]) -> None:
    snapshot = engine.store.read(run_id)
    before = set(actions.find_link(snapshot, name).after)
    for link in reversed(snapshot.links):
        before |= set(link.after) if link.name in before else set()
    if stray := results.keys() - before:
        raise InvalidAction(f"`results` has {min(stray)!r}, which does not come before it.", run_id=run_id, link=name)
    for planned in (link for link in snapshot.links if link.name in before and link.kind != "join"):
        [link] = engine.store.read(run_id, [planned.name]).links
        ticket = outbox.ticket_for(engine, run_id, link, snapshot.now)
        attempt = Attempt.begin(engine, ticket, "test", "test", TaskOptions(), has_run=True)
        assert attempt is not None
        stored = None
        if link.name in results:
            serializer = getattr(app.tasks.get(link.task), "serializer", app.conf.task_serializer)
            metadata = result_metadata(engine.catalog, link.task, attempt.link, attempt.now())
            stored = engine.codec.encode(results[link.name], serializer, **metadata)[0]
        # With no result, a link that asks for it parks, and does not go on with a guess.
        outcome = Outcome(state="SUCCESS", event=Event("committed", "test"), result=stored)
        engine.store.finish(run_id, link.name, attempt.token, outcome, 0)

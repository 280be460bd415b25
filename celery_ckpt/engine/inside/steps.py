"""`step` and `result_of`: values that are computed once, and then read."""

from collections.abc import Callable
from typing import Any

from celery_ckpt.engine.core import decoded
from celery_ckpt.engine.inside.journal import Journal
from celery_ckpt.errors import UnreadableValue
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.names import is_name


def step(journal: Journal, name: str, call: Callable[[], Any], arguments: Any, ttl: float | None) -> Any:
    digest = journal.digest(name, arguments)
    with journal.entering(name, "step") as (stored, now):
        if stored and (stored.state, stored.digest) == ("done", digest) and (ttl is None or now < stored.at + ttl):
            return journal.decode(name, stored.data)
        value = call()
        journal.reach("after_work", name)
        journal.refuse_uncommitted(name)
        data, value = journal.encode(name, value)
        done = Boundary(link=journal.link, name=name, kind="step", state="done", digest=digest, data=data)
        # One that runs on every attempt is no progress, or a link could crash after it for ever.
        journal.write(done, advances=stored is None)
        return value


def result_of(journal: Journal, name: str) -> Any:
    store, run_id = journal.engine.store, journal.attempt.run_id
    if not is_name(name) or not journal.answered(lambda: store.precedes(run_id, name, journal.attempt.link)):
        raise journal.misuse(f"No link named {name!r} comes before this one. status() lists the run's links.")
    try:
        return decoded(journal.engine.codec, journal.answered(lambda: store.result(run_id, name)))
    except UnreadableValue as error:
        journal.park("unreadable", f"The result of {name!r} cannot be read: {error} Then resume the run.")

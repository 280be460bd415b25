"""Runs `step` and `result_of`, which give values that are computed once and then read."""

from collections.abc import Callable
from typing import Any

from celery_ckpt.boundaries.journal import Journal
from celery_ckpt.engine import freshness
from celery_ckpt.engine.core import decode_result
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.names import is_name
from celery_ckpt.payload.versions import Schema


def run_step(
    journal: Journal, name: str, call: Callable[[], Any], arguments: Any, ttl: float | None, schema: Schema
) -> Any:
    """Return a step's stored value if it is still valid. Otherwise call its function, and store the value."""
    digest = journal.digest(name, arguments)
    with journal.boundary(name, "step") as (stored, now):
        if stored and (stored.state, stored.digest) == ("done", digest) and (ttl is None or now < stored.at + ttl):
            value = journal.decode(name, stored.data)
            with journal.parking_if_unreadable(name):
                return schema.upgrade(value, stored.data or b"", name)
        if stored and stored.state == "done":
            journal.fault_point("before_renewal", name)
        value = call()
        journal.fault_point("after_work", name)
        journal.refuse_uncommitted(name)
        data, value = journal.encode(name, value, version=schema.version)
        done = Boundary(link=journal.link, name=name, kind="step", state="done", digest=digest, data=data)
        # One that runs on every attempt is no progress, or a link could crash after it for ever.
        journal.write(done, is_progress=stored is None)
        return value


def result_of(journal: Journal, name: str) -> Any:
    """Return the result of a link that comes before this one."""
    store, run_id = journal.engine.store, journal.attempt.run_id
    if not is_name(name) or not journal.retrying(lambda: store.precedes(run_id, name, journal.attempt.link)):
        raise journal.usage_error(f"No link named {name!r} comes before this one. status() lists the run's links.")
    result = journal.retrying(lambda: store.result(run_id, name))
    if result == b"" and any(
        link.result.dropped for link in journal.retrying(lambda: store.read(run_id, [name])).links
    ):
        journal.park(
            "unreadable", f"The result of {name!r} was dropped by ckpt_keep_result. Keep it, and rewind to it."
        )
    with journal.parking_if_unreadable(name):
        value = journal.retrying(lambda: decode_result(journal.engine.codec, result))
    if renewal := freshness.expiry_outcome(journal.attempt, result):
        journal.end(renewal)
    return value

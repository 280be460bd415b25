"""Finds in a run's history the failures, or the cancel, that a notice is about."""

from typing import NamedTuple

from celery_ckpt.model.records import Event, Notice
from celery_ckpt.store.store import Store


class _Failures(NamedTuple):
    news: list[Event]
    told: list[Event]  # failures that still stand, and whose shared errbacks have fired since the last resume


def _find_failures(store: Store, run_id: str, notice: Notice) -> _Failures:
    if notice.kind == "errbacks":
        return _Failures(store.history(run_id, range(notice.revision, notice.revision + 1)), [])
    events = store.history(run_id, range(1, notice.revision + 1))
    if notice.kind == "stop":
        return _Failures([event for event in events if event.state == "FAILURE" or event.action == "cancel"][-1:], [])
    failed = {link.name for link in store.read(run_id).links if link.state == "FAILURE"}
    latest: dict[str | None, tuple[int, Event]] = {}
    resumed = 0
    for revision, event in enumerate(events, 1):
        resumed = revision if event.action == "resume" else resumed
        if event.action in ("rewind", "resume"):
            latest = {name: earlier for name, earlier in latest.items() if name in failed}
        latest[event.link] = (revision, event)
    # Format 1 gave no revision.
    told_up_to, standing = int(notice.subject or 0), [one for one in latest.values() if one[1].state == "FAILURE"]
    return _Failures(
        [event for revision, event in standing if revision > told_up_to],
        [event for revision, event in standing if resumed < revision <= told_up_to],
    )

"""Groups failed links by their causes."""

from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.protocols import App
from celery_ckpt.ops.causes import UNRESOLVED, FailedLink, failed_links
from celery_ckpt.ops.queries import Filter, each_run
from celery_ckpt.ops.status import time_of


@dataclass(frozen=True)
class Sample:
    """One failure, as it was raised."""

    run: str
    link: str
    error: str


@dataclass(frozen=True, kw_only=True)
class FailureGroup:
    """The failures with one cause. `cause` is its id, which `Filter.error` takes."""

    cause: str
    task: str
    link: str
    exception: str
    message: str
    runs: int
    links: int
    first_at: datetime
    last_at: datetime
    sample: Sample  # the last


def failures(app: App, wanted: Filter) -> list[FailureGroup]:
    """Group the failed links of the runs that match, the commonest cause first."""
    engine, states = engine_of(app), wanted.states or UNRESOLVED
    found = [one for one in failed_links(engine, states)[0] if not wanted.error or one.matches(wanted.error)]
    if found and (others := replace(wanted, states=states, error=None)) != Filter(states=states):
        ids = {run.id for run in each_run(engine, others)}
        found = [one for one in found if one.run in ids]
    return _grouped(found)


def latest_failures(app: App, limit: int) -> tuple[list[FailureGroup], bool]:
    """Group so many of the latest failed links, and return whether there may be more."""
    found, is_cut = failed_links(engine_of(app), UNRESOLVED, limit)
    return _grouped(found), is_cut


def _grouped(found: list[FailedLink]) -> list[FailureGroup]:
    by_cause = defaultdict(list)
    for one in found:
        by_cause[one.cause.id].append(one)
    return sorted(map(_group_of, by_cause.values()), key=lambda group: (-group.links, group.cause))


def _group_of(alike: list[FailedLink]) -> FailureGroup:
    last = max(alike, key=lambda one: one.at)
    return FailureGroup(
        cause=last.cause.id,
        task=last.cause.task,
        link=last.cause.link,
        exception=last.cause.exception,
        message=last.cause.message,
        runs=len({one.run for one in alike}),
        links=len(alike),
        first_at=time_of(min(one.at for one in alike)),
        last_at=time_of(last.at),
        sample=Sample(last.run, last.link, last.error),
    )

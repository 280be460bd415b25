"""Lists the limits, groups and exclusive texts that are in use, with who holds each and how many wait."""

from dataclasses import dataclass

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.protocols import App


@dataclass(frozen=True)
class Holding:
    """A run that holds a slot. `link` is the limited link, or the last link of the member that has a place."""

    run: str
    link: str | None


@dataclass(frozen=True)
class LimitStatus:
    """One limit, group or exclusive text. `waiting` may count some that have been cancelled or rewound since."""

    kind: str
    label: str
    holders: list[Holding]
    waiting: int


def list_limits(app: App, limit: int) -> list[LimitStatus]:
    """Return up to `limit` of those that are held or waited for, with the longest lines first."""
    backend, found = engine_of(app).store.backend, []
    for key, _ in backend.next_semaphores(limit):
        semaphore, _ = backend.read_semaphore(key)
        holders = [Holding(holder.entry.run, holder.entry.link or None) for holder in semaphore.holders]
        if semaphore.rule and ((waiting := backend.count_waiters(key)) or holders):
            found.append(LimitStatus(semaphore.rule.kind, semaphore.rule.label, holders, waiting))
    return sorted(found, key=lambda one: (-one.waiting, one.label))

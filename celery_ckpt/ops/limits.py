"""Lists the limits, groups and exclusive texts that are in use, with who holds each and how many wait."""

from dataclasses import dataclass

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.protocols import App

_NEXT, _SEARCHED = 10, 10_000


@dataclass(frozen=True)
class Holding:
    """A run that holds a slot or waits for one. `link` is the limited link, or a member's last."""

    run: str
    link: str | None


@dataclass(frozen=True)
class LimitStatus:
    """One limit, group or exclusive text. `waiting` may count some that have been cancelled or rewound since."""

    kind: str
    label: str
    holders: list[Holding]
    waiting: int
    next: list[Holding]  # the first in line


def list_limits(app: App, limit: int, label: str | None = None) -> list[LimitStatus]:
    """Return up to `limit` of those that are held or waited for, with the longest lines first. `label` picks one."""
    backend, found = engine_of(app).store.backend, []
    for key, _ in backend.next_semaphores(limit if label is None else _SEARCHED):
        semaphore, _ = backend.read_semaphore(key)
        if semaphore.rule is None or label not in (None, semaphore.rule.label):
            continue
        holders = [Holding(holder.entry.run, holder.entry.link or None) for holder in semaphore.holders]
        if (waiting := backend.count_waiters(key)) or holders:
            first = [Holding(entry.run, entry.link or None) for entry, _ in semaphore.first_waiters(_NEXT)]
            found.append(LimitStatus(semaphore.rule.kind, semaphore.rule.label, holders, waiting, first))
    return sorted(found, key=lambda one: (-one.waiting, one.label))

"""A run's links under a new plan."""

from collections.abc import Mapping, Sequence
from typing import Any

from celery_ckpt.model.copying import replace
from celery_ckpt.model.records import PLAN_FIELDS, Link
from celery_ckpt.model.requests import Plan


def has_started(link: Link) -> bool:
    """Since the last rewind, if there was one."""
    sent_plain = link.state == "QUEUED" and link.kind != "checkpointed" and link.sends > 0
    return link.kind != "join" and (link.started_at is not None or link.committed or sent_plain or bool(link.doubt))


def predecessors(link: Link, links: Mapping[str, Link]) -> list[Any]:
    """With each group as the list of its members, because the numbers in joins' names can shift."""
    return [predecessors(links[name], links) if links[name].kind == "join" else name for name in link.after]


def merge_plan(old: Sequence[Link], plan: Plan) -> list[Link]:
    """Links that have started keep their progress. The others are PENDING, for the caller to release."""
    before = {link.name: link for link in old}
    links = {new.name: _keep_progress(before.get(new.name), new) for new in plan.links}
    links |= {link.name: link for link in old if link.parent is not None}
    for link in list(links.values()):
        if link.replaced_by:
            links[link.replaced_by] = replace(links[link.replaced_by], successors=links[link.name].successors)

    def is_done(name: str) -> bool:
        while replacement := links[name].replaced_by:
            name = replacement
        return links[name].committed

    return [
        replace(link, blockers=sum(not is_done(name) for name in link.after))
        if link.state == "PENDING" and link.parent is None
        else link
        for link in links.values()
    ]


def _keep_progress(old: Link | None, new: Link) -> Link:
    if old is None:
        return new
    if has_started(old) or (old.kind, old.after) == ("join", new.after):
        return replace(old, **{name: getattr(new, name) for name in PLAN_FIELDS})
    # Its epoch goes on, so that a message from the old plan cannot claim it.
    return replace(new, epoch=old.epoch, attempts=old.attempts, spent=old.is_spent, begun=old.begun, extra=old.extra)

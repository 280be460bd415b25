"""Ends one member of a tolerant group, and lets its run go on.

The member's links after the one that ended it are bypassed. They stay PENDING and count for nothing, and the store
passes through each as it does through a join. So what follows the member still waits for its other branches.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.records import Link, Membership, RunRecord, ValueKey
from celery_ckpt.model.writes import RunWrite

# The detail of the event of a failure that was tolerated.
TOLERATED = "tolerated"


def may_have_done_work(writes: Iterable[Boundary]) -> bool:
    """Return whether a link with these effects, blocks and sends must not be tolerated."""
    return any(one.state in ("done", "open") or (one.kind == "atomic" and one.state != "forgotten") for one in writes)


def has_room(run: RunRecord, member: Membership, rest: Sequence[Link]) -> bool:
    """Return whether a group tolerates this member's failure. One that has failed before is not counted again."""
    if member.tolerate is None or _has_ended(member, rest):
        return True
    return (run.tolerated_in or {}).get(member.group, 0) < member.tolerate


def with_member_ended(
    write: RunWrite, run: RunRecord, member: Membership, rest: Sequence[Link], value: bytes
) -> RunWrite:
    """Extend the write that ends an attempt: bypass the `rest` of its member, which gives `value` as its result."""
    [(before, after)] = write.moves
    assert after
    assert write.event
    ended, fresh = replace(after, ended_member=member.id), [link for link in rest if link.ended_member is None]
    values: dict[ValueKey, bytes | None] = {(link.name, "result"): value for link in (ended, *fresh)}
    counts = Counter(run.tolerated_in or {})
    if ended.is_tolerated and member.tolerate is not None and not _has_ended(member, rest):
        counts[member.group] += 1
    return replace(
        write,
        event=replace(write.event, detail=TOLERATED if ended.is_tolerated else None),
        # Members end one at a time, so that the count holds.
        expect=write.expect | {"plan_version": run.plan_version},
        fields=write.fields | {"plan_version": run.plan_version + 1, "tolerated_in": dict(counts) or None},
        moves=((before, ended), *((link, replace(link, ended_member=member.id)) for link in fresh)),
        values={**write.values, **values},
        releases=(ended.name,),
    )


def count_tolerated(links: Iterable[Link]) -> dict[str, int] | None:
    """Return a run's `tolerated_in`, from its links."""
    members = {one for link in links if link.is_tolerated for one in link.plan.groups if one.id == link.ended_member}
    return dict(Counter(one.group for one in members if one.tolerate is not None)) or None


def _has_ended(member: Membership, rest: Sequence[Link]) -> bool:
    return any(link.ended_member == member.id for link in rest)

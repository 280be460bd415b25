"""Lists the old and new members that a person compares when a replacement's members park as unmatched."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from celery_ckpt.engine.core import Engine
from celery_ckpt.engine.members import call_text, read_members
from celery_ckpt.model.members import Member, as_member
from celery_ckpt.model.records import Snapshot

_MAX_CALL = 64 * 1024


@dataclass(frozen=True)
class MemberCall:
    """A member's name, and its task and arguments as text."""

    name: str
    call: str


@dataclass(frozen=True)
class Unmatched:
    """The members of one link's replacements that have no match."""

    link: str  # whose replacement they are in
    attempt: int
    gone: list[MemberCall]  # spent members of its earlier replacements that have no match
    new: list[MemberCall]  # members that park until a person says that they are new


def unmatched_in(engine: Engine, snapshot: Snapshot) -> list[Unmatched]:
    """Return the two lists for each link of a run that has unmatched members."""
    held, links = defaultdict(list), {link.name: link for link in snapshot.links}
    for link in snapshot.links:
        if link.unmatched and link.plan.parent and not link.committed:
            held[link.plan.parent].append(link)
    return [
        Unmatched(
            parent,
            links[parent].attempts,
            _calls(engine, snapshot.run.id, [one for one in members.values() if one.spent and one.name not in links]),
            _calls(engine, snapshot.run.id, [*map(as_member, held[parent])]),
        )
        for parent, members in (read_members(engine, snapshot.run.id, held) if held else {}).items()
    ]


def _calls(engine: Engine, run_id: str, members: Sequence[Member]) -> list[MemberCall]:
    calls = engine.store.small_values(run_id, [(one.name, "call") for one in members], _MAX_CALL)
    return [MemberCall(one.name, call_text(engine.codec, one.task, calls.get((one.name, "call")))) for one in members]

"""Lists the old and new members that a person compares when a replacement's members park as unmatched."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from celery_ckpt.engine.core import Engine
from celery_ckpt.engine.members import call_text, read_members
from celery_ckpt.model.members import Member, as_member
from celery_ckpt.model.records import Snapshot
from celery_ckpt.payload.codec import Codec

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


def unmatched_in(engine: Engine, snapshot: Snapshot, codec: Codec) -> list[Unmatched]:
    """Return the two lists for each link of a run that has unmatched members. `codec` reads their arguments."""
    held, links = defaultdict(list), {link.name: link for link in snapshot.links}
    for link in snapshot.links:
        if link.unmatched and link.plan.parent and not link.committed:
            held[link.plan.parent].append(link)
    calls = partial(_calls, engine, codec, snapshot.run.id)
    return [
        Unmatched(
            parent,
            links[parent].attempts,
            calls([one for one in members.values() if one.spent and one.name not in links]),
            calls([*map(as_member, held[parent])]),
        )
        for parent, members in (read_members(engine, snapshot.run.id, held) if held else {}).items()
    ]


def _calls(engine: Engine, codec: Codec, run_id: str, members: Sequence[Member]) -> list[MemberCall]:
    calls = engine.store.small_values(run_id, [(one.name, "call") for one in members], _MAX_CALL)
    return [MemberCall(one.name, call_text(codec, one.task, calls.get((one.name, "call")))) for one in members]

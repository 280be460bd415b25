"""Reads and writes the list of a link's members, and describes them by their arguments."""

import hashlib
import pickle
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import replace

from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import UnreadableValue, UnstorableValue
from celery_ckpt.model.formats import StoredForm, gather_unknown, spread_unknown
from celery_ckpt.model.members import Member, Members
from celery_ckpt.payload.codec import RECORDS, Codec
from celery_ckpt.payload.digest import digest
from celery_ckpt.settings import MAX_VALUE

_FORM = StoredForm(
    Member,
    name="name",
    task="task",
    after="after",
    options="options",
    identity="identity",
    lineage="lineage",
    attempts="attempts",
    epoch="epoch",
    spent="spent",
    done="done",
    unmatched="unmatched",
    by_hand="by_hand",
    suspect="suspect",
    resolved="resolved",
    begun="begun",
    child="child",
    undo_options="undo_options",
    since="since",
    last="last",
    extra="extra",
)
# It holds names, counts, digests and options as they were stored, so a rewind needs no key.
_LISTS = replace(RECORDS, max_size=MAX_VALUE)
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60
_short.maxdict = _short.maxlist = 8


def read_members(engine: Engine, run_id: str, parents: Collection[str]) -> dict[str, Members]:
    """Return each link's members. Those that no rewind has touched have none."""
    stored = engine.store.values(run_id, "members", parents)
    return {parent: load_members(stored[parent]) if parent in stored else {} for parent in parents}


def load_members(stored: bytes) -> Members:
    """Decode a stored list of members."""
    members = (_FORM.load(gather_unknown(fields, _FORM.names)) for fields in _LISTS.decode(stored))
    return {member.name: member for member in members}


def dump_members(members: Members) -> bytes:
    """Encode a list of members."""
    listed = [
        {name: value for name, value in _FORM.dump(one).items() if value or name == "task"} for one in members.values()
    ]
    return _LISTS.encode(list(map(spread_unknown, listed)), "json")[0]


def digests_of(codec: Codec, calls: Mapping[str, bytes]) -> dict[str, str]:
    """Return the digest of each link's decoded arguments."""
    return {name: _digest(codec.decode(call)) for name, call in calls.items()}


def _digest(arguments: object) -> str:
    try:
        return digest(arguments)
    except UnstorableValue:  # objects that only the task's serializer knows. If equal ones differ here, a link parks
        return hashlib.sha256(pickle.dumps(arguments, 5)).hexdigest()


def call_text(codec: Codec, task: str, call: bytes | None) -> str:
    """Write a member as a short call, such as `pay('B', amount=3)`."""
    try:
        args, kwargs = codec.for_display.decode(call or b"")
    except UnreadableValue:
        return f"{task or 'a task'}(not known here)"
    listed = [*map(_short.repr, args), *(f"{name}={_short.repr(value)}" for name, value in kwargs.items())]
    return f"{task}({', '.join(listed)[:300]})"

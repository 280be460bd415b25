"""Runs the guarded operations on Redis, each as one Lua script."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from celery_ckpt.errors import RunDamaged, UnknownRun
from celery_ckpt.model import formats
from celery_ckpt.model.commands import (
    BoundaryRead,
    BoundaryWrite,
    Change,
    Claim,
    Claimed,
    Inputs,
    OutboxMessage,
    Result,
)
from celery_ckpt.model.damage import damage_error
from celery_ckpt.model.formats import LINK, Row, spread_unknown
from celery_ckpt.model.records import RunRecord
from celery_ckpt.model.writes import RunWrite
from celery_ckpt.store import requests
from celery_ckpt.store.backend import Late, check_usable, saved_boundary
from celery_ckpt.store.redis import layout
from celery_ckpt.store.redis.clients import Reply
from celery_ckpt.store.redis.layout import Keys
from celery_ckpt.store.redis.server import Server

_GUARDED = ("state", "epoch", "dropped", "attempts", "writes", "task_id", "token", "spent")


class Scripts:
    """The guarded operations on Redis."""

    def __init__(self, server: Server, keys: Keys, missing: Callable[[str], UnknownRun]) -> None:
        """Prepare for a namespace's keys. `missing` gives the error for a run that is not there."""
        self._server = server
        self._keys = keys
        self._missing = missing

    def claim(self, claim: Claim) -> Claimed | Late | None:
        """Start an attempt."""
        _, reply = self._run("claim", requests.of_claim(claim))
        return "late" if isinstance(reply, bytes) else _claimed(claim.ticket.run, reply) if reply else None

    def save_boundary(self, run_id: str, write: BoundaryWrite) -> BoundaryRead | None:
        """Store a running attempt's write."""
        request = requests.of_boundary(run_id, write)
        request["boundary"] = request["boundary"] and spread_unknown(request["boundary"])
        data = write.boundary.data if write.boundary else None
        now, reply = self._run("save_boundary", request, () if data is None else [data])
        if reply is None:
            return None
        halted, is_saved, mark = reply
        return BoundaryRead(bool(halted), now, layout.load_mark(mark), saved_boundary(write, now) if is_saved else {})

    def change_run(self, write: RunWrite) -> Change | None:
        """Apply a write."""
        fields = _opaque_fields(write)
        puts = {name: data for name, data in fields.items() if data is not None}
        request = requests.of_write(write, layout.state_of) | {
            "new": write.new and layout.dump_run(write.new).decode(),
            "defaults": {name: LINK.defaults[name] for name in _GUARDED},
            "added": [
                (
                    link.name,
                    layout.dump_plan(link),
                    None if link.name in write.kept else layout.dump_state(link).decode(),
                )
                for link in write.added
            ],
            "puts": list(puts),
            "drops": [] if write.new else [name for name in fields if name not in puts],
            "frees_room": write.frees_room,
        }
        if write.signal:
            record = {name: value for name, value in layout.boundary_of(write.signal).items() if name != "at"}
            request |= {"signal_field": layout.boundary_field(write.signal.key), "signal_text": json.dumps(record)}
        now, reply = self._run("change_run", request, list(puts.values()))
        if reply is None:
            return None
        record, known, due, claimed = reply
        run = _record(write.run_id, record, pruned=bool(write.new or "pruned" in write.expect))
        messages = []
        for link, inputs, parent_id in due:
            with suppress(RunDamaged):  # the write is stored all the same, and a sweeper reports the link
                parent = None if parent_id is None else parent_id.decode()
                messages.append(OutboxMessage.of(run, layout.load_link(run.id, *link)[1], _inputs(inputs), parent, now))
        event = write.event and replace(write.event, at=now)
        return Change(run, tuple(messages), run.notices[known:], event, claimed and _claimed(run.id, claimed))

    def _run(self, script: str, request: Row, values: Sequence[bytes] = ()) -> tuple[float, Reply | None]:
        run_id, arguments = request["run"], [self._keys.prefix.encode(), layout.dump(request), *values]
        now, reply, *refusal = self._server.run(script, [self._keys.run(run_id)], arguments)
        if reply is None and not request.get("new"):
            if refusal[0] is None:
                raise self._missing(run_id)
            check_usable(layout.load_run(run_id, refusal[0]), write=True, pruned="pruned" in request.get("expect", ()))
        if refusal[1:]:
            raise damage_error(run_id, refusal[1].decode(errors="replace"))
        return float(now), reply


def _opaque_fields(write: RunWrite) -> dict[str, bytes | None]:
    """Return the fields of the run's hash that the script stores or drops without looking inside."""
    fields = {layout.value_field(key): data for key, data in write.values.items()}
    for key, boundary in write.boundaries.items():
        fields[layout.boundary_field(key)] = layout.dump(layout.boundary_of(boundary)) if boundary else None
        fields[layout.boundary_data_field(key)] = boundary.data if boundary else None
    if write.signal:
        fields[layout.boundary_data_field(write.signal.key)] = write.signal.data
    history = enumerate(write.history, 1)
    return fields | {layout.event_field(at): layout.dump(formats.EVENT.dump(event)) for at, event in history}


def _record(run_id: str, stored: bytes, *, pruned: bool = False) -> RunRecord:
    run = layout.load_run(run_id, stored)
    check_usable(run, write=False, pruned=pruned)
    return run


def _claimed(run_id: str, reply: Reply) -> Claimed:
    record, link, inputs, mark, is_repeat, following = reply
    next_link = (layout.load_link(run_id, *following[:3])[1], following[3]) if following and following[3] else None
    mine = layout.load_link(run_id, *link)[1]
    return Claimed(_record(run_id, record), mine, _inputs(inputs), layout.load_mark(mark), bool(is_repeat), next_link)


def _inputs(found: Reply | None) -> Inputs | None:
    return None if found is None else Inputs(found[0], tuple(map(_result, found[1:])))


def _result(found: bytes | Reply) -> Result:
    return found if isinstance(found, bytes) else tuple(map(_result, found))

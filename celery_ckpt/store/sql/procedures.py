"""Runs the guarded operations on PostgreSQL, each as one call of the procedure in `procedures.sql`."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from typing import Any

import sqlalchemy as sa
from pydantic_core import from_json
from typing_extensions import override

from celery_ckpt.errors import RunDamaged, StoreRefused, UnknownRun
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
from celery_ckpt.model.formats import (
    BOUNDARY,
    EVENT,
    LINK,
    LINK_PLAN,
    LINK_STATE,
    RESTORE_MARK,
    Row,
    differences,
    state_row,
)
from celery_ckpt.model.records import Link, RestoreMark, RunRecord
from celery_ckpt.model.transitions import COUNTS
from celery_ckpt.model.writes import RunWrite
from celery_ckpt.store import requests
from celery_ckpt.store.backend import Late, check_usable, saved_boundary, unknown_run
from celery_ckpt.store.sql import rows, tables
from celery_ckpt.store.sql.dialects.base import RolledBack
from celery_ckpt.store.sql.dialects.postgres import Postgres
from celery_ckpt.store.sql.operations import Operations, VersionedChange
from celery_ckpt.store.sql.view import SqlRunView

# A part of a reply, as the JSON parser gives it.
Json = Any

# Exact JSON whatever the server's defaults, and plans that keep to the indexes however small the tables were.
_SETTINGS = {
    "bytea_output": "hex",
    "extra_float_digits": "1",
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "jit": "off",
}
# What the procedures may change by themselves: of a link that they release or wake, and of a run besides its counts.
_READINESS = (
    *("state", "blockers", "epoch", "awaits", "needs", "asked_at", "parked_by", "error", "queued_at", "due_at"),
    *("sends", "send_failures", "send_at", "sent_at", "resend_at"),
)
_PROGRESS = (
    *("state", "revision", "state_revision", "updated_at", "size", "fused", "told", "trusted_since", "continuations"),
    *("notices", "notice_at", "listing", "shelf", "shelved_at", "changed_minute"),
)
# No operation holds a lock for long, so one who may not wait for ever gives up sooner than elsewhere.
_LOCK_WAIT = 0.5
_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, default=lambda data: f"\\x{data.hex()}").encode


def definitions(prefix: str) -> list[str]:
    """Return the statements that create the procedure and its functions. `prefix` goes before each name."""
    run = [column.name for column in tables.runs.c if column.name not in ("pk", "version", "namespace")]
    boundary = [name for name in BOUNDARY.names if name not in ("data", "at")]
    event = [*(name for name in EVENT.names if name != "at"), "token"]
    counts = rows.TALLY | {name: name for name in COUNTS}
    progress = (*counts.values(), *_PROGRESS)
    adding = {
        name: f"run.{column} := run.{column} + coalesce((counts -> '{name}')::int, 0);"
        for name, column in counts.items()
    }
    lists = {
        "link state": _each('"{0}" = link."{0}"', (name for name in LINK_STATE if name != "blockers")),
        "link readiness": _each('"{0}" = link."{0}"', _READINESS),
        "link columns": _each('"{0}"', LINK.names),
        "added columns": _each('l."{0}"', LINK.names),
        "new plan": _each('"{0}" = excluded."{0}"', LINK_PLAN.names),
        "run progress": _each('"{0}" = run."{0}"', progress),
        "run fields": _each('"{0}" = run."{0}"', (n for n in run if n not in (*progress, "id", "context", "tags"))),
        "run columns": _each('"{0}"', run),
        "new columns": _each('run."{0}"', run),
        "boundary columns": _each('"{0}"', boundary),
        "boundary values": _each('boundary."{0}"', boundary),
        "boundary fields": _each('"{0}" = link."{0}"', requests.BOUNDARY_FIELDS),
        "event columns": _each('"{0}"', event),
        "event values": _each('event."{0}"', event),
        # Unlike =, the second keeps the planner from reading a namespace by another index while it believes that empty.
        "named run": "r.id = request ->> 'run' AND r.namespace IS NOT DISTINCT FROM request ->> 'namespace'",
        "ticket fits": "(l.state, l.epoch, l.task_id) = ('QUEUED', (ticket ->> 'epoch')::numeric, ticket->>'task_id')",
        "usual counts": " ".join(adding.pop(name) for name in ("STARTED", "SUCCESS")),
        "other counts": " ".join(adding.values()),
        "local settings": " || ".join(f"set_config('{name}', '{value}', true)" for name, value in _SETTINGS.items()),
    }
    text = files(__package__).joinpath("procedures.sql").read_text()
    text = re.sub(r"\{([a-z]+ [a-z]+)\}", lambda found: lists[found[1]], text)
    text = re.sub(r"\bckpt_", lambda found: prefix + found[0], text)
    return re.findall(r"^CREATE .*?^END \$\$", text, re.MULTILINE | re.DOTALL)


def _each(template: str, names: Iterable[str]) -> str:
    return ", ".join(map(template.format, names))


class Procedures(Operations):
    """The guarded operations on PostgreSQL."""

    def __init__(self, database: Postgres, namespace: str) -> None:
        self._database = database
        self._namespace = namespace
        self._statement = f"CALL {database.prefix}ckpt_call(%s, CAST(%s AS jsonb), CAST(%s AS bytea), NULL, NULL)"

    @override
    def claim(self, claim: Claim) -> Claimed | Late | None:
        reply, inputs = self._on_run("claim", requests.of_claim(claim))
        return None if reply is None else "late" if reply == "late" else _claimed(reply, inputs)

    @override
    def save_boundary(self, run_id: str, write: BoundaryWrite) -> BoundaryRead | None:
        data = write.boundary.data if write.boundary else None
        reply, _ = self._on_run("save boundary", requests.of_boundary(run_id, write), data)
        if reply is None:
            return None
        now, halted, is_saved, mark = reply
        return BoundaryRead(halted, float(now), _mark(mark), saved_boundary(write, float(now)) if is_saved else {})

    @override
    def change_run(self, write: RunWrite) -> Change | None:
        data = _Slices()
        boundaries: list[Row] = [
            BOUNDARY.dump(one) if one else {"link": k[0], "name": k[1]} for k, one in write.boundaries.items()
        ]
        boundaries += [BOUNDARY.dump(write.signal) | {"at": None}] if write.signal else []
        request = requests.of_write(write, _state_of) | {
            "new": write.new and _without_nulls(rows.run_row(write.new)),
            "defaults": _without_nulls(LINK.defaults) if write.added else None,
            "added": [_new_link(link, position) for position, link in enumerate(write.added)],
            "values": [(*key, *data.add(value)) for key, value in write.values.items()],
            "boundaries": [row | {"data": None, "slice": data.add(row.get("data"))} for row in boundaries],
            "history": [EVENT.dump(event) for event in write.history],
        }
        # Any other write comes after a read, which has replaced a connection that was cut while idle.
        is_repeatable = bool(write.new or write.ending)
        reply, inputs = self._on_run("change run", request, data.joined(), is_repeatable=is_repeatable)
        if reply is None:
            return None
        now, record, known, due, claimed = reply
        run, now = _run(record), float(now)
        check_usable(run, write=False, pruned=bool(write.new or "pruned" in write.expect))
        messages = []
        for link, small, parent_id in due:
            with suppress(RunDamaged):  # the write is stored all the same, and a sweeper reports the link
                messages.append(OutboxMessage.of(run, _link(run.id, link), _inputs(small), parent_id, now))
        event = write.event and replace(write.event, at=now)
        return Change(run, tuple(messages), run.notices[known:], event, claimed and _claimed(claimed, inputs))

    @override
    def save_unchanged(self, changes: Sequence[VersionedChange]) -> list[int]:
        return list(self._call("update links", {"links": changes})[0])

    def _on_run(
        self, operation: str, request: Row, data: bytes | None = None, *, is_repeatable: bool = True
    ) -> Sequence[Json]:
        """Return an operation's reply and its detail. The reply to a refusal is None."""
        answer = None
        try:
            with suppress(*[RolledBack] * is_repeatable):
                answer = self._call(operation, request, data)
            reply, detail = answer or self._call(operation, request, data)
        except StoreRefused:
            self._raise_if_damaged(request)
            raise
        if reply is None and detail:
            check_usable(_run(detail), write=True, pruned="pruned" in request.get("expect", ()))
        elif reply is None and not request.get("new"):
            raise unknown_run(request["run"], self._database.label, self._namespace)
        return reply, detail

    def _raise_if_damaged(self, request: Row) -> None:
        """Name the cause if a call has failed on a record that cannot be read."""
        names = [name for name, _ in request.get("guards", ())] or [request.get("link", "")]
        with suppress(UnknownRun), self._database.transaction("read") as connection:
            SqlRunView(self._database, connection, self._namespace, request["run"], False).links(names)

    def _call(self, operation: str, request: Row, data: bytes | None = None) -> Sequence[Json]:
        wait = self._database.claim_wait if operation == "claim" else min(self._database.lock_timeout, _LOCK_WAIT)
        given = {name: value for name, value in request.items() if value or value == 0}
        text = _encode(given | {"namespace": self._namespace, "lock_ms": round(wait * 1000)})
        return [part and from_json(part) for part in self._database.call(self._statement, (operation, text, data))]


class _Slices:
    """The values of one write, which go to the server joined. The request says where each is."""

    def __init__(self) -> None:
        self._values: list[bytes] = []
        self._size = 0

    def add(self, value: bytes | None) -> tuple[int, ...]:
        """Add a value, and return the arguments with which `substr` finds it."""
        if value is None:
            return ()
        self._values.append(value)
        self._size += len(value)
        return self._size - len(value) + 1, len(value)

    def joined(self) -> bytes:
        return b"".join(self._values)


def _without_nulls(row: Row) -> Row:
    return {name: value for name, value in row.items() if value is not None}


def _state_of(link: Link) -> Row:
    return _without_nulls(state_row(link))


def _new_link(link: Link, position: int) -> Row:
    return differences(LINK.defaults | {"name": None}, LINK.dump(link)) | {"position": position}


def _converters(table: sa.Table) -> list[tuple[str, Callable[[Json], object]]]:
    """Return how to convert each column that JSON changes: it writes bytes as text, and a whole float as an integer."""
    kinds = {sa.LargeBinary: lambda text: bytes.fromhex(text[2:]), sa.Double: float}
    return [(column.name, kinds[kind]) for column in table.c for kind in kinds if isinstance(column.type, kind)]


_CONVERTERS = {table: _converters(table) for table in (tables.runs, tables.links)}


def _typed(table: sa.Table, row: Row) -> Row:
    for name, convert in _CONVERTERS[table]:
        if row[name] is not None:
            row[name] = convert(row[name])
    return row


def _run(row: Row) -> RunRecord:
    return rows.run_of(_typed(tables.runs, row))


def _link(run_id: str, row: Row) -> Link:
    return rows.link_of(run_id, _typed(tables.links, row))


def _mark(row: Row | None) -> RestoreMark:
    return RESTORE_MARK.load(row) if row else RestoreMark()


def _claimed(reply: Json, inputs: Json) -> Claimed:
    record, link, is_repeat, following, mark = reply
    run = _run(record)
    check_usable(run, write=True, pruned=False)
    next_link = following and (_link(run.id, following[0]), base64.b64decode(following[1]))
    return Claimed(run, _link(run.id, link), _inputs(inputs), _mark(mark), is_repeat, next_link)


def _inputs(found: Json) -> Inputs | None:
    return None if found is None else Inputs(base64.b64decode(found[0]), tuple(map(_result, found[1:])))


def _result(found: Json) -> Result:
    return base64.b64decode(found) if isinstance(found, str) else tuple(map(_result, found))

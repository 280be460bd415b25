"""Runs the guarded operations on PostgreSQL, each as one call of the procedure in `procedures.sql`."""

import base64
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from typing import Any

import sqlalchemy as sa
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
from celery_ckpt.model.records import Link, RunRecord
from celery_ckpt.model.transitions import COUNTS
from celery_ckpt.model.writes import RunWrite
from celery_ckpt.store import requests
from celery_ckpt.store.backend import Late, check_usable, saved_boundary, unknown_run
from celery_ckpt.store.sql import rows, tables
from celery_ckpt.store.sql.dialects.base import Database, RolledBack
from celery_ckpt.store.sql.operations import Operations, VersionedChange
from celery_ckpt.store.sql.view import SqlRunView

# Exact JSON whatever the server's defaults, and plans that keep to the indexes however small the tables were.
_SETTINGS = {
    "bytea_output": "hex",
    "extra_float_digits": "1",
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "jit": "off",
}
# No operation holds a lock for long, so one who may not wait for ever gives up sooner than elsewhere.
_LOCK_WAIT = 0.5
_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, default=lambda data: f"\\x{data.hex()}").encode


def definitions(prefix: str) -> list[str]:
    """Return the statements that create the procedure and its functions. `prefix` goes before each name."""
    run = [column.name for column in tables.runs.c if column.name not in ("pk", "version", "namespace")]
    boundary = [name for name in BOUNDARY.names if name not in ("data", "at")]
    counts = [*rows.TALLY.items(), *zip(COUNTS, COUNTS, strict=True)]
    lists = {
        "link state": _each('"{0}" = link."{0}"', LINK_STATE),
        "link columns": _each('"{0}"', LINK.names),
        "added columns": _each('l."{0}"', LINK.names),
        "new plan": _each('"{0}" = excluded."{0}"', LINK_PLAN.names),
        "run state": _each('"{0}" = run."{0}"', (name for name in run if name not in ("id", "context", "tags"))),
        "run columns": _each('"{0}"', run),
        "new columns": _each('run."{0}"', run),
        "boundary columns": _each('"{0}"', boundary),
        "given columns": _each('b."{0}"', boundary),
        "add counts": " ".join(
            f"run.{column} := run.{column} + coalesce((request #> '{{counts,{name}}}')::int, 0);"
            for name, column in counts
        ),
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

    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace
        # psycopg 3 sends bytes as they are only if it is told to.
        data = f"CAST({'%b' if database.engine.driver == 'psycopg' else '%s'} AS bytea[])"
        self._statement = f"CALL {database.prefix}ckpt_call(%s, CAST(%s AS jsonb), {data}, {data}, NULL)"

    @override
    def claim(self, claim: Claim) -> Claimed | Late | None:
        reply = self._on_run("claim", requests.of_claim(claim))
        return None if reply is None else "late" if reply["claimed"] == "late" else _claimed(reply["claimed"])

    @override
    def save_boundary(self, run_id: str, write: BoundaryWrite) -> BoundaryRead | None:
        data = [write.boundary.data] if write.boundary else []
        if (reply := self._on_run("save boundary", requests.of_boundary(run_id, write), data)) is None:
            return None
        now = float(reply["now"])
        found = saved_boundary(write, now) if reply["saved"] else {}
        return BoundaryRead(reply["halted"], now, RESTORE_MARK.load(reply["mark"] or {}), found)

    @override
    def change_run(self, write: RunWrite) -> Change | None:
        boundaries: list[Row] = [
            BOUNDARY.dump(one) if one else {"link": k[0], "name": k[1]} for k, one in write.boundaries.items()
        ]
        boundaries += [BOUNDARY.dump(write.signal) | {"at": None}] if write.signal else []
        kept = [row.pop("data", None) for row in boundaries]
        request = requests.of_write(write, state_row) | {
            "new": write.new and rows.run_row(write.new),
            "defaults": LINK.defaults if write.added else None,
            "added": [_new_link(link, position) for position, link in enumerate(write.added)],
            "values": list(write.values),
            "boundaries": boundaries,
            "history": [EVENT.dump(event) for event in write.history],
        }
        # Any other write comes after a read, which has replaced a connection that was cut while idle.
        is_repeatable = bool(write.new or write.ending)
        reply = self._on_run("change run", request, list(write.values.values()), kept, is_repeatable=is_repeatable)
        if reply is None:
            return None
        run, now = _run(reply["run"]), float(reply["now"])
        check_usable(run, write=False, pruned=bool(write.new or "pruned" in write.expect))
        messages = []
        for link, inputs, parent_id in reply["messages"]:
            with suppress(RunDamaged):  # the write is stored all the same, and a sweeper reports the link
                messages.append(OutboxMessage.of(run, _link(run.id, link), _inputs(inputs), parent_id, now))
        event, claimed = write.event and replace(write.event, at=now), reply["claimed"] and _claimed(reply["claimed"])
        return Change(run, tuple(messages), run.notices[reply["known"] :], event, claimed)

    @override
    def save_unchanged(self, changes: Sequence[VersionedChange]) -> list[int]:
        return list(self._call("update links", {"links": changes})["changed"])

    def _on_run(
        self,
        operation: str,
        request: Row,
        data: Sequence[bytes | None] = (),
        kept: Sequence[bytes | None] = (),
        *,
        is_repeatable: bool = True,
    ) -> Row | None:
        reply = None
        try:
            with suppress(*[RolledBack] * is_repeatable):
                reply = self._call(operation, request, data, kept)
            reply = reply or self._call(operation, request, data, kept)
        except StoreRefused:
            self._raise_if_damaged(request)
            raise
        if "refused" not in reply:
            return reply
        if reply["refused"]:
            check_usable(_run(reply["refused"]), write=True, pruned="pruned" in request.get("expect", ()))
        elif not request.get("new"):
            raise unknown_run(request["run"], self._database.label, self._namespace)
        return None

    def _raise_if_damaged(self, request: Row) -> None:
        """Name the cause if a call has failed on a record that cannot be read."""
        names = [name for name, _ in request.get("guards", ())] or [request.get("link", "")]
        with suppress(UnknownRun), self._database.transaction("read") as connection:
            SqlRunView(self._database, connection, self._namespace, request["run"], False).links(names)

    def _call(
        self, operation: str, request: Row, data: Sequence[bytes | None] = (), kept: Sequence[bytes | None] = ()
    ) -> Row:
        wait = self._database.claim_wait if operation == "claim" else min(self._database.lock_timeout, _LOCK_WAIT)
        text = _encode(request | {"namespace": self._namespace, "lock_ms": round(wait * 1000)})
        with self._database.transaction("statement") as connection:
            reply: Row = connection.exec_driver_sql(self._statement, (operation, text, [*data], [*kept])).scalar_one()
        return reply


def _new_link(link: Link, position: int) -> Row:
    return differences(LINK.defaults | {"name": None}, LINK.dump(link)) | {"position": position}


def _converters(table: sa.Table) -> list[tuple[str, Any]]:
    """Return how to convert each column that JSON changes: it writes bytes as text, and a whole float as an integer."""
    kinds = {sa.LargeBinary: lambda text: bytes.fromhex(text[2:]), sa.Double: float}
    return [(column.name, kinds[kind]) for column in table.c for kind in kinds if isinstance(column.type, kind)]


_CONVERTERS = {table: _converters(table) for table in (tables.runs, tables.links)}


def _typed(table: sa.Table, row: Row) -> Row:
    return row | {name: convert(row[name]) for name, convert in _CONVERTERS[table] if row[name] is not None}


def _run(row: Row) -> RunRecord:
    return rows.run_of(_typed(tables.runs, row))


def _link(run_id: str, row: Row) -> Link:
    return rows.link_of(run_id, _typed(tables.links, row))


def _claimed(reply: Row) -> Claimed:
    run, following = _run(reply["run"]), reply["next_link"]
    check_usable(run, write=True, pruned=False)
    next_link = following and (_link(run.id, following[0]), base64.b64decode(following[1]))
    mark = RESTORE_MARK.load(reply["mark"] or {})
    return Claimed(run, _link(run.id, reply["link"]), _inputs(reply["inputs"]), mark, reply["is_repeat"], next_link)


def _inputs(found: list[Any] | None) -> Inputs | None:
    return None if found is None else Inputs(base64.b64decode(found[0]), tuple(map(_result, found[1:])))


def _result(found: str | list[Any]) -> Result:
    return base64.b64decode(found) if isinstance(found, str) else tuple(map(_result, found))

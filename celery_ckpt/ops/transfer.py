"""Exports and imports whole runs as JSON Lines. The lines are a stored format."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import IO, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.protocols import App
from celery_ckpt.engine import admission
from celery_ckpt.engine.core import Engine, current_user
from celery_ckpt.errors import InvalidExport, RunDamaged, UnknownRun, UnreadableValue
from celery_ckpt.model.commands import Search, WholeRun
from celery_ckpt.model.formats import (
    BOUNDARY,
    EVENT,
    LINK,
    RUN,
    Row,
    StoredForm,
    bytes_as_json,
    bytes_from_json,
    gather_unknown,
    spread_unknown,
)
from celery_ckpt.model.names import validate_run_id
from celery_ckpt.model.records import FORMAT, RestoreMark, RunRecord, ValueKind
from celery_ckpt.ops.queries import Filter, each_run
from celery_ckpt.settings import MAX_VALUE
from celery_ckpt.store.backend import newer_release_advice

R = TypeVar("R")

# What a line has besides its record.
_FRAME = ("type", "run", "position", "lines")
_MAX_LINE = 2 * MAX_VALUE


@dataclass(frozen=True)
class _Value:
    link: str
    kind: ValueKind
    data: bytes


_VALUE = StoredForm(_Value, link="link", kind="kind", data="data")


def export_runs(
    app: App, ids: Iterable[str] = (), wanted: Filter | None = None, *, complain: Callable[[str], None]
) -> Iterator[str]:
    """Yield the lines of the named runs, or of those that match, or else of all, with the ids of pruned ones."""
    engine, runs = engine_of(app), 0
    named = [engine.store.run_record(validate_run_id(run_id)) for run_id in dict.fromkeys(ids)]
    listings = [_with_children(engine, named or each_run(engine, wanted or Filter()))]
    if not named and wanted in (None, Filter()):
        listings.append(engine.store.each_run("PRUNED", Search()))
    mark = engine.store.backend.restore_mark()
    header = {"type": "celery_ckpt", "format": FORMAT, "namespace": engine.settings.namespace}
    yield dump_line(header | ({"restored_at": mark.at} if mark.is_set else {}))
    for record in (record for listing in listings for record in listing):
        if record.needs_newer_release:
            complain(f"Run {record.id!r} is left out. {newer_release_advice(record)}")
            continue
        try:
            whole = engine.store.read_whole(record.id)
        except UnknownRun:  # it has just been pruned
            continue
        except RunDamaged as error:
            complain(f"A run is left out: {error}")
            continue
        if whole.record.named or not whole.record.pruned:
            yield from _run_lines(engine, whole, complain)
            runs += 1
    yield dump_line({"type": "end", "runs": runs})


def _with_children(engine: Engine, runs: Iterable[RunRecord]) -> Iterator[RunRecord]:
    """Yield each run once, after its child runs, which it cannot go on without."""
    seen: set[str] = set()

    def family(run: RunRecord) -> Iterator[RunRecord]:
        if run.id in seen:
            return
        seen.update([run.id] if run.parent_link or run.has_children else ())
        with suppress(UnknownRun, RunDamaged):
            ids = {link.plan.child or "" for link in engine.store.read(run.id).links} if run.has_children else ()
            for child in engine.store.backend.records(sorted(ids)):
                yield from family(child)
        yield run

    return (one for run in runs for one in family(run))


def _run_lines(engine: Engine, whole: WholeRun, complain: Callable[[str], None]) -> Iterator[str]:
    values = [_Value(*key, data) for key, data in sorted(whole.values.items())]
    parts = [
        *(("link", LINK.dump(link)) for link in whole.links),
        *(("value", _VALUE.dump(value)) for value in values),
        *(("boundary", BOUNDARY.dump(one)) for one in sorted(whole.boundaries, key=lambda one: one.key)),
        *(("event", EVENT.dump(event)) for event in whole.events),
    ]
    yield dump_line({"type": "run", "lines": len(parts), **spread_unknown(RUN.dump(whole.record))})
    for position, (kind, row) in enumerate(parts):
        line = spread_unknown(row)
        try:
            line |= {"data": engine.codec.inline(line["data"])} if line.get("data") else {}
        except UnreadableValue as error:
            complain(f"Run {whole.record.id!r} is exported without a value: {error}")
        yield dump_line({"type": kind, "run": whole.record.id, "position": position, **line})


def import_runs(app: App, file: IO[bytes], *, dry_run: bool = False) -> Iterator[tuple[str, str]]:
    """Import a file's runs. Yield each id with "imported", "already_there", or "pruned" if it was pruned here."""
    engine = engine_of(app)

    def keep_mark(at: float) -> None:
        if not dry_run:
            marked = RestoreMark(at, current_user(), is_set=True)
            engine.store.backend.change_restore_mark(
                lambda found, _: replace(marked, at=max(at, found.at)) if found.at != at else None
            )

    for whole in _read_runs(load_lines(file), engine.settings.namespace, keep_mark):
        try:
            pruned = engine.store.run_record(whole.record.id).pruned and not whole.record.pruned
        except UnknownRun:
            # It leaves a tombstone, so that importing it again cannot bring back an earlier state.
            named = replace(whole, record=replace(whole.record, named=True))
            added = dry_run or engine.store.import_run(_offload(engine, named))
            if added and not dry_run and whole.record.exclusive and not whole.record.pruned:
                admission.restore_turn(engine, whole.record, whole.links)
            yield whole.record.id, "imported" if added else "already_there"
        else:
            yield whole.record.id, "pruned" if pruned else "already_there"


def _read_runs(
    lines: Iterator[tuple[int, Row]], namespace: str, keep_mark: Callable[[float], None]
) -> Iterator[WholeRun]:
    number, runs, ended = 0, 0, True
    for number, line in lines:
        kind = line.get("type")
        if kind == "celery_ckpt" and ended:
            _check_header(number, line, namespace)
            if isinstance(restored_at := line.get("restored_at"), int | float):
                keep_mark(restored_at)
            runs, ended = 0, False
        elif kind == "run" and not ended:
            number, whole = _read_run(number, line, lines)
            runs += 1
            yield whole
        elif kind == "end" and not ended and line.get("runs") == runs:
            ended = True
        else:
            raise _line_error(number, "it does not belong here. Lines before it are missing, repeated or out of order")
    if not (ended and number):
        raise _line_error(number + 1, "the file ends here, so it is empty or cut off")


def _check_header(number: int, line: Row, namespace: str) -> None:
    if line.get("format") not in range(1, FORMAT + 1):
        raise _line_error(
            number, f"it has format {line.get('format')!r} and this reads up to {FORMAT}. Upgrade celery_ckpt"
        )
    if line.get("namespace") != namespace:
        found = (
            f"the runs are from the namespace {line.get('namespace')!r}, and in {namespace!r} their keys would change"
        )
        raise _line_error(number, f"{found}. Set ckpt_namespace")


def _read_run(number: int, first: Row, lines: Iterator[tuple[int, Row]]) -> tuple[int, WholeRun]:
    if isinstance(needed := first.get("format"), int) and needed > FORMAT:
        raise _line_error(number, f"its run has format {needed} and this reads up to {FORMAT}. Upgrade celery_ckpt")
    record = _read_record(RUN, number, first)
    links, values, boundaries, events = [], {}, [], []
    for position in range(first.get("lines", 0)):
        number, line = next(lines, (number + 1, {}))
        kind = line.get("type") if (line.get("run"), line.get("position")) == (record.id, position) else None
        if kind == "link":
            links.append(_read_record(LINK, number, line))
        elif kind == "value":
            value = _read_record(_VALUE, number, line)
            values[value.link, value.kind] = value.data
        elif kind == "boundary":
            boundaries.append(_read_record(BOUNDARY, number, line))
        elif kind == "event":
            events.append(_read_record(EVENT, number, line))
        else:
            raise _line_error(number, f"a line of the run {record.id!r} should be here. It is cut off or out of order")
    return number, WholeRun(record, tuple(links), values, tuple(boundaries), tuple(events))


def _read_record(form: StoredForm[R], number: int, line: Row) -> R:
    stored = gather_unknown({name: value for name, value in line.items() if name not in _FRAME}, form.names)
    try:
        record: R = _adapter(form).validate_python(form.nest(stored))
    except ValidationError as error:
        found = ".".join(map(str, error.errors()[0]["loc"])) + "."
        name = next(name for name, path in form.paths.items() if found.startswith(f"{path}."))
        raise _line_error(number, f"its field {name!r} is missing or wrong") from None
    return record


@cache
def _adapter(form: StoredForm[R]) -> TypeAdapter[R]:
    return TypeAdapter(form.kind)


def _offload(engine: Engine, whole: WholeRun) -> WholeRun:
    folder, codec = engine.blob_folder(whole.record.id), engine.codec
    return replace(
        whole,
        values={key: codec.offload(data, folder) if key[1] == "result" else data for key, data in whole.values.items()},
        boundaries=tuple(replace(one, data=one.data and codec.offload(one.data, folder)) for one in whole.boundaries),
    )


def dump_line(line: Row) -> str:
    """Encode one line of an export, with its checksum."""
    line = json.loads(json.dumps(line, default=bytes_as_json))
    return json.dumps(line | {"crc": _crc(line)}, separators=(",", ":")) + "\n"


def load_lines(file: IO[bytes]) -> Iterator[tuple[int, Row]]:
    """Yield the number and the fields of each line that is not blank. Raise `InvalidExport` at a damaged one."""
    text = None
    for number in count(1):
        try:
            text = text or _as_text(file)
            raw = text.readline(_MAX_LINE)
            if not raw:
                return
            if not raw.strip("\ufeff\x1a \t\r\n"):
                continue
            line = json.loads(raw.lstrip("\ufeff"))
            if line.pop("crc") != _crc(line):
                raise _line_error(number, "its checksum is wrong, so it was damaged or edited")
            yield number, {name: bytes_from_json(value) for name, value in line.items()}
        except InvalidExport:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, EOFError, OSError, zlib.error):
            raise _line_error(number, "it is cut off, damaged, or not from `celery ckpt export`") from None


def _line_error(number: int, what: str) -> InvalidExport:
    return InvalidExport(f"Line {number}: {what}.")


def _as_text(file: IO[bytes]) -> IO[str]:
    stream = cast(io.BufferedReader, file) if hasattr(file, "peek") else io.BufferedReader(cast(io.RawIOBase, file))
    if stream.peek(2)[:2] == b"\x1f\x8b":
        stream = cast(io.BufferedReader, gzip.GzipFile(fileobj=stream))
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="replace")


def _crc(line: Row) -> int:
    # Tools such as jq write 1.0 as 1.
    whole = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value for name, value in line.items()
    }
    return zlib.crc32(json.dumps(whole, sort_keys=True).encode())

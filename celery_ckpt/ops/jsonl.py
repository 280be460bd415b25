"""The lines of an export: JSON objects, each with a checksum. Reading forgives what editors and shells do to text."""

import base64
import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from itertools import count
from typing import IO, Any

from celery_ckpt.errors import InvalidExport
from celery_ckpt.settings import MAX_VALUE

Line = dict[str, Any]
_MAX_LINE = 2 * MAX_VALUE


def dump_line(line: Line) -> str:
    line = json.loads(json.dumps(line, default=lambda data: {"base64": base64.b64encode(data).decode()}))
    return json.dumps(line | {"crc": _crc(line)}, separators=(",", ":")) + "\n"


def load_lines(file: IO[bytes]) -> Iterator[tuple[int, Line]]:
    """Each line that is not blank, after its number."""
    text = _as_text(file)
    for number in count(1):
        try:
            raw = text.readline(_MAX_LINE)
            if not raw:
                return
            if not raw.strip("\ufeff\x1a \t\r\n"):
                continue
            line = json.loads(raw.lstrip("\ufeff"))
            if line.pop("crc") != _crc(line):
                raise _line_error(number, "its checksum is wrong, so it was damaged or edited")
            yield number, {name: _decode_bytes(value) for name, value in line.items()}
        except InvalidExport:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, EOFError, OSError, zlib.error):
            raise _line_error(number, "it is cut off, damaged, or not from `celery ckpt export`") from None


def _line_error(number: int, what: str) -> InvalidExport:
    return InvalidExport(f"Line {number}: {what}.")


def _as_text(file: IO[bytes]) -> IO[str]:
    stream: Any = file if hasattr(file, "peek") else io.BufferedReader(file)
    if stream.peek(2)[:2] == b"\x1f\x8b":
        return gzip.open(stream, "rt", encoding="utf-8", errors="replace")
    wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(stream, "utf-16" if wide else "utf-8", errors="replace")


def _decode_bytes(value: Any) -> Any:
    return base64.b64decode(value["base64"]) if isinstance(value, dict) and "base64" in value else value


def _crc(line: Line) -> int:
    # Tools such as jq write 1.0 as 1.
    whole = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value for name, value in line.items()
    }
    return zlib.crc32(json.dumps(whole, sort_keys=True).encode())

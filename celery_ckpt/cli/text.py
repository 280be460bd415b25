"""Text for a terminal."""

from collections.abc import Sequence
from datetime import datetime


def plain(value: object) -> str:
    """Users' text with its control characters spelled out, so that it cannot drive the terminal."""
    if value is None:
        return "-"
    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%dT%H:%M:%SZ")
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(headings), *([plain(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([*map(str.ljust, row[:-1], widths), row[-1]]) for row in cells)

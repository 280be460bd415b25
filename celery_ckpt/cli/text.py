"""Formats output for a terminal. Users' text is never read as markup, and cannot hold an escape."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console, ConsoleRenderable
from rich.progress import track
from rich.table import Table
from rich.text import Text

from celery_ckpt.ops.text import printable

__all__ = ["console", "printable", "state_text", "table", "with_progress_bar"]

T = TypeVar("T")
_COLOURS = {"SUCCESS": "green", "STARTED": "blue", "FAILURE": "red", "PARKED": "yellow", "WAITING": "cyan"}


def console() -> Console:
    """Return a console for standard output."""
    found = Console(markup=False, emoji=False, highlight=False)
    # Into a pipe, one row is one line.
    return found if found.is_terminal else Console(markup=False, emoji=False, highlight=False, width=10_000)


def state_text(state: str) -> Text:
    """Return a state's name in its colour."""
    return Text(state, _COLOURS.get(state, "dim"))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Build a table whose cells are shown as plain text, unless they are Rich's own objects."""
    made = Table(box=None, pad_edge=False)
    for heading in headings:
        made.add_column(heading, overflow="fold")
    for row in rows:
        made.add_row(*(cell if isinstance(cell, ConsoleRenderable) else Text(printable(cell)) for cell in row))
    return made


def with_progress_bar(items: Iterable[T], total: int, doing: str) -> Iterable[T]:
    """Yield the items, with a progress bar on standard error if that is a terminal."""
    errors = Console(stderr=True)
    return track(items, doing, total=total, console=errors, disable=not errors.is_terminal)

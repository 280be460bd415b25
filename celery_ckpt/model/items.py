"""Encodes the items that a link's loops have begun and not saved. A later attempt must meet each again."""

import json
from collections.abc import Iterable
from typing import NamedTuple


class BegunItem(NamedTuple):
    """A loop's item that may be half done."""

    loop: str
    key: str  # its digest
    position: int | None  # None after a rewind, when it may come anywhere
    label: str | None  # its key for a person to read, unless values are encrypted


def dump_items(items: Iterable[BegunItem]) -> str:
    """Encode begun items. No items give the empty string."""
    listed = list(items)
    return json.dumps(listed, separators=(",", ":")) if listed else ""


def load_items(stored: str | None) -> list[BegunItem]:
    """Decode begun items."""
    return [BegunItem(*item) for item in json.loads(stored)] if stored else []


def without_positions(stored: str | None) -> str | None:
    """Clear the items' positions, for a rewind that starts their loops again."""
    return dump_items(item._replace(position=None) for item in load_items(stored)) or None

"""Cuts a list into numbered pages, by an argument of the query."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar
from urllib.parse import urlencode

from flask import request, url_for

T = TypeVar("T")
PAGE = 50
_LAST_PAGE = 100_000


@dataclass(frozen=True)
class Page(Generic[T]):
    """The items of one page. `name` is the argument that has its `number`, and the id of its heading."""

    name: str
    items: list[T]
    number: int
    has_next: bool

    def url(self, number: int) -> str:
        """Return the address of another of the list's pages."""
        query = {name: value for name, value in request.args.items() if name != "done"} | {self.name: number}
        return f"{url_for(request.endpoint or '')}?{urlencode(query)}#{self.name}"


def page_number(name: str) -> int:
    """Return the number that the query asks for."""
    return min(max(1, request.args.get(name, 1, int)), _LAST_PAGE)


def paged(name: str, read: Callable[[int, int], list[T]], size: int = PAGE) -> Page[T]:
    """Return the page that the query asks for. `read` takes an offset and a limit."""
    number = page_number(name)
    found = read((number - 1) * size, size + 1)
    return Page(name, found[:size], number, len(found) > size)

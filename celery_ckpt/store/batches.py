from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    """Lists short enough for any server's limit on parameters."""
    rest = iter(items)
    while batch := list(islice(rest, 500)):
        yield batch

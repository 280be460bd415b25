"""Named points in a link's life, at which a test can kill the process."""

from collections.abc import Callable
from typing import Literal

Point = Literal["after_claim", "after_body", "after_commit", "after_publish"]

# Each is called with the point, the run id and the link's name. Empty outside tests.
hooks: list[Callable[[Point, str, str], None]] = []


def reach(point: Point, run_id: str, link: str) -> None:
    for hook in hooks:
        hook(point, run_id, link)

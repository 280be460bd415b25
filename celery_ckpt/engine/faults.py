"""Named points in a link's life, at which a test can kill the process."""

from collections.abc import Callable
from typing import Literal

Point = Literal["after_claim", "after_body", "after_commit", "after_publish"]

BoundaryPoint = Literal["after_intent", "in_transaction", "after_work", "after_record"]

# Each is called with the point, the run id, the link's name and the boundary's, if any. Empty outside tests.
hooks: list[Callable[[Point | BoundaryPoint, str, str, str | None], None]] = []


def reach(point: Point | BoundaryPoint, run_id: str, link: str, boundary: str | None = None) -> None:
    for hook in hooks:
        hook(point, run_id, link, boundary)

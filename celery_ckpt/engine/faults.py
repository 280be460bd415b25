"""Names the points in a link's life at which a test can kill the process."""

from collections.abc import Callable
from typing import Literal

Point = Literal["after_claim", "after_body", "after_commit", "after_publish"]

BoundaryPoint = Literal["before_renewal", "after_intent", "in_transaction", "after_work", "after_record"]

# "after_raise" stands for "after_body" where a body fails, retries, stops the run or replaces itself.
AnyPoint = Point | BoundaryPoint | Literal["after_raise"]

# Each is called with the point, the run id, the link's name and the boundary's, if any. Empty outside tests.
hooks: list[Callable[[AnyPoint, str, str, str | None], None]] = []


def fault_point(point: AnyPoint, run_id: str, link: str, boundary: str | None = None) -> None:
    """Tell the hooks that a link has reached a point."""
    for hook in hooks:
        hook(point, run_id, link, boundary)

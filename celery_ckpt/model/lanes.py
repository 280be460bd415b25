"""Judges from the order in which a lane's messages arrive whether those that were overtaken are lost.

No broker is trusted to keep order. Each message that arrives in order earns the lane credit for a few resends, and one
that was overtaken and arrives all the same takes the credit away. So a lane that has lost its messages refills faster
with each round, and a shuffled backlog earns next to nothing.
"""

from collections.abc import Sequence
from dataclasses import replace

from celery_ckpt.model.records import Lane

RESENDS_PER_ARRIVAL = 4


def record_arrivals(lane: Lane, now: float, *, stamps: Sequence[float], slack: float, probe_after: float) -> Lane:
    """Return the lane after one worker has received messages with these stamps, in this order.

    A message is overtaken only by one that was sent over `slack` later, since workers report at different times.
    """
    # What has not been spent lapses: order on a quiet lane says nothing of the backlog that follows.
    mark, credit, in_order = lane.mark, min(lane.credit, RESENDS_PER_ARRIVAL), True
    for stamp in stamps:
        if stamp < mark - slack:
            credit, in_order = -RESENDS_PER_ARRIVAL, False
        elif stamp > min(mark, now - probe_after):
            credit += RESENDS_PER_ARRIVAL
        mark = max(mark, stamp)
    lane = replace(lane, mark=mark, credit=credit)
    # Out of order, only probes find what is lost, so they are not put off.
    return replace(lane, probes=0, probe_at=now + probe_after) if in_order else lane

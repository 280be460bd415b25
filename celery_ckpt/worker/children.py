"""Notices a dead child without the event loop, which can take seconds or be stuck on the broker."""

import os

from celery_ckpt.engine.holdings import InFlight, RequestEvent


def report_dead_children(in_flight: InFlight) -> None:
    for message in in_flight.messages():
        if message.pid is not None and (cause := _death_of(message.pid)):
            in_flight.events.append(RequestEvent(message, f"its process {cause}"))
            in_flight.release(message.holder)


def _death_of(pid: int) -> str | None:
    try:
        os.kill(pid, 0)
        # WNOWAIT leaves the exit status for the pool to collect.
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ProcessLookupError:
        return "is gone"
    except (OSError, AttributeError):  # not this process's child, or no waitid on this system
        return None
    if ended is None:
        return None
    how = "exited with status" if ended.si_code == os.CLD_EXITED else "was killed by signal"
    return f"{how} {ended.si_status}"

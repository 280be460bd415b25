"""Defines the states of links and runs, and the one table of legal moves."""

from collections.abc import Mapping
from typing import Literal, get_args

LinkState = Literal["PENDING", "QUEUED", "STARTED", "WAITING", "PARKED", "FAILURE", "IGNORED", "SUCCESS"]
RunState = Literal["SUCCESS", "STARTED", "PARKED", "REVOKED", "FAILURE", "IGNORED", "WAITING", "UNDONE"]

LINK_STATES: tuple[LinkState, ...] = get_args(LinkState)
RUN_STATES: tuple[RunState, ...] = get_args(RunState)
# What a run's links are indexed under: their state, or that they were tolerated. Those that need a person come first.
LinkListing = LinkState | Literal["TOLERATED"]
LINK_LISTINGS: tuple[LinkListing, ...] = (
    "PARKED",
    "FAILURE",
    "IGNORED",
    "TOLERATED",
    "STARTED",
    "WAITING",
    "QUEUED",
    "SUCCESS",
    "PENDING",
)
LIVE_STATES: tuple[RunState, ...] = ("STARTED", "WAITING")

MOVES: Mapping[LinkState, tuple[LinkState, ...]] = {
    "PENDING": ("PENDING", "QUEUED", "SUCCESS", "PARKED"),
    "QUEUED": ("STARTED", "QUEUED", "PENDING", "PARKED", "WAITING", "FAILURE"),
    "STARTED": ("SUCCESS", "FAILURE", "PARKED", "IGNORED", "WAITING", "QUEUED"),
    "WAITING": ("QUEUED", "PENDING"),
    "PARKED": ("QUEUED", "PENDING", "SUCCESS", "PARKED"),
    "FAILURE": ("QUEUED", "PENDING", "SUCCESS", "PARKED"),
    "IGNORED": ("QUEUED", "PENDING", "PARKED"),
    "SUCCESS": ("QUEUED", "PENDING", "PARKED"),
}


def run_state(
    tally: Mapping[LinkState, int], *, cancelled: bool, ended: bool, blocked: bool = False, undoing: bool = False
) -> RunState:
    """Work out a run's state from how many of its links are in each state.

    A run with a `blocked` link is still on its way, as one with a queued link is.
    """
    if ended or tally["SUCCESS"] == sum(tally.values()):
        return "UNDONE" if undoing else "SUCCESS"
    if tally["STARTED"] or (tally["QUEUED"] and not cancelled):
        return "STARTED"
    if blocked and not cancelled:
        return "WAITING"
    if tally["PARKED"]:
        return "PARKED"
    if cancelled:
        return "REVOKED"
    if tally["FAILURE"]:
        return "FAILURE"
    return "IGNORED" if tally["IGNORED"] else "WAITING"

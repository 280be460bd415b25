"""Judges a history against the product's guarantees.

It knows the scenario, what tasks, receivers and operators saw, and what `status()` and `history()` say at the end. It
shares no code with the product, and import-linter holds it to that.
"""

from simulator.history import History
from simulator.model import errbacks, links, payments, stops
from simulator.model.evidence import Evidence, Violation
from simulator.scenario import Scenario

_AT_ANY_TIME = (
    payments.paid_at_most_once,
    payments.keys_are_not_shared,
    links.committed_links_stay_so,
    links.history_shows_no_repeat,
    links.stale_attempts_commit_nothing,
    links.cancels_hold,
    links.inputs_are_right,
    links.context_is_kept,
    errbacks.errbacks_fire_at_most_once,
    stops.stops_are_true,
    stops.no_unexpected_error,
)
_AT_THE_END = (stops.every_run_ends, errbacks.errbacks_fire, payments.all_is_paid)


def judge(scenario: Scenario, history: History) -> list[Violation]:
    """Return every violation, the earliest first."""
    seen = Evidence(scenario, history)
    checks = _AT_ANY_TIME if seen["error"] else _AT_ANY_TIME + _AT_THE_END  # an error ends a simulation early
    return sorted((violation for check in checks for violation in check(seen)), key=lambda violation: violation.at)

"""Judges a history against the product's guarantees.

It knows the scenario, what tasks, receivers and operators saw, and what `status()` and `history()` say at the end. It
shares no code with the product, and import-linter holds it to that.
"""

from simulator.history import History
from simulator.model import errbacks, families, links, payments, reversals, stops, transactions, turns
from simulator.model.evidence import Evidence, Violation
from simulator.scenario import Scenario

_ALWAYS = (
    payments.keys_are_not_shared,
    links.cancels_hold,
    links.inputs_are_right,
    links.context_is_kept,
    stops.bulk_actions_act_once,
    links.answers_reach_their_links,
    transactions.only_commits_start_runs,
    transactions.a_commit_counts_once,
    errbacks.errbacks_fire_at_most_once,
    stops.no_unexpected_error,
    turns.limits_hold,
    turns.rates_hold,
    turns.places_hold,
)
_AT_ANY_TIME = (
    payments.paid_at_most_once,
    links.committed_links_stay_so,
    links.history_shows_no_repeat,
    links.stale_attempts_commit_nothing,
    stops.stops_are_true,
)
_IN_A_NIGHT = (
    reversals.books_are_kept,
    turns.free_slots_are_used,
    turns.texts_hold,
    turns.texts_go_in_order,
    families.failures_are_tolerated_within_bounds,
    families.a_member_stops_at_its_failure,
    families.deadlines_hold,
    families.cancels_reach_children,
    families.sweepers_cancel_children,
    families.stops_are_expected,
)
_AT_THE_END = (errbacks.errbacks_fire, payments.all_is_paid)


def judge(scenario: Scenario, history: History) -> list[Violation]:
    """Return every violation, the earliest first."""
    seen = Evidence(scenario, history)
    checks = _ALWAYS + (_IN_A_NIGHT if scenario.is_night else _AT_ANY_TIME)
    if not seen["error"]:  # which ends a simulation early
        checks += (stops.every_run_ends, *(() if scenario.is_night else _AT_THE_END))
    return sorted((violation for check in checks for violation in check(seen)), key=lambda violation: violation.at)

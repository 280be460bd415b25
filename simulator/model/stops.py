"""Checks that every run ends, or stops for a true reason."""

import math
from collections.abc import Iterator

from simulator.history import Entry
from simulator.model.evidence import Evidence, Violation
from simulator.scenario import FanOut, Loop, Pay, Work, is_under, lineage, list_name

# Errors that a scenario brings about. A link that fails with any other has met a bug.
_EXPECTED_ERRORS = ("Planned", "Timeout", "Declined", "LookupFailed", "KeyTaken")
_COST_NO_LEASE = ("lost message", "repeated message", "late message", "broker wiped", "refusal", "shutdown")


def every_run_ends(seen: Evidence) -> Iterator[Violation]:
    for run, why in seen.history.unfinished.items():
        yield Violation("every run ends", f"{run} is still {why}")


def no_unexpected_error(seen: Evidence) -> Iterator[Violation]:
    for error in seen["error"]:
        yield Violation("no unexpected error", error.facts["text"], error.at)


def stops_are_true(seen: Evidence) -> Iterator[Violation]:
    stops = [(one.facts["paths"], one.facts["cause"], one.facts["error"], one.at) for one in seen["stopped"]]
    stops += [((one.about,), None, one.facts["error"], one.at) for one in seen["failed"]]
    links = (link for final in seen.history.runs.values() for link in final.links)
    stops += [(one.paths, one.parked_by, one.error, math.inf) for one in links if one.state in ("PARKED", "FAILURE")]
    for paths, cause, error, at in stops:
        if cause:
            is_true = any(_has_reason_to_park(seen, path, cause, error, at) for path in paths)
        else:
            is_true = _may_have_lapsed(seen, at) if "It crashed" in error else error.startswith(_EXPECTED_ERRORS)
        if not is_true:
            text = f"{paths[0]} {'parked' if cause else 'failed'} for no true reason: {error}"
            yield Violation("stops are true", text, at)


def _has_reason_to_park(seen: Evidence, path: str, cause: str, error: str, at: float) -> bool:
    def so_far(kind: str) -> list[Entry]:
        return [one for one in seen[kind] if one.at < at and is_under(one.about, path)]

    *outer, (own_path, node) = lineage(seen.scenario, path)
    has_own_changed = any(one.at < at for one in seen["list changed", list_name(own_path)])
    around = [(fan.shape, one) for name, fan in outer for one in seen["list changed", list_name(name)] if one.at < at]
    # An item that is only added leaves every other its match, unless they share a link.
    has_lost_its_match = any(shape in ("chord", "chunks") or _drops_an_item(change) for shape, change in around)
    # Other arguments reach a link's effects only through its own loop, or under a name of the user's.
    has_other_arguments = has_own_changed or any(shape == "named" and _drops_an_item(one) for shape, one in around)
    match cause:
        case "doubt":
            pays = [one.pay if isinstance(one, Loop) else one for one in node.body.values()]
            # One that can ask or repeat settles itself, unless the body goes another way or first to a forgotten one.
            needs_a_person = any(isinstance(one, Pay) and (one.receiver == "bare" or one.fallback) for one in pays)
            is_unknown = seen.went_back(0.0, at) or len(so_far("paying")) > len(so_far("receipt"))
            return is_unknown and (needs_a_person or has_other_arguments or _is_forgotten(seen, path, at))
        case "crash":
            return isinstance(node, Work) and node.parks and _may_have_lapsed(seen, at)
        case "unmatched":
            return has_lost_its_match
        case "changed" if "has come back" in error:
            return has_lost_its_match
        case "changed" if "gone another way" in error and _is_forgotten(seen, path, at):
            # A forgotten effect is a new write, and may come before the one that the body must get back to.
            return any(one.about == path and one.at < at for one in seen.commands("resolve"))
        case "changed":
            return has_other_arguments or bool(so_far("fallback")) or seen.is_excused(path)
        case "inputs":
            return isinstance(node, FanOut) and node.checked and has_own_changed
        case "sends":
            return has_other_arguments or seen.is_excused(path)
        case "missing":
            return has_own_changed
        case "unsendable":
            return seen.was_refused(path, at)
        case "restored":
            return seen.went_back(0.0, at)
    return False


def _may_have_lapsed(seen: Evidence, at: float) -> bool:
    """Return whether a lease may have lapsed. Runs share their workers, so a fault in any of them will do."""
    return any(one.facts["fault"].kind not in _COST_NO_LEASE and one.at < at for one in seen["fault"])


def _is_forgotten(seen: Evidence, path: str, at: float) -> bool:
    return any(one.about == path and one.at < at and "forget" in one.facts["options"] for one in seen.rewinds_of(path))


def _drops_an_item(change: Entry) -> bool:
    return not {*change.facts["before"]} <= {*change.facts["items"]}


def bulk_actions_act_once(seen: Evidence) -> Iterator[Violation]:
    for run, final in seen.history.runs.items():
        if len(set(final.bulk_actions)) < len(final.bulk_actions):
            yield Violation("a bulk action acts once", f"one has resumed or cancelled {run} twice")

"""Checks what a night's runs show of themselves: tolerated failures, deadlines, and children that follow a cancel."""

from collections import defaultdict
from collections.abc import Iterator

from simulator.model.evidence import RESTARTS, Evidence, Violation, overlaps
from simulator.scenario import Chain, FanOut, Group, Work, is_under, lineage, node_at

_SWEEPS = 9.0  # seconds, in which each sweeper has had two turns
_CAUSES = ("doubt", "unmatched", "no return", "restored")
_ERRORS = ("Planned", "Timeout", "Declined", "LookupFailed", "KeyTaken")
# With these, a link passes on what became of its child run.
_OF_A_CHILD = ("RunUndone", "RunStopped", "RunBusy", "RunParked", "TaskRevokedError", "InvalidAction")


def failures_are_tolerated_within_bounds(seen: Evidence) -> Iterator[Violation]:
    for sample in seen["sample"]:
        members = defaultdict(set)
        for path in (path for path, note in sample.facts["links"].items() if note == "tolerated"):
            nodes = [one for one in lineage(seen.scenario, path) if is_under(one[0], sample.about)]
            if not (allowing := [at for at, node in nodes if getattr(node, "tolerate", None)]):
                yield Violation("only what may be is tolerated", f"nothing tolerates {path}", sample.at)
            elif len(allowing) == 1 and isinstance(node_at(seen.scenario, allowing[0]), Group | FanOut):
                members[allowing[0]].add(next(at for at, _ in nodes if len(at) > len(allowing[0])))
            if isinstance(nodes[-1][1], Work) and not seen.went_back(0.0, sample.at):
                own = [one for one in seen["paid"] if one.about.startswith(f"{path}:") and one.at < sample.at]
                if own and not any(one.run == sample.run for one in seen["reversing"]):
                    yield Violation("only what may be is tolerated", f"{path} has paid", sample.at)
        for group, failed in members.items():
            if (allowed := node_at(seen.scenario, group).tolerate) is not True and len(failed) > allowed:
                yield Violation("only what may be is tolerated", f"{group} tolerates {sorted(failed)}", sample.at)


def a_member_stops_at_its_failure(seen: Evidence) -> Iterator[Violation]:
    for start in (one for one in seen["started"] if one.facts.get("received") == ["failed"]):
        outer, _, label = start.about.rpartition(".")
        if label.isdigit() and isinstance(chain := lineage(seen.scenario, start.about)[-2][1], Chain):
            before = chain.parts.get(str(int(label) - 1))
            if isinstance(before, Work) and not before.tolerate:
                yield Violation("a member stops at its failure", f"{start.about} ran after one in {outer}", start.at)


def deadlines_hold(seen: Evidence) -> Iterator[Violation]:
    if seen["went back"]:
        return
    for sample in (one for one in seen["sample"] if one.facts["deadline"] is not None):
        deadline, is_marked = sample.facts["deadline"], sample.facts["overdue"]
        if is_marked and sample.at < deadline - 0.01:
            yield Violation("a deadline is kept", f"{sample.about} is overdue early", sample.at)
        is_late = sample.at > deadline + _SWEEPS and not seen.had_fault(sample.at - _SWEEPS, sample.at)
        is_going = sample.facts["state"] in ("STARTED", "WAITING") and not seen.was_steered(
            sample.about, 0.0, sample.at
        )
        if is_late and is_going and not is_marked:
            yield Violation("a deadline is kept", f"{sample.about} is not marked overdue", sample.at)
    for start in seen["started"]:
        run = seen.run_of(start.about)
        deadline = next((one.facts["deadline"] for one in seen["sample", run]), None)
        if deadline and seen.run_options(run).on_deadline and start.facts["since"] > deadline + 0.01:
            lifts = seen.commands("resume", "undo", "redo", "rewind", "skip", "rerun")
            # A rewind lifts nothing, but it may start a run that had ended in time, or lift a person's cancel.
            had_stopped = any(
                one.facts["has_ended"] or one.facts["cancelled"] != one.facts["is_late_cancel"]
                for one in seen["sample", run]
            )
            is_child = run != start.run
            lifts = [
                one for one in lifts if had_stopped or is_child or one.facts["action"] in ("resume", "undo", "redo")
            ]
            if not seen["reversing"] and not any(
                one.run == start.run and overlaps(one, 0.0, start.at) for one in lifts
            ):
                yield Violation("a deadline is kept", f"{start.about} started after {deadline:.3f}", start.at)


def cancels_reach_children(seen: Evidence) -> Iterator[Violation]:
    """With no fault, the process that cancels a parent has cancelled its children before it answers."""
    for cancel in (one for one in seen.commands("cancel") if "answer" in one.facts):
        for start in (one for one in seen["started"] if is_under(one.about, cancel.about)):
            is_later = seen.run_of(start.about) != cancel.about and start.facts["since"] > cancel.facts["until"] + 2.0
            if is_later and not (
                seen.had_fault(cancel.at, start.at) or seen.was_steered(start.about, cancel.at, start.at)
            ):
                yield Violation("a cancel reaches children", f"{start.about} started after {cancel.at:.3f}", start.at)


def sweepers_cancel_children(seen: Evidence) -> Iterator[Violation]:
    """Whatever faults have lost, no child of a cancelled run is still going once they have ended."""
    if seen["went back"]:
        return
    cancelled_at: dict[str, float] = {}
    for sample in sorted(seen["sample"], key=lambda one: (one.at, one.about)):  # a parent before its children
        run, since = sample.about, sample.at - _SWEEPS
        if sample.facts["cancelled"]:
            cancelled_at.setdefault(run, sample.at)
            continue
        cancelled_at.pop(run, None)
        if "." in run and sample.facts["state"] in ("STARTED", "WAITING"):
            parent = seen.run_of(lineage(seen.scenario, run)[-2][0])
            is_restarted = any(
                is_under(run, one.facts["on"]) and overlaps(one, 0.0 if one.facts["on"] == run else since, sample.at)
                for one in seen.commands(*RESTARTS)
            )
            if cancelled_at.get(parent, since) < since and not (is_restarted or seen.had_fault(since, sample.at)):
                yield Violation("a cancel reaches children", f"{run} goes on, and {parent} is cancelled", sample.at)


def stops_are_expected(seen: Evidence) -> Iterator[Violation]:
    for stop in (*seen["stopped"], *seen["failed"]):
        cause, error = stop.facts.get("cause"), stop.facts["error"]
        is_child = getattr(node_at(seen.scenario, stop.about), "run", None)
        is_expected = cause in _CAUSES if cause else error.startswith(_ERRORS + _OF_A_CHILD * bool(is_child))
        if cause == "unsendable":
            is_expected = seen.was_refused(stop.about, stop.at)
        if "started again since its undo began" in error:
            redos = (one for one in seen.commands("redo") if is_under(one.about, stop.about))
            is_expected = is_expected or any(one.at <= stop.at for one in redos)
        if not (is_expected or ("It crashed" in error and seen["fault"]) or seen.went_back(0.0, stop.at)):
            yield Violation("stops are true", f"{stop.about} stopped for no true reason: {error}", stop.at)

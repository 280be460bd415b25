"""Indexes a history, and answers the questions that several invariants ask of it."""

import math
from collections import defaultdict
from typing import NamedTuple

from simulator.history import Entry, History
from simulator.scenario import Chain, FanOut, RunOptions, Scenario, letter, lineage, list_name, node_at

RESTARTS = ("resume", "rewind", "skip", "rerun", "resolve", "accept_inputs", "undo", "redo")


class Violation(NamedTuple):
    invariant: str
    text: str
    at: float = math.inf


class Evidence:
    """`seen[kind]` gives the entries of one kind, and `seen[kind, about]` those about one path or piece of business."""

    def __init__(self, scenario: Scenario, history: History) -> None:
        self.scenario = scenario
        self.history = history
        self._entries: dict[str | tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in history.entries:
            self._entries[entry.kind].append(entry)
            self._entries[entry.kind, entry.about].append(entry)

    def __getitem__(self, key: str | tuple[str, str]) -> list[Entry]:
        return self._entries[key]

    def commands(self, *actions: str) -> list[Entry]:
        """Return the commands that may have been carried out, which includes those whose reply was lost."""
        given = (one for one in self["command"] if one.facts["action"] in actions)
        return [one for one in given if one.facts.get("answer", "done") == "done"]

    def rewinds_of(self, path: str) -> list[Entry]:
        """Return the rewinds that run a path again."""
        return [one for one in self.commands("rewind") if path in one.facts["paths"] or precedes(one.about, path)]

    def went_back(self, start: float, end: float) -> bool:
        return any(start <= loss.at <= end for loss in self["went back"])

    def was_refused(self, path: str, before: float) -> bool:
        """Return whether the broker had refused a message of a path's family of runs by some time."""
        return any(one.at < before for one in self["refused message", path.partition(".")[0]])

    def had_fault(self, start: float, end: float) -> bool:
        """Return whether a fault struck between two times, or so shortly before that it may have lasted."""
        return any(start - self.scenario.longest_fault <= fault.at <= end for fault in self["fault"])

    def was_steered(self, path: str, start: float, end: float) -> bool:
        """Return whether a person may have started anything again in a path's family of runs, between two times."""
        root = path.partition(".")[0]
        # What a parent is told reaches its child later, and a run that is sent again resumes.
        since = 0.0 if self.run_of(path) != root else start
        is_sent_again = any(one.at <= end for one in self["sent", root][1:])
        return is_sent_again or any(one.run == root and overlaps(one, since, end) for one in self.commands(*RESTARTS))

    def run_of(self, path: str) -> str:
        """Return the id of the innermost run that a path lies in."""
        return [path.partition(".")[0], *self._runs_around(path)][-1]

    def asked_to_undo(self, path: str, before: float) -> set[str]:
        """Return the runs around a path that a person may have undone by some time."""
        return {one.about for one in self.commands("undo") if one.at < before}.intersection(self._runs_around(path))

    def free_to_undo(self, path: str, before: float) -> list[str]:
        """Return those, and the runs around it that undo themselves when they fail, the outermost first."""
        asked = self.asked_to_undo(path, before)
        return [run for run in self._runs_around(path) if run in asked or self.run_options(run).undo_on_failure]

    def _runs_around(self, path: str) -> list[str]:
        return [at for at, node in lineage(self.scenario, path) if isinstance(node, Chain) and node.run]

    def run_options(self, run: str) -> RunOptions:
        return node_at(self.scenario, run).run or RunOptions()

    def may_be_undone(self, path: str, start: float, end: float) -> bool:
        """Return whether a rewind, or a store that went back, may have undone a path's commit between two times."""
        return self.went_back(start, end) or any(overlaps(one, start, end) for one in self.rewinds_of(path))

    def lists_given(self, fan_out: str) -> list[list[str]]:
        return [[*map(letter, start.facts["items"])] for start in self["started", f"{fan_out}.2"]]

    def is_excused(self, business: str) -> bool:
        """Return whether a store that went back may have lost what gave some business its key, which it cannot know."""
        path, run = business.partition(":")[0], business.partition(".")[0]
        rewinds = self.rewinds_of(path)
        fan_outs = (at for at, node in lineage(self.scenario, path) if isinstance(node, FanOut))
        has_changed = any(self["list changed", list_name(at)] for at in fan_outs)
        is_forgotten = any("forget" in one.facts["options"] and one.about == path for one in rewinds)
        return (has_changed or is_forgotten) and any(
            run in loss.facts["lost"] or any(overlaps(one, loss.facts["to"], loss.at) for one in rewinds)
            for loss in self["went back"]
        )


def precedes(earlier: str, later: str) -> bool:
    """Return whether the task at one path must commit before the task at another starts."""
    for first, second in zip(earlier.split("."), later.split("."), strict=False):
        if first != second:
            return first.isdigit() and second.isdigit() and int(first) < int(second)
    return False


def overlaps(command: Entry, start: float, end: float) -> bool:
    """Return whether a command may have taken effect between two times. One with no answer may land late."""
    return command.at <= end and (command.facts["until"] if "answer" in command.facts else math.inf) >= start

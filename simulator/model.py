"""Judges a history against the product's guarantees.

It knows the scenario, what tasks, receivers and operators saw, and what `status()` and `history()` say at the end. It
shares no code with the product, and import-linter holds it to that.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from simulator.history import Entry, FinalRun, History
from simulator.scenario import (
    Chain,
    Chord,
    FanOut,
    Group,
    Loop,
    Node,
    Pay,
    PayUnguarded,
    Scenario,
    Work,
    is_under,
    letter,
    lineage,
    list_name,
    node_at,
)

# Errors that a scenario brings about. A link that fails with any other has met a bug.
_EXPECTED_ERRORS = ("Planned", "Timeout", "Declined", "LookupFailed", "KeyTaken")
_LIFT_A_CANCEL = ("resume", "rewind", "skip", "rerun", "accept_inputs")
_STALLS = (
    "crash",
    "child crash",
    "freeze",
    "freeze until taken over",
    "late reply",
    "lost request",
    "lost reply",
    "late call",
    "store outage",
    "store goes back",
)


class Violation(NamedTuple):
    invariant: str
    run: str
    text: str
    at: float = math.inf


def judge(scenario: Scenario, history: History) -> list[Violation]:
    """Return every violation, the earliest first."""
    return sorted(Model(scenario, history).violations(), key=lambda violation: violation.at)


def precedes(earlier: str, later: str) -> bool:
    """Return whether the task at one path must commit before the task at another starts."""
    for first, second in zip(earlier.split("."), later.split("."), strict=False):
        if first != second:
            return first.isdigit() and second.isdigit() and int(first) < int(second)
    return False


class Model:
    def __init__(self, scenario: Scenario, history: History) -> None:
        self._scenario = scenario
        self._history = history
        self._seen: dict[str, list[Entry]] = defaultdict(list)
        for entry in history.entries:
            self._seen[entry.kind].append(entry)
        # A command whose reply was lost may have been carried out.
        self._commands = [one for one in self._seen["command"] if one.facts.get("answer", "done") == "done"]
        self._rewinds = [one for one in self._commands if one.facts["action"] == "rewind"]

    def violations(self) -> Iterator[Violation]:
        for error in self._seen["error"]:
            yield Violation("no unexpected error", "", error.facts["text"], error.at)
        yield from self._paid_at_most_once()
        yield from self._keys_are_not_shared()
        yield from self._committed_links_stay_so()
        yield from self._stale_attempts_commit_nothing()
        yield from self._cancels_hold()
        yield from self._inputs_are_the_results_before()
        yield from self._errbacks_fire_at_most_once()
        yield from self._context_is_kept()
        yield from self._stops_are_true()
        if not self._seen["error"]:  # which ends a simulation early
            for run, why in self._history.unfinished.items():
                yield Violation("every run ends", run, f"{run} is still {why}")
            for run, final in self._history.runs.items():
                yield from self._history_shows_no_repeat(run, final)
                if run not in self._history.unfinished:
                    yield from self._errbacks_fire(run, final)
                if final.state == "SUCCESS":
                    yield from self._all_is_paid(run, final)

    # Payments.

    def is_excused(self, business: str) -> bool:
        """Return whether a store that went back may have lost what gave some business its key, which it cannot know."""
        path, run = business.partition(":")[0], business.partition(".")[0]
        rewinds = [one for one in self._rewinds if one.run == run and _covers(one, path)]
        lists = {list_name(at) for at, node in lineage(self._scenario, path) if isinstance(node, FanOut)}
        had_other_keys = any(one.about in lists for one in self._seen["list changed"])
        had_other_keys |= any("forget" in one.facts["options"] and one.about == path for one in rewinds)
        return had_other_keys and any(
            run in loss.facts["lost"] or any(_overlaps(one, loss.facts["to"], loss.at) for one in rewinds)
            for loss in self._seen["went back"]
        )

    def _paid_at_most_once(self) -> Iterator[Violation]:
        paid: Counter[str] = Counter()
        for payment in self._seen["paid"]:
            paid[payment.about] += 1
            if paid[payment.about] > 1 and paid[payment.about] > 1 + self._repeats_allowed(payment):
                text = f"{payment.about} was paid {paid[payment.about]} times"
                yield Violation("paid at most once", payment.run, text, payment.at)

    def _repeats_allowed(self, payment: Entry) -> float:
        path, _, name = payment.about.partition(":")
        if self.is_excused(payment.about):
            return math.inf
        rewinds = [one for one in self._rewinds if one.at < payment.at and _covers(one, path)]
        statement = node_at(self._scenario, path).body[name.partition("@")[0]]
        pay = statement.pay if isinstance(statement, Loop) else statement
        # A run that a store lost whole is new to it, and only a receiver that knows the key can tell.
        lost = sum(payment.run in loss.facts["lost"] for loss in self._seen["went back"])
        if isinstance(pay, PayUnguarded):
            return len(rewinds) + lost
        lost *= pay.receiver == "bare"
        # Nor can a store that went back know that a body had turned to a fallback.
        turns = [one.at for one in self._seen["fallback"] if one.about == payment.about]
        lost += sum(any(loss.facts["to"] <= at <= loss.at for at in turns) for loss in self._seen["went back"])
        # Pasting the same command again is not a second order.
        forgotten = {
            repr(one.facts["options"])
            for one in rewinds
            if one.about == path and one.facts["options"].get("forget", [("", "")])[0][1] in (name, f"{name} voucher")
        }
        return len(forgotten) + lost

    def _keys_are_not_shared(self) -> Iterator[Violation]:
        owners: dict[str, str] = {}
        for payment in self._seen["paid"]:
            owner = owners.setdefault(payment.facts["key"], payment.about)
            if owner != payment.about and not self.is_excused(payment.about):
                text = f"{payment.about} was paid under the key of {owner}"
                yield Violation("no key is shared", payment.run, text, payment.at)
        paid_at = {payment.about: payment.at for payment in reversed(self._seen["paid"])}
        for one in self._seen["receipt"]:
            is_right = one.facts["receipt"] == one.about and paid_at.get(one.about, math.inf) <= one.at
            if is_right or self.is_excused(one.about):
                continue
            if one.facts["receipt"] != one.about:
                yield Violation(
                    "no key is shared", one.run, f"{one.about} got {one.facts['receipt']}'s receipt", one.at
                )
            else:
                yield Violation("paid in a run that succeeded", one.run, f"{one.about} got a receipt unpaid", one.at)

    def _all_is_paid(self, run: str, final: FinalRun) -> Iterator[Violation]:
        links = {path: link for link in final.links for path in link.paths}
        paid = {payment.about for payment in self._seen["paid"]}

        def unmet(node: Node, path: str) -> Iterator[str]:
            if not isinstance(node, Work | FanOut):
                for label, part in _parts(node).items():
                    yield from unmet(part, f"{path}.{label}")
            elif (link := links.get(path if isinstance(node, Work) else f"{path}.2")) is None:
                yield f"{path} is not among its links"
            elif link.skipped:
                if not any(one.facts["action"] == "skip" and one.about in link.paths for one in self._commands):
                    yield f"{path} was skipped, and nobody asked"
            elif isinstance(node, FanOut):
                members = {name[len(path) + 3] for name in links if is_under(name, f"{path}.3")}
                if members not in map(set, self._lists_given(path)):
                    yield f"the members of {path}, {sorted(members)}, are no list that it was given"
                for member in members:
                    yield from unmet(node.member, f"{path}.3.{member}")
            else:
                for name, statement in node.body.items():
                    if not any(due <= paid for due in self._due(f"{path}:{name}", statement)) and not self.is_excused(
                        path
                    ):
                        yield f"{path}:{name} was not paid"

        for text in unmet(self._scenario.jobs[run].canvas, run):
            yield Violation("paid in a run that succeeded", run, f"{run} succeeded, and {text}")

    def _due(self, business: str, statement: object) -> list[set[str]]:
        """Return the sets of payments of which a statement must have made one."""
        if isinstance(statement, Loop):
            lists = (one.facts["items"] for one in self._seen["looping"] if one.about == business)
            return [{f"{business}@{letter(item)}" for item in items} for items in lists]
        if getattr(statement, "fallback", None) == "give up" and any(
            one.about == business for one in self._seen["declined"]
        ):
            return [set()]
        return [{business} if isinstance(statement, Pay | PayUnguarded) else set()]

    def _lists_given(self, fan_out: str) -> list[list[str]]:
        return [[*map(letter, one.facts["items"])] for one in self._seen["started"] if one.about == f"{fan_out}.2"]

    # Links.

    def _committed_links_stay_so(self) -> Iterator[Violation]:
        """Go by what the tasks saw: `task_success` comes only after a commit."""
        commits: dict[str, Entry] = {}
        for entry in self._history.entries:
            commit = commits.get(entry.about)
            # An attempt that was claimed before the commit may still be running, and can record nothing.
            is_again = commit and (
                entry.kind == "committed" or (entry.kind == "started" and entry.facts["since"] > commit.at)
            )
            if is_again and not self._may_be_undone(
                entry.about, min(commit.facts["since"], entry.facts["since"]), entry.at
            ):
                text = f"{entry.about} {entry.kind} again, after its commit at {commit.at:.3f}"
                yield Violation("a committed link stays so", entry.run, text, entry.at)
            if entry.kind == "committed":
                commits[entry.about] = entry

    def _stale_attempts_commit_nothing(self) -> Iterator[Violation]:
        """An attempt has lost its lease once another has claimed its link."""
        starts = defaultdict(list)
        for start in self._seen["started"]:
            starts[start.about].append(start)
        for commit in self._seen["committed"]:
            began = commit.facts["started"]
            is_stale = any(began < one.facts["since"] and one.at < commit.at for one in starts[commit.about])
            if is_stale and not self._may_be_undone(commit.about, commit.facts["since"], commit.at):
                text = f"the attempt at {commit.about} from {began:.3f} committed after a later one had started"
                yield Violation("a stale attempt commits nothing", commit.run, text, commit.at)

    def _may_be_undone(self, path: str, start: float, end: float) -> bool:
        """Return whether a rewind, or a store that went back, may have undone a path's commit between two times."""
        is_asked = any(_covers(one, path) and _overlaps(one, start, end) for one in self._rewinds)
        return is_asked or any(start <= loss.at <= end for loss in self._seen["went back"])

    def _history_shows_no_repeat(self, run: str, final: FinalRun) -> Iterator[Violation]:
        """Go by the store's own history, which also has the commits that a crash hid from the tasks."""
        committed, attempts = set(), set()
        for action, link, attempt in final.events:
            if action == "started" and link in committed:
                yield Violation("a committed link stays so", run, f"the history of {run} has {link} start again")
            if action == "started" and (link, attempt) in attempts:
                yield Violation("attempt numbers never repeat", run, f"{link} of {run} had attempt {attempt} twice")
            if action == "started":
                attempts.add((link, attempt))
            committed = set() if action == "rewind" else committed
            if action in ("committed", "replaced", "skip"):
                committed.add(link)

    def _cancels_hold(self) -> Iterator[Violation]:
        lifts = [one for one in self._commands if one.facts["action"] in _LIFT_A_CANCEL]
        for cancel in self._commands:
            if (cancel.facts["action"], cancel.facts.get("answer")) != ("cancel", "done"):
                continue
            for start in self._seen["started"]:
                if (
                    start.run == cancel.run
                    and start.facts["since"] > cancel.facts["until"]
                    and not any(one.run == cancel.run and _overlaps(one, cancel.at, start.at) for one in lifts)
                    and not any(cancel.at <= loss.at <= start.at for loss in self._seen["went back"])
                ):
                    text = f"{start.about} started after the cancel at {cancel.at:.3f}"
                    yield Violation("a cancel holds", start.run, text, start.at)

    def _inputs_are_the_results_before(self) -> Iterator[Violation]:
        for start in self._seen["started"]:
            received = tuple(_leaves(start.facts.get("received", ["skipped"])))
            if "skipped" not in received:
                before = self._before(start.about)
                if () not in (self._after_result(*before, received) if before else {received}):
                    yield Violation("inputs are right", start.run, f"{start.about} received {received}", start.at)

    def _before(self, path: str) -> tuple[str, Node] | None:
        """Return the node whose result the task at a path receives."""
        nodes = lineage(self._scenario, path)
        for (outer, node), (inner, _) in reversed(list(pairwise(nodes))):
            label = inner[len(outer) + 1]
            if isinstance(node, FanOut):
                return (outer, FanOut(node.member, "group")) if label == "4" else None
            if not isinstance(node, Group) and (earlier := [one for one in _parts(node) if one < label]):
                return f"{outer}.{earlier[-1]}", _parts(node)[earlier[-1]]
        return None

    def _after_result(self, path: str, node: Node, leaves: tuple[str, ...]) -> set[tuple[str, ...]]:
        """Return what can be left of `leaves` once the node's result is taken from their start."""
        if isinstance(node, Work) or (isinstance(node, FanOut) and node.shape == "chord"):
            return {leaves[1:]} if leaves[:1] == (path if isinstance(node, Work) else f"{path}.4",) else set()
        if isinstance(node, FanOut):
            choices = [{f"3.{item}": node.member for item in items} for items in self._lists_given(path)]
        else:
            choices = [node.parts if isinstance(node, Group) else dict([[*_parts(node).items()][-1]])]
        found = set()
        for parts in choices:
            rests = {leaves}
            for label, part in parts.items():
                rests = {after for rest in rests for after in self._after_result(f"{path}.{label}", part, rest)}
            found |= rests
        return found

    # Errbacks and context.

    def _errbacks_fire_at_most_once(self) -> Iterator[Violation]:
        """An errback that is a `CheckpointTask` may be sent twice, and knows the repeat by its id."""
        fired: dict[tuple[str, str], Entry] = {}
        for errback in self._seen["errback"]:
            first = fired.setdefault((errback.about, errback.facts["failed"]), errback)
            went_back = any(loss.at < errback.at for loss in self._seen["went back"])
            if first.facts["id"] != errback.facts["id"] and not went_back:
                text = f"the errback of {errback.about} fired again for the failure that it had at {first.at:.3f}"
                yield Violation("one errback for each failure", errback.run, text, errback.at)

    def _errbacks_fire(self, run: str, final: FinalRun) -> Iterator[Violation]:
        if any(lost.run == run for lost in self._seen["lost errback"]):
            return  # an errback is a lone task, which is protected only once a worker has taken it
        since = max((loss.at for loss in self._seen["went back"]), default=-1)  # which may have lost an errback's run
        fired = {(errback.about, errback.facts["failed"]) for errback in self._seen["errback"]}
        failures = {
            (one.about, one.facts["id"])
            for one in self._seen["failed"]
            if one.run == run and one.facts["started"] > since
        }
        failures |= {(link.paths[0], link.task_id) for link in final.links if link.state == "FAILURE" and since < 0}
        for path, task_id in sorted(failures):
            *outer, (_, node) = lineage(self._scenario, path)
            is_chunk = isinstance(outer[-1][1], FanOut) and outer[-1][1].shape == "chunks"
            if isinstance(node, Work) and node.errback and not is_chunk and (path, task_id) not in fired:
                yield Violation("one errback for each failure", run, f"{path} failed, and its errback did not fire")
        if final.state == "FAILURE" and since < 0 and not any(scope == run for scope, _ in fired):
            yield Violation("one errback for each failure", run, f"{run} failed, and its errback did not fire")

    def _context_is_kept(self) -> Iterator[Violation]:
        for entry in (*self._seen["started"], *self._seen["errback"]):
            if entry.facts["tenant"] != self._scenario.jobs[entry.run].tenant:
                text = f"{entry.about} ran as {entry.facts['tenant']!r} ({entry.kind})"
                yield Violation("context is kept", entry.run, text, entry.at)

    # Stops.

    def _stops_are_true(self) -> Iterator[Violation]:
        stops = [(one.facts["paths"], one.facts["cause"], one.facts["error"], one.at) for one in self._seen["stopped"]]
        for final in self._history.runs.values():
            stopped = (link for link in final.links if link.state in ("PARKED", "FAILURE"))
            stops += [(link.paths, link.parked_by, link.error, math.inf) for link in stopped]
        stops += [((one.about,), None, one.facts["error"], one.at) for one in self._seen["failed"]]
        for paths, cause, error, at in stops:
            if cause is None:
                is_true = (
                    self._has_stalled(at) if "It crashed" in error else any(map(error.startswith, _EXPECTED_ERRORS))
                )
            else:
                is_true = any(self._has_reason_to_park(path, cause, error, at) for path in paths)
            if not is_true:
                text = f"{paths[0]} {'parked' if cause else 'failed'} for no true reason: {error}"
                yield Violation("stops are true", paths[0].partition(".")[0], text, at)

    def _has_reason_to_park(self, path: str, cause: str, error: str, at: float) -> bool:
        nodes = lineage(self._scenario, path)
        node, went_back = nodes[-1][1], any(loss.at < at for loss in self._seen["went back"])
        changes = [one for one in self._seen["list changed"] if one.at < at]
        own = [one for one in changes if one.about == list_name(nodes[-1][0])]
        around = [(one, outer) for name, outer in nodes[:-1] for one in changes if one.about == list_name(name)]
        # Other arguments reach a link's effects only under a name of the user's, or through its own loop.
        is_corrected = any(outer.shape == "named" and _drops_an_item(one) for one, outer in around)
        match cause:
            case "doubt":
                pays = [one.pay if isinstance(one, Loop) else one for one in node.body.values()]
                # One that can ask or repeat settles itself, unless the body goes another way.
                needs_a_person = any(isinstance(one, Pay) and (one.receiver == "bare" or one.fallback) for one in pays)
                return (needs_a_person or bool(own) or is_corrected) and (
                    went_back or self._has_cut_a_payment_short(path, at)
                )
            case "crash":
                return isinstance(node, Work) and node.parks and self._has_stalled(at)
            case "unmatched":
                # An item that is only added leaves every other its match, unless they share a link.
                return any(outer.shape in ("chord", "chunks") or _drops_an_item(one) for one, outer in around)
            case "inputs":
                return isinstance(node, FanOut) and node.checked and bool(own)
            case "changed":
                has_turned = any(is_under(one.about, path) and one.at < at for one in self._seen["fallback"])
                is_back = any(outer.shape in ("chord", "chunks") or _drops_an_item(one) for one, outer in around)
                return (
                    is_back
                    if "has come back" in error
                    else is_corrected or bool(own) or has_turned or self.is_excused(path)
                )
            case "missing":
                return bool(own)
            case "restored":
                return went_back
        return False

    def _has_stalled(self, at: float) -> bool:
        """Return whether a lease may have lapsed. Runs share their workers, so a fault in any of them will do."""
        return any(one.facts["fault"].kind in _STALLS and one.at < at for one in self._seen["fault"])

    def _has_cut_a_payment_short(self, path: str, at: float) -> bool:
        def count(kind: str) -> int:
            return sum(is_under(one.about, path) and one.at < at for one in self._seen[kind])

        return count("paying") > count("receipt")


def _parts(node: Chain | Group | Chord) -> dict[str, Node]:
    return {"1": node.header, "2": node.body} if isinstance(node, Chord) else node.parts


def _drops_an_item(change: Entry) -> bool:
    return not {*change.facts["before"]} <= {*change.facts["items"]}


def _covers(rewind: Entry, path: str) -> bool:
    """Return whether a rewind runs a path again."""
    return path in rewind.facts["paths"] or precedes(rewind.about, path)


def _overlaps(command: Entry, start: float, end: float) -> bool:
    """Return whether a command may have taken effect between two times. One with no answer may land late."""
    return command.at <= end and (command.facts["until"] if "answer" in command.facts else math.inf) >= start


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, list | tuple):
        for part in value:
            yield from _leaves(part)
    else:
        yield value

"""Checks when links start and commit, and what they are given."""

from collections.abc import Iterator
from itertools import pairwise

from simulator.history import Entry
from simulator.model.evidence import Evidence, Violation, overlaps
from simulator.scenario import FanOut, Group, Node, Work, lineage

_LIFT_A_CANCEL = ("resume", "rewind", "skip", "rerun", "accept_inputs", "undo", "redo")


def committed_links_stay_so(seen: Evidence) -> Iterator[Violation]:
    """Go by what the tasks saw: `task_success` comes only after a commit."""
    commits: dict[str, Entry] = {}
    for entry in seen.history.entries:
        if entry.kind in ("started", "committed") and (commit := commits.get(entry.about)):
            # An attempt that was claimed before the commit may still start, and can record nothing.
            is_again = entry.kind == "committed" or entry.facts["since"] > commit.at
            since = min(commit.facts["since"], entry.facts["since"])
            if is_again and not seen.may_be_undone(entry.about, since, entry.at):
                text = f"{entry.about} {entry.kind} again, after its commit at {commit.at:.3f}"
                yield Violation("a committed link stays so", text, entry.at)
        if entry.kind == "committed":
            commits[entry.about] = entry


def history_shows_no_repeat(seen: Evidence) -> Iterator[Violation]:
    """Go by the store's own history, which also has the commits that a crash hid from the tasks."""
    for run, final in seen.history.runs.items():
        committed, attempts = set(), set()
        for action, link, attempt in final.events:
            if action == "started":
                if link in committed:
                    yield Violation("a committed link stays so", f"the history of {run} has {link} start again")
                if (link, attempt) in attempts:
                    yield Violation("attempt numbers never repeat", f"{link} of {run} had attempt {attempt} twice")
                attempts.add((link, attempt))
            elif action in ("committed", "replaced", "skip"):
                committed.add(link)
            elif action == "rewind":
                committed.clear()


def stale_attempts_commit_nothing(seen: Evidence) -> Iterator[Violation]:
    """An attempt has lost its lease once another has claimed its link."""
    for commit in seen["committed"]:
        began = commit.facts["started"]
        is_stale = any(began < one.facts["since"] and one.at < commit.at for one in seen["started", commit.about])
        if is_stale and not seen.may_be_undone(commit.about, commit.facts["since"], commit.at):
            text = f"the attempt at {commit.about} from {began:.3f} committed after a later one had started"
            yield Violation("a stale attempt commits nothing", text, commit.at)


def cancels_hold(seen: Evidence) -> Iterator[Violation]:
    for cancel in (one for one in seen.commands("cancel") if "answer" in one.facts):
        lifts = [one for one in seen.commands(*_LIFT_A_CANCEL) if one.run == cancel.run]
        for start in seen["started"]:
            is_later = seen.run_of(start.about) == cancel.facts["on"] and start.facts["since"] > cancel.facts["until"]
            is_lifted = seen.went_back(cancel.at, start.at) or any(overlaps(one, cancel.at, start.at) for one in lifts)
            if is_later and not is_lifted:
                yield Violation("a cancel holds", f"{start.about} started after {cancel.at:.3f}", start.at)


def context_is_kept(seen: Evidence) -> Iterator[Violation]:
    for entry in (*seen["started"], *seen["errback"], *seen["signed"], *seen["child"], *seen["reversing"]):
        if entry.facts["tenant"] != seen.scenario.jobs[entry.run].tenant:
            who = f"the errback of {entry.about}" if entry.kind == "errback" else entry.about
            yield Violation("context is kept", f"{who} ran as {entry.facts['tenant']!r}", entry.at)


def inputs_are_right(seen: Evidence) -> Iterator[Violation]:
    """Each task returns its path. Celery has its own rules for nesting results, so they are compared flat."""
    for start in (one for one in seen["started"] if "received" in one.facts):
        received, before = tuple(_flatten(start.facts["received"])), _before(seen, start.about)
        left = _without_result(seen, *before, received) if before else {received}
        if () not in left and {"skipped", "failed"}.isdisjoint(received):
            yield Violation("inputs are right", f"{start.about} received {received}", start.at)


def _before(seen: Evidence, path: str) -> tuple[str, Node] | None:
    """Return the node whose result the task at a path receives."""
    for (outer, node), (inner, _) in reversed(list(pairwise(lineage(seen.scenario, path)))):
        label = inner[len(outer) + 1]
        if isinstance(node, FanOut):
            return (outer, FanOut(node.member, "group")) if label == "4" else None
        if not isinstance(node, Group) and (earlier := [one for one in node.parts if one < label]):
            return f"{outer}.{earlier[-1]}", node.parts[earlier[-1]]
        if getattr(node, "run", None):  # a child run is given nothing
            return None
    return None


def _without_result(seen: Evidence, path: str, node: Node, values: tuple[str, ...]) -> set[tuple[str, ...]]:
    """Return all that can be left of some values once a node's result is taken from their start."""
    match node:
        case Work() | FanOut(shape="chord"):
            return {values[1:]} if values[:1] == (path if isinstance(node, Work) else f"{path}.4",) else set()
        case FanOut():
            choices = [[(f"3.{item}", node.member) for item in items] for items in seen.lists_given(path)]
        case Group():
            choices = [[*node.parts.items()]]
        case _:
            choices = [[*node.parts.items()][-1:]]
    found = set()
    for parts in choices:
        left = {values}
        for label, part in parts:
            left = {after for rest in left for after in _without_result(seen, f"{path}.{label}", part, rest)}
        found |= left
    return found


def _flatten(value: object) -> Iterator[str]:
    if isinstance(value, list | tuple):
        for part in value:
            yield from _flatten(part)
    else:
        yield value


def answers_reach_their_links(seen: Evidence) -> Iterator[Violation]:
    """An operator's answer has the paths of the link that they looked at."""
    for answer in seen["answered"]:
        if answer.about not in answer.facts["value"] and not seen.went_back(0.0, answer.at):
            text = f"{answer.about} got the answer for {answer.facts['value'][0]}"
            yield Violation("an answer reaches only its link", text, answer.at)

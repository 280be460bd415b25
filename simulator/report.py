"""Writes a scenario and its history for a person to read."""

from collections import Counter
from collections.abc import Iterator

from simulator.faults import PROCESS
from simulator.history import Entry, History
from simulator.model.evidence import Violation
from simulator.scenario import Chain, Chord, FanOut, Group, Node, Scenario

_MAX_LINES = 60
_MAX_REPEATS = 6


def describe(scenario: Scenario, history: History, violation: Violation) -> str:
    """Return the canvases, and what happened up to a violation."""
    lines, said = [], Counter()
    for entry in history.entries:
        if entry.at <= violation.at and (words := _words(entry)):
            said[words] += 1
            if said[words] <= _MAX_REPEATS:  # as in a run that hangs
                lines.append(line(entry))
    if len(lines) > _MAX_LINES:
        half = _MAX_LINES // 2
        lines[half:-half] = [f"{'':9} ... {len(lines) - _MAX_LINES} lines. --history prints them all"]
    canvases = [text for run, job in scenario.jobs.items() for text in _outline(job.canvas, run)]
    canvases += [
        f"nobody answers {run} until {scenario.morning:g}" for run, job in scenario.jobs.items() if job.overnight
    ]
    settings = f"lease {scenario.lease:g} s, settle {scenario.settle:g} s"
    return "\n".join([*canvases, settings, "", *lines, "", f"Violated: {violation.invariant}. {violation.text}"])


def line(entry: Entry) -> str:
    return f"{entry.at:9.3f} {entry.who:18} {_words(entry) or f'{entry.about} {entry.kind}'}"


def _outline(node: Node, path: str) -> Iterator[str]:
    match node:
        case Chain() | Group() | Chord():
            yield f"{path:14} {'fused ' * getattr(node, 'fuse', False)}{type(node).__name__.lower()}{_options(node)}"
            for label, part in node.parts.items():
                yield from _outline(part, f"{path}.{label}")
        case FanOut():
            yield f"{path:14} fan-out ({node.shape}{', with ckpt_inputs' * node.checked}){_options(node)}"
            yield from _outline(node.member, f"{path}.3.*")
        case _:
            body = ", ".join(f"{name}={statement}" for name, statement in node.body.items()) or "nothing"
            signed = ", with its own apply_async" * node.signed
            notes = f"{', parks on a crash' * node.parks}{', with an errback' * node.errback}{signed}"
            yield f"{path:14} {body}{notes}{_options(node)}"


def _options(node: Node) -> str:
    given = {name: getattr(node, name, None) for name in ("limit", "concurrency", "tolerate")}
    given |= {"run": True} | vars(node.run) if getattr(node, "run", None) else {}
    undo = "" if getattr(node, "undo", None) is None else f", undo={node.undo}"
    return "".join(f", {name}={value}" for name, value in given.items() if value) + undo


def _words(entry: Entry) -> str | None:
    """Say what happened, or return None for an entry that only the model needs."""
    about, facts = entry.about, entry.facts
    match entry.kind:
        case "fault":
            kind, after, seconds = facts["fault"]
            side = ("after" if after else "before") if kind in PROCESS else "at"
            lasts = kind == "freeze" or kind.startswith(("late", "store", "repeated"))
            link = f" of {facts['link']}" if facts["link"] else ""
            return f"FAULT {kind}{f' ({seconds:g} s)' * lasts} {side} {facts['call']}{link}"
        case "command":
            options = (f"{name}={value!r}" for name, value in facts["options"].items())
            call = ", ".join([*map(repr, facts["arguments"]), *options])
            return f"{facts['on']}.{facts['action']}({call}): {facts.get('answer', 'no reply')}"
        case "started":
            return f"{about} starts" + (f" with {' '.join(facts['items'])}" if "items" in facts else "")
        case "paid":
            return f"PAID {about}, key {facts['key'][:8]}"
        case "failed":
            return f"{about} fails: {facts['error']}"
        case "errback":
            return f"the errback of {about} runs, for the task {facts['failed'][:8]}"
        case "stopped":
            return f"sees {about} " + (f"parked: {facts['cause']}" if facts["cause"] else "failed")
        case "list changed":
            return f"the list of {about} becomes {' '.join(facts['items']) or 'empty'}"
        case "went back":
            return f"the store goes back to {facts['to']:.3f}, and is marked"
        case "reversing":
            return f"the undo of {about} starts"
        case "ordered":
            return f"the transaction that sends {about} commits"
        case "answered":
            return f"{about} gets the answer for {' '.join(facts['value'])}"
        case "refused message":
            return f"the broker refuses a message of {facts['link']}"
        case "fallback":
            return f"{about} turns to a voucher"
        case "committed" | "declined" | "sent" | "abandoned" | "rolled back":
            return f"{about} is {entry.kind}"
    return None

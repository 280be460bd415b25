"""Checks that each piece of business is paid at most once, under its own key, and once in a run that succeeded."""

import math
from collections.abc import Iterator

from simulator.history import Entry, FinalLink
from simulator.model.evidence import Evidence, Violation
from simulator.scenario import FanOut, Loop, Node, Pay, PayUnguarded, Send, Statement, Work, is_under, letter, node_at


def paid_at_most_once(seen: Evidence) -> Iterator[Violation]:
    for payment in seen["paid"]:
        repeats = seen["paid", payment.about].index(payment)
        if repeats and repeats > _repeats_allowed(seen, payment):
            yield Violation("paid at most once", f"{payment.about} was paid {repeats + 1} times", payment.at)


def _repeats_allowed(seen: Evidence, payment: Entry) -> float:
    if seen.is_excused(payment.about):
        return math.inf
    path, _, name = payment.about.partition(":")
    rewinds = [one for one in seen.rewinds_of(path) if one.at < payment.at]
    losses = [loss for loss in seen["went back"] if loss.at < payment.at]
    statement = node_at(seen.scenario, path).body[name.partition("@")[0]]
    pay = statement.pay if isinstance(statement, Loop | Send) else statement
    # A run that a store lost whole is new to it, and only a receiver that knows the key can tell.
    lost_runs = sum(payment.run in loss.facts["lost"] for loss in losses)
    if isinstance(pay, PayUnguarded):
        return len(rewinds) + lost_runs
    # Nor can a store that went back know that a body had turned to a fallback.
    turns = seen["fallback", payment.about]
    lost_turns = sum(any(loss.facts["to"] <= turn.at <= loss.at for turn in turns) for loss in losses)
    # Pasting the same command again is not a second order.
    orders = {
        repr(one.facts["options"])
        for one in rewinds
        for _, effect in one.facts["options"].get("forget", ())
        if one.about == path and effect in (name, f"{name} voucher")
    }
    return len(orders) + lost_turns + lost_runs * (pay.receiver == "bare")


def keys_are_not_shared(seen: Evidence) -> Iterator[Violation]:
    owners: dict[str, str] = {}
    for payment in seen["paid"]:
        owner = owners.setdefault(payment.facts["key"], payment.about)
        if owner != payment.about and not seen.is_excused(payment.about):
            yield Violation("no key is shared", f"{payment.about} was paid under the key of {owner}", payment.at)
    for one in seen["receipt"]:
        business, receipt = one.about, one.facts["receipt"]
        is_own = receipt == business and any(payment.at <= one.at for payment in seen["paid", business])
        if not is_own and not seen.is_excused(business):
            yield Violation("no key is shared", f"{business} got a receipt that it had not earned: {receipt}", one.at)


def all_is_paid(seen: Evidence) -> Iterator[Violation]:
    for run, final in seen.history.runs.items():
        if final.state == "SUCCESS":
            links = {path: link for link in final.links for path in link.paths}
            for text in _unmet(seen, links, seen.scenario.jobs[run].canvas, run):
                yield Violation("paid in a run that succeeded", f"{run} succeeded, and {text}")


def _unmet(seen: Evidence, links: dict[str, FinalLink], node: Node, path: str) -> Iterator[str]:
    """Yield what a node should have done, and has not."""
    if not isinstance(node, Work | FanOut):
        for label, part in node.parts.items():
            yield from _unmet(seen, links, part, f"{path}.{label}")
    elif (link := links.get(path if isinstance(node, Work) else f"{path}.2")) is None:
        yield f"{path} is not among its links"
    elif link.skipped:
        if not any(skip.about in link.paths for skip in seen.commands("skip")):
            yield f"{path} was skipped, and nobody asked"
    elif isinstance(node, FanOut):
        members = {name[len(path) + 3] for name in links if is_under(name, f"{path}.3")}
        if members not in map(set, seen.lists_given(path)):
            yield f"the members of {path}, {sorted(members)}, are no list that it was given"
        for member in sorted(members):
            yield from _unmet(seen, links, node.member, f"{path}.3.{member}")
    else:
        for name, statement in node.body.items():
            if not _is_paid(seen, f"{path}:{name}", statement) and not seen.is_excused(path):
                yield f"{path}:{name} was not paid"


def _is_paid(seen: Evidence, business: str, statement: Statement) -> bool:
    match statement:
        case Loop():
            lists = (one.facts["items"] for one in seen["looping", business])
            return any(all(seen["paid", f"{business}@{letter(item)}"] for item in items) for items in lists)
        case Pay(fallback="give up") if seen["declined", business]:
            return True
        case Pay() | PayUnguarded() | Send():
            return bool(seen["paid", business])
    return True

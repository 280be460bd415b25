"""Matches the members of a link's replacement with those of its earlier ones, so that each keeps its name and keys."""

import hashlib
import json
import re
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from celery_ckpt.errors import InvalidChain
from celery_ckpt.model.commands import Plan
from celery_ckpt.model.graph import JOIN_PREFIX
from celery_ckpt.model.names import MAX_NAME, is_name
from celery_ckpt.model.records import Link

# The links that replans have dropped are kept as the members of this, which is no link's name.
PLAN = "#plan"


@dataclass(frozen=True, kw_only=True)
class Member:
    """What is kept of a link that a rewind or a replan has dropped, or may drop. This is a stored format."""

    name: str
    task: str
    after: Sequence[str] = ()  # until it has an identity
    options: str = ""  # likewise, in base64
    identity: str | None = None  # the digest of its task, arguments, headers and its predecessors' identities
    lineage: str | None = None  # of its identity, the queues up to it, and the lineages of the links that follow it
    attempts: int = 0
    epoch: int = 0
    spent: bool = False
    done: bool = False  # it has once run to its end, with all its own members
    unmatched: bool = False
    by_hand: bool = False  # it is `unmatched` because a redo has found it, or its undo, skipped
    suspect: bool = False
    resolved: str | None = None
    begun: str | None = None
    child: str | None = None
    undo_options: str = ""  # its options in base64, once it has had an attempt, for an undo
    # Of the link's replacements, counted from 0: the one with which it last came in, and the last that it was in.
    since: int = 0
    last: int = 0
    extra: str | None = None  # a later release's fields

    @property
    def is_reserved(self) -> bool:
        """Whether its name may never go to another member."""
        return self.spent or self.unmatched


Members = dict[str, Member]


def as_member(link: Link) -> Member:
    """Return a link's name, task and predecessors as a member that has done nothing."""
    return Member(name=link.name, task=link.plan.task, after=link.plan.after)


def spent_among(links: Sequence[Link]) -> set[str]:
    """Return the names of the links that are spent, or have a spent member. Parents must come first."""
    spent: set[str] = set()
    for link in reversed(links):
        if link.is_spent or link.name in spent:
            spent.update((link.name, link.plan.parent or link.name))
    return spent


def unfinished_among(links: Sequence[Link]) -> set[str]:
    """Return the names of the links that have not run to their end, or have such a member. Parents must come first."""
    unfinished: set[str] = set()
    for link in reversed(links):
        if link.skipped or not link.committed or link.name in unfinished:
            unfinished.update((link.name, link.plan.parent or link.name))
    return unfinished


def record_progress(
    members: Members,
    links: Iterable[Link],
    spent: Collection[str],
    unfinished: Collection[str],
    by_hand: Collection[str] = (),
) -> Members:
    """Return the members, with what these links have done."""
    # A join is needed only to work out the first identities.
    needs_joins = not any(member.identity for member in members.values())
    members = {name: member for name, member in members.items() if not name.startswith(JOIN_PREFIX)}
    for link in links:
        if link.plan.kind != "join" or needs_joins:
            members[link.name] = replace(
                members.get(link.name) or replace(as_member(link), options=b64encode(link.plan.options).decode()),
                attempts=link.attempts_when_restarted,
                epoch=link.epoch,
                spent=link.name in spent,
                done=link.name not in unfinished or (link.name in members and members[link.name].done),
                unmatched=link.unmatched is not None or link.name in by_hand,
                by_hand=link.name in by_hand
                or bool(link.unmatched and link.name in members and members[link.name].by_hand),
                suspect=bool(link.suspect),
                resolved=link.resolved,
                begun=link.begun,
                child=link.plan.child,
                undo_options=b64encode(link.plan.options).decode() if link.attempts else "",
            )
    return members


def identify(
    links: Sequence[Member], arguments: Mapping[str, str], known: Mapping[str, str], queues: Mapping[str, object]
) -> Members:
    """Work out each task's identity, unless it is `known`, and its lineage, from digests of their `arguments`."""
    identities: dict[str, str] = {}
    routes: dict[str, str] = {}
    for link in links:
        before = sorted(identities.get(name, "") for name in link.after)
        identities[link.name] = known.get(link.name) or _digest(link.task, arguments.get(link.name), before)
        routes[link.name] = _digest(queues.get(link.name), sorted(routes.get(name, "") for name in link.after))
    found: list[Member] = []
    following: dict[str, list[str]] = defaultdict(list)
    for link in reversed(links):
        if not link.name.startswith(JOIN_PREFIX):
            lineage = _digest(identities[link.name], routes[link.name], sorted(following[link.name]))
            found.append(Member(name=link.name, task=link.task, identity=identities[link.name], lineage=lineage))
            for name in link.after:
                following[name].append(lineage)
    return {member.name: member for member in reversed(found)}


def match_members(earlier: Members, new: Members, named: Collection[str]) -> dict[str, str]:
    """Map the name of each new member that has a match to the name of that match."""
    found = {name: name for name in named if name in earlier}
    # Of equal members, first those that have the same queues and are followed by the same work.
    kinds: tuple[Callable[[Member], str | None], ...] = (lambda one: one.lineage, lambda one: one.identity)
    for kind_of in kinds:
        taken = set(found.values())
        free = _group_by((one for one in earlier.values() if one.name not in taken), kind_of)
        unmatched = (one for one in new.values() if one.name not in found and one.name not in named)
        for kind, wanting in _group_by(unmatched, kind_of).items():
            # Where fewer are wanted than there were, those that have done their work stay.
            chosen = {one.name for one in sorted(free[kind], key=lambda one: not one.is_reserved)[: len(wanting)]}
            in_order = (one.name for one in free[kind] if one.name in chosen)
            found.update(zip((one.name for one in wanting), in_order, strict=False))
    return found


def fresh_names(wanted: Iterable[str], taken: Collection[str]) -> dict[str, str]:
    """Map each wanted name to itself or, if it is taken, to the next free one of its task."""
    used, numbers, names = set(taken), Counter[str](), {}
    for first_choice in wanted:
        name, stem = first_choice, stem_of(first_choice)
        while name in used:
            numbers[stem] += 1
            name = f"{stem}#{numbers[stem] + 1}"
        if not is_name(name):
            raise InvalidChain(f"Its next free name has over {MAX_NAME} characters. Set ckpt_name.", link=first_choice)
        names[first_choice] = name
        used.add(name)
    return names


def stem_of(name: str) -> str:
    """Return a link's name without the number of a repeat."""
    return re.sub(r"#\d+$", "", name)


def has_own_name(link: Member) -> bool:
    """Return whether a member has a name of the user's choosing, and not one made from its task's."""
    usual = "/" + link.task.rpartition(".")[2]
    return bool(link.task) and not (link.name.endswith(usual) or stem_of(link.name).endswith(usual))


def rename_links(plan: Plan, names: Mapping[str, str]) -> Plan:
    """Return the plan with links renamed, wherever their names appear."""

    def new(name: str) -> str:
        return names.get(name, name)

    def rename(link: Link) -> Link:
        after, successors = tuple(map(new, link.plan.after)), tuple(map(new, link.plan.successors))
        groups = tuple(one._replace(last=new(one.last)) for one in link.plan.groups)
        planned = replace(link.plan, after=after, successors=successors, groups=groups)
        return replace(link, name=new(link.name), plan=planned)

    calls = {new(name): call for name, call in plan.calls.items()}
    return replace(plan, links=tuple(map(rename, plan.links)), calls=calls, last=new(plan.last))


def inherit_counts(link: Link, member: Member | None) -> Link:
    """Give a new link the counts of the one that had its name, so that no attempt's number or epoch repeats."""
    if member is None:
        return link
    link = replace(link, attempts=member.attempts, epoch=member.epoch, spent=member.spent, begun=member.begun)
    return replace(link, suspect=member.suspect or None, resolved=member.resolved)


def _group_by(members: Iterable[Member], kind_of: Callable[[Member], str | None]) -> dict[str | None, list[Member]]:
    groups = defaultdict(list)
    for member in members:
        groups[kind_of(member)].append(member)
    return groups


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, separators=(",", ":")).encode()).hexdigest()[:32]

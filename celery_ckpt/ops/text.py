"""Formats values for a person to read, and suggests the commands that would move a run on."""

import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice

from celery_ckpt.model.records import NEEDS_ANSWER
from celery_ckpt.model.tags import checked_tags
from celery_ckpt.ops.details import RunDetails
from celery_ckpt.ops.views import LinkStatus, RunStatus

_MAX_ADVICE = 7


def printable(value: object) -> str:
    """Spell out a value's control characters, so that users' text cannot drive a terminal or reorder a line."""
    if value is None:
        return "-"
    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%dT%H:%M:%SZ")
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def printable_lines(text: str) -> str:
    """Make text printable, keeping its line breaks."""
    return "\n".join(map(printable, text.rstrip("\n").split("\n")))


def format_duration(seconds: float | None) -> str:
    """Format seconds in the largest unit that suits them."""
    if seconds is None:
        return "-"
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size * (1 if size == 1 else 2):
            return f"{seconds / size:.{seconds < 10 * size:d}f} {unit}"
    return f"{max(seconds, 0) * 1000:.0f} ms"


def count_of(number: int, noun: str) -> str:
    """Format a count with its noun, as in "1,200 runs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_size(count: int) -> str:
    """Format a number of bytes."""
    for unit, each in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= each:
            return f"{count / each:.1f} {unit}"
    return f"{count} B" if count else "-"


def duration_of(link: LinkStatus, now: datetime) -> str:
    """Format how long a link's last attempt took, or has taken so far."""
    if link.started_at is None or link.skipped:  # which has ended at the skip
        return "-"
    return format_duration(((link.finished_at or now) - link.started_at).total_seconds())


def progress_of(link: LinkStatus) -> str:
    """Format a link's progress, as in "1,200 of 5,000"."""
    if link.progress is None:
        return "-"
    return " of ".join(f"{figure:,}" for figure in link.progress if figure is not None)


def note_on(link: LinkStatus) -> str:
    """Say what a link's state leaves out, or return the empty string."""
    if link.tolerated or link.bypassed:
        return "tolerated" if link.tolerated else "bypassed"
    if link.skipped:
        return f"skipped at {printable(link.finished_at)}"
    if link.blocked_by:
        return f"for {link.blocked_by}"
    return f"for run {link.child_run}" if link.child_run and link.state == "WAITING" else ""


def facts_about(status: RunStatus) -> list[str]:
    """Describe a run's tags, its exclusive text and its deadline, if it has them."""
    facts = [f"tags: {format_tags(status.tags)}"] if status.tags else []
    facts += [] if status.exclusive is None else [f"exclusive: {printable(status.exclusive)}"]
    if status.deadline:
        facts.append(f"deadline: {printable(status.deadline)}{', overdue' if status.overdue else ''}")
    return facts


def format_tags(tags: Mapping[str, str]) -> str:
    """List tags as KEY=VALUE."""
    return printable(", ".join(f"{key}={value}" for key, value in tags.items()))


def parse_tags(text: str) -> dict[str, str]:
    """Read KEY=VALUE, or a JSON object, which can have a key with = in it. Raise `ValueError` for anything else."""
    with suppress(json.JSONDecodeError, RecursionError):
        if isinstance(tags := json.loads(text), dict) and tags:
            return checked_tags(tags)
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r:.60} is no tag. Write it as KEY=VALUE.")
    return checked_tags({key: value})


def format_names(names: tuple[str, ...] | list[str], limit: int = 20) -> str:
    """List up to `limit` names, and count the rest."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return (printable(", ".join(names[:limit])) or "nothing") + more


def by_urgency(links: tuple[LinkStatus, ...]) -> list[LinkStatus]:
    """Sort links with those that need a person first, for a run that is too large to show whole."""
    order = ("PARKED", "FAILURE", "IGNORED", "STARTED", "WAITING", "QUEUED", "SUCCESS", "PENDING")
    return sorted(links, key=lambda link: order.index("IGNORED" if link.tolerated else link.state))


@dataclass(frozen=True)
class Advice:
    """A command, and when to use it."""

    when: str
    command: str


def next_steps(details: RunDetails, app_name: str) -> list[Advice]:
    """Return the commands that could move a run on. Each names its attempt, so it cannot answer a later question."""
    status = details.status
    counted = [link for link in status.links if (link.undoes is not None) == status.undoing and not link.tolerated]

    def advice(when: str, action: str, *words: str, options: str = "") -> Advice:
        dashes = ["--"] if any(word.startswith("-") for word in (status.id, *words)) else []
        parts = [
            "celery -A",
            _shell_quote(app_name),
            "ckpt",
            action,
            options,
            *dashes,
            *map(_shell_quote, (status.id, *words)),
        ]
        return Advice(when, " ".join(filter(None, parts)))

    def answer(when: str, action: str, link: LinkStatus, *more: str, options: str = "") -> Advice:
        return advice(when, action, link.name, *more, options=f"{options} --attempt {link.attempts}".strip())

    def each() -> Iterator[Advice]:
        for lists in details.unmatched:
            if len(lists.new) > 1:
                when = f"If all {len(lists.new):,} unmatched members are new"
                yield advice(when, "rerun", lists.link, options=f"--all --attempt {lists.attempt}")
        for link in counted:
            if link.doubt and link.state in ("PARKED", "FAILURE"):
                effect = link.doubt.effect
                yield answer(
                    "If it happened, with its result", "resolve", link, effect, options="--happened --value null"
                )
                yield answer("If it did not happen", "resolve", link, effect, options="--not-happened")
            elif link.parked_by == "crash":
                yield answer("If its work was not done", "rerun", link)
                yield answer("If its work was done, with its result", "skip", link, options="--value null")
            elif link.parked_by == "no return":
                yield advice("To reverse what can be", "undo")
            elif link.parked_by == "unmatched" and status.undoing:
                yield answer("If the skipped link's work was done", "rerun", link)
                yield answer("If there is nothing to reverse", "skip", link, options="--value null")
            elif link.parked_by == "unmatched":
                yield answer("If it is new, or is still to be done", "rerun", link)
                yield answer("If it is not, with its result", "skip", link, options="--value null")
            elif link.parked_by == "sends":
                yield answer("If what it sends is new", "rerun", link)
                yield answer("If it is not, with its result", "skip", link, options="--value null")
            elif link.parked_by == "additions":
                yield answer("To add the earlier members and the new ones", "rerun", link)
                yield answer("To add only the new ones", "rewind", link)
            elif link.parked_by == "restored":
                yield answer("If its list is as it was before the store went back", "rerun", link)
            elif link.parked_by == "missing":
                yield answer("To go on without the item", "rerun", link)
            elif link.result_lost:
                yield answer("Its work is done. To go on, with its result", "skip", link, options="--value null")
            elif link.parked_by == "inputs":
                yield answer("To use the new inputs", "rewind", link)
                yield answer("To keep the old result", "accept-inputs", link)
            elif link.parked_by == "changed":
                yield answer("To start the link again; add --forget LINK NAME to repeat an effect", "rewind", link)
            elif link.state == "IGNORED":
                yield answer("To run it again", "rewind", link)
            elif link.awaits and link.awaits.expects not in (None, "bool") and status.state != "REVOKED":
                which = f"--link={_shell_quote(link.name)} --attempt {link.attempts} --value null"
                yield advice(f"To answer, with a {link.awaits.expects}", "signal", link.awaits.signal, options=which)
            elif link.awaits and status.state != "REVOKED":
                which = f"--link={_shell_quote(link.name)} --attempt {link.attempts}"
                yield advice("To say yes", "approve", options=which)
                yield advice("To say no", "reject", options=which)

    if status.state == "UNDONE":
        return [advice("To start it again, with new keys where it was reversed", "redo")]
    found = [] if status.state == "SUCCESS" else list(islice(each(), _MAX_ADVICE))
    if status.tolerated:
        found.append(advice("To run its tolerated members again", "resume", options="--tolerated"))
    resumable = (link.state == "FAILURE" or link.parked_by not in (None, *NEEDS_ANSWER) for link in counted)
    if status.state == "REVOKED":
        return [*found, advice("To go on", "resume")]
    if any(link.result_lost for link in counted) and status.state != "SUCCESS":
        return [*found, advice("To do its work again, once the cause is fixed", "resume")]
    if status.state != "SUCCESS" and (any(resumable) or (status.state == "PARKED" and not found)):
        return [advice("Once the cause is fixed", "resume"), *found]
    return found


def _shell_quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # Bash, zsh and recent POSIX shells read this, and it puts no control character on the screen.
    escaped = (
        c if c.isprintable() and c not in "\\'!" else "".join(f"\\{byte:03o}" for byte in c.encode()) for c in word
    )
    return f"$'{''.join(escaped)}'"

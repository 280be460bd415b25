"""What to type next, quoted for a shell."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from celery_ckpt.ops.views import LinkStatus, RunStatus

_MAX_ADVICE = 6


@dataclass(frozen=True)
class Advice:
    when: str
    command: str


def next_steps(status: RunStatus, app_name: str) -> list[Advice]:
    def advice(when: str, action: str, link: LinkStatus | None = None, *more: str, options: str = "") -> Advice:
        words = [status.id, *([link.name] if link and action not in ("approve", "reject") else []), *more]
        if any(word.startswith("-") for word in words):
            words.insert(0, "--")
        parts = ["celery -A", quoted(app_name), "ckpt", action, options, *map(quoted, words)]
        return Advice(when, " ".join(filter(None, parts)))

    def each() -> Iterator[Advice]:
        for link in status.links:
            if link.doubt and link.state in ("PARKED", "FAILURE"):
                effect = link.doubt.effect
                yield advice(
                    "If it happened, with its result", "resolve", link, effect, options="--happened --value null"
                )
                yield advice("If it did not happen", "resolve", link, effect, options="--not-happened")
            elif link.parked_by == "crash":
                yield advice("If its work was not done", "rerun", link)
                yield advice("If its work was done, with its result", "skip", link, options="--value null")
            elif link.parked_by == "inputs":
                yield advice("To use the new inputs", "rewind", link)
                yield advice("To keep the old result", "accept-inputs", link)
            elif link.parked_by == "changed":
                yield advice("To start the link again; add --forget LINK NAME to repeat an effect", "rewind", link)
            elif link.state == "IGNORED":
                yield advice("To run it again", "rewind", link)
            elif link.awaits and status.state != "REVOKED":
                # The attempt ties the answer to the subject that was shown.
                which = f"--link={quoted(link.name)} --attempt {link.attempts}"
                yield advice("To say yes", "approve", link, options=which)
                yield advice("To say no", "reject", link, options=which)

    found = [] if status.state == "SUCCESS" else list(islice(each(), _MAX_ADVICE))
    resumable = (
        link.state == "FAILURE" or link.parked_by not in (None, "crash", "inputs", "doubt") for link in status.links
    )
    if status.state == "REVOKED":
        return [*found, advice("To go on", "resume")]
    if status.state != "SUCCESS" and (any(resumable) or (status.state == "PARKED" and not found)):
        return [advice("Once the cause is fixed", "resume"), *found]
    return found


def quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # Bash, zsh and recent POSIX shells read this, and it puts no control character on the screen.
    escaped = (
        c if c.isprintable() and c not in "\\'!" else "".join(f"\\{byte:03o}" for byte in c.encode()) for c in word
    )
    return f"$'{''.join(escaped)}'"

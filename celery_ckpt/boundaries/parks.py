"""Parks a link before a write that could pay twice, and tells the operator what to do."""

from functools import partial
from typing import NoReturn

from celery_ckpt.boundaries.journal import Journal
from celery_ckpt.model.boundaries import WRITES, Boundary
from celery_ckpt.model.commands import Outcome
from celery_ckpt.model.members import as_member, has_own_name


def park_unless_safe_to_start(journal: Journal, name: str) -> None:
    """Make the checks that come before every effect and atomic block that is not on record as done."""
    park_if_in_doubt(journal, f" So {name!r} may not start.", but=name)
    _park_if_list_lost(journal)
    _park_if_suspect(journal, name)


def park_if_in_doubt(journal: Journal, consequence: str, *, but: str | None = None) -> None:
    """Park if the link has a write whose outcome is not known, other than the one named `but`.

    One that a person has resolved as done is not known to the body until that comes back to it.
    """
    if journal.doubt not in (None, but):
        journal.end(doubt_outcome(journal, consequence))
    if journal.resolved is not None:
        journal.park(
            "changed",
            f"{journal.resolved!r} was resolved as done, and the body has gone another way, as it may after a retry."
            f"{consequence} If its work is done, call skip({journal.link!r}, value=...). To run it with its first "
            f"arguments, call rewind({journal.link!r}). To let it go this way too, call rerun({journal.link!r}).",
        )


def _park_if_list_lost(journal: Journal) -> None:
    """Park a member that is named by its place in a list, if a store that went back may have lost another list."""
    link, run = journal.attempt.link, journal.attempt.run
    if link.plan.parent is None or not (mark := journal.restore_mark()).covers(run) or (link.rerun_at or 0.0) > mark.at:
        return
    while link.plan.parent:
        [parent] = journal.retrying(partial(journal.engine.store.read, run.id, [link.plan.parent])).links
        if (parent.finished_at or 0.0) > mark.at and not has_own_name(as_member(link)):
            journal.park(
                "restored",
                f"The store has gone back, and may have lost an earlier replacement of {parent.name!r}. If that had "
                "another list, this member has another's keys. If the list is the same, or there was none, call "
                f"rerun({journal.link!r}), or rerun(all=True). If not, cancel, and send the rest as a new run.",
            )
        link = parent


def _park_if_suspect(journal: Journal, name: str) -> None:
    """Park a member that has come back in place of its correction, before it makes a write that it never made."""
    if journal.attempt.link.suspect:
        journal.park(
            "changed",
            f"It has come back to its list in place of a member that has begun its work, and may be another form of "
            f"that. So {name!r} may not start. If it is other business, call rerun({journal.link!r}). If not, call "
            f"skip({journal.link!r}, value=...).",
        )


def park_if_passed_over(journal: Journal, stored: Boundary | None) -> None:
    """Park before calling an effect again if a later attempt went another way, and made a write that this one has not.

    A resume or a rewind starts the count of retries again, so a body that retried into a fallback comes back here.
    """
    if stored is None or (stored.kind, stored.state) != ("effect", "void") or journal.loops:
        return
    if journal.attempt.link.last_write == stored.name:  # as on any plain retry, which is spared the listing
        return
    writes = partial(journal.engine.store.list_boundaries, journal.attempt.run_id, [journal.link], WRITES)
    for other in journal.retrying(writes):
        may_be_done = other.state in ("done", "open")
        if may_be_done and other.at > stored.at and other.place is None and other.name not in journal.used:
            journal.park(
                "changed",
                f"{stored.name!r} did not happen, and a later attempt went on to {other.name!r}, which may be its "
                f"fallback. If so, call skip({journal.link!r}, value=...). If not, call rewind({journal.link!r}, "
                f"forget=[({journal.link!r}, {stored.name!r})]).",
            )


def doubt_outcome(journal: Journal, consequence: str) -> Outcome:
    """Return the outcome that parks the link over its doubt, with advice for the operator."""
    name, attempt = journal.doubt or "", journal.attempt.link.attempts
    intent = journal.read_boundary((journal.link, name)).found.get((journal.link, name))
    if intent and intent.kind == "atomic":
        return journal.park_outcome(
            "doubt",
            f"The block {name!r} may or may not have committed.{consequence} When its database answers, resume "
            f"the run, or call resolve({journal.link!r}, {name!r}, ..., attempt={attempt}), which asks it too.",
        )
    if intent and intent.at == journal.restore_mark().at:
        consequence = f" The store has gone back, and may have lost its record.{consequence}"
    return journal.park_outcome(
        "doubt",
        f"The effect {name!r}, with the key {journal.key(name, intent.generation if intent else 0)}, may or may not "
        f"have happened.{consequence} Ask its receiver, then call "
        f"resolve({journal.link!r}, {name!r}, happened=True, value=...) or happened=False. Pass attempt={attempt}.",
    )


def park_changed(journal: Journal, name: str) -> NoReturn:
    """Park the link, because an effect or block that has happened is now met with other arguments."""
    journal.park(
        "changed",
        f"{name!r} has already happened, with other arguments. Put them back and resume, or, to do it again under a "
        f"new key, call rewind({journal.link!r}, forget=[({journal.link!r}, {name!r})]).",
    )

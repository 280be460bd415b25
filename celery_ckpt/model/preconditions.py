"""Refuses an operator's action if the run or its link has moved on from what the operator saw."""

from collections.abc import Collection, Sequence
from datetime import datetime, timezone

from celery_ckpt.errors import InvalidAction
from celery_ckpt.model.actions import find_link, refusal
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.records import Event, Link, Snapshot


def refuse_reversed(snapshot: Snapshot, name: str) -> None:
    """Refuse an action on a link that an undo has left behind."""
    if snapshot.run.undo is not None and (link := find_link(snapshot, name)).plan.undoes is None:
        raise refusal(snapshot, link, "Its run goes forward no more. Once that is undone, redo() starts it again.")


def check_attempt(snapshot: Snapshot, name: str, attempt: object) -> None:
    """Refuse an answer that was given for another attempt than the link's last."""
    link = find_link(snapshot, name)
    if type(attempt) is not int:
        raise refusal(snapshot, link, f"An attempt is a whole number, not {attempt!r:.40}.")
    if attempt != link.attempts:
        raise refusal(
            snapshot, link, f"It has moved on since attempt {attempt}: its last is {link.attempts}. Look at it again."
        )


def check_unanswered(snapshot: Snapshot, name: str) -> None:
    """Refuse a rewind for an attempt whose question was settled with no further attempt, so under the same number."""
    link = find_link(snapshot, name)
    if link.skipped or (link.state == "SUCCESS" and link.result.attempt is not None):
        why = "It has been skipped, or its inputs accepted. To run it again all the same, rewind with no attempt."
        raise refusal(snapshot, link, why)


def check_waiting(snapshot: Snapshot, name: str) -> None:
    """Refuse a signal for an attempt that neither waits nor still runs. It would be kept for a later question."""
    link = find_link(snapshot, name)
    if link.state != "STARTED" and not _wait_of(snapshot, link):
        raise refusal(snapshot, link, "It is not waiting for an answer. Look at it again.")


def check_answers(snapshot: Snapshot, name: str, awaited: str) -> None:
    """Refuse a signal for a link's present wait that has expired, or that has another digest."""
    link = find_link(snapshot, name)
    if wait := _wait_of(snapshot, link):
        if wait.until is not None and snapshot.now >= wait.until:
            raise refusal(snapshot, link, "Its wait has expired, so no answer counts. To ask again, rewind to it.")
        if wait.digest != awaited:
            why = "It waits for another name or subject, or its subject cannot be read here."
            raise refusal(snapshot, link, f"{why} Call run.signal() with the very subject, where the app's code runs.")


def _wait_of(snapshot: Snapshot, link: Link) -> Boundary | None:
    awaited = snapshot.boundaries.get((link.name, link.awaits or ""))
    return awaited if awaited and awaited.kind == "wait" else None


def check_untouched(snapshot: Snapshot, since: Sequence[Event], links: Collection[str | None]) -> None:
    """Refuse an action if one of these events is about one of its links, or about the whole run."""
    touched = {None, *links}
    if moved := next((event for event in since if event.link in touched), None):
        when = datetime.fromtimestamp(moved.at, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
        message = f"It has moved on since it was shown: {moved.action} by {moved.who} at {when}. Look at it again."
        raise InvalidAction(message, run_id=snapshot.run.id, link=moved.link)

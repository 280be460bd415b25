"""Checks that a link's inputs are unchanged, and that the results which it uses have not expired."""

from dataclasses import replace

from celery_ckpt.engine.attempt import Attempt
from celery_ckpt.engine.outcomes import error_outcome
from celery_ckpt.errors import RunParked
from celery_ckpt.model.commands import ExpiredResult, Outcome, Result
from celery_ckpt.model.records import Event
from celery_ckpt.payload.codec import headers_of
from celery_ckpt.payload.digest import digest
from celery_ckpt.payload.failures import Failure

UNAVAILABLE = "unavailable"


def fingerprint(attempt: Attempt) -> str | None:
    """Return the digest of what the task's `ckpt_inputs` gives now, or None if it has no such function."""
    function = attempt.options.inputs
    return None if function is None else digest(function(*attempt.args, **attempt.kwargs))


def compare_inputs(attempt: Attempt) -> tuple[str | None, Outcome | None]:
    """Return the inputs' fingerprint, and an outcome that parks the link if it did work under another."""
    link, why = attempt.link, "have changed"
    try:
        found = fingerprint(attempt)
    except Exception as error:
        found, why = UNAVAILABLE, f"cannot be read ({Failure.of(error).summary})"
    if found is None or link.result.fingerprint in (None, found):
        return found, None
    parked = RunParked(
        f"Its inputs {why} since it read them. To use the new ones, call rewind({link.name!r}). To keep what it "
        f"made of the old ones, call accept_inputs({link.name!r}).",
        run_id=attempt.run_id,
        link=link.name,
    )
    return found, replace(error_outcome("PARKED", "parked", link, parked, parked_by="inputs"), offered=found)


def recheck_inputs(attempt: Attempt) -> None:
    """Recheck a committed link's inputs without running it. Park it if they have changed."""
    passed = Outcome(state="SUCCESS", event=Event("checked", attempt.link.worker or ""))
    attempt.finish(compare_inputs(attempt)[1] or passed)


def expiry_outcome(attempt: Attempt, result: Result) -> Outcome | None:
    """Return an outcome that waits for a renewal if a value in the result has expired, or else None.

    A value that was renewed for this link is used however old it is.
    """
    for header in headers_of(result):
        known = attempt.engine.catalog(header["task"]) if "task" in header else None
        ttl = known.options.ttl if known else header.get("ttl")
        too_old = ttl is not None and header["at"] + ttl <= attempt.now() and not header.get("each")
        if too_old and (attempt.link.asked_at is None or header["at"] < attempt.link.asked_at):
            event = Event("waiting", attempt.link.worker or "", f"the result of {header['link']!r} has expired")
            return Outcome(state="WAITING", event=event, need=ExpiredResult(header["link"], header.get("attempt")))
    return None

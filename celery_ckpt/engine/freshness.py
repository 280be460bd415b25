"""Whether what a link rests on still holds: the documents that were read, and results that have a time to live."""

from dataclasses import replace
from typing import Any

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
    function: Any = attempt.options.inputs
    return None if function is None else digest(function(*attempt.args, **attempt.kwargs))


def compare_inputs(attempt: Attempt) -> tuple[str | None, Outcome | None]:
    """The fingerprint now, and how the attempt must end if the link has done work under another."""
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
    """All of an attempt at a committed link whose inputs are to be checked."""
    passed = Outcome(state="SUCCESS", event=Event("checked", attempt.link.worker or ""))
    attempt.finish(compare_inputs(attempt)[1] or passed)


def expiry_outcome(attempt: Attempt, result: Result) -> Outcome | None:
    """How the attempt must end if a value in the result is too old. One made for this link is used however old."""
    for header in headers_of(result):
        known = attempt.engine.catalog(header["task"]) if "task" in header else None
        ttl = known.options.ttl if known else header.get("ttl")
        too_old = ttl is not None and header["at"] + ttl <= attempt.now() and not header.get("each")
        if too_old and (attempt.link.asked_at is None or header["at"] < attempt.link.asked_at):
            event = Event("waiting", attempt.link.worker or "", f"the result of {header['link']!r} has expired")
            return Outcome(state="WAITING", event=event, need=ExpiredResult(header["link"], header.get("attempt")))
    return None

"""Builds the outcomes of attempts that leave no result: failures, crashes and parks."""

from dataclasses import replace

from celery_ckpt.engine.core import Engine, current_user
from celery_ckpt.errors import LinkFailed, RunParked
from celery_ckpt.model.commands import Outcome
from celery_ckpt.model.names import clean_text
from celery_ckpt.model.records import Event, Link, OutboxEntry, ParkCause, RunRecord
from celery_ckpt.model.states import LinkState
from celery_ckpt.model.transitions import stop_unsent
from celery_ckpt.payload.failed import Failed
from celery_ckpt.payload.failures import Failure


def error_outcome(
    state: LinkState,
    action: str,
    link: Link,
    error: BaseException | None,
    *,
    parked_by: ParkCause | None = None,
    crashed: bool = False,
    result_lost: bool = False,
) -> Outcome:
    """Return an outcome that puts the link in `state`, with the error in its history."""
    failure = None if error is None else Failure.of(error)
    why, stored = (clean_text(failure.summary), failure.encode()) if failure else (None, None)
    event = Event(action, link.worker or "", why, error=stored)
    return Outcome(state=state, event=event, parked_by=parked_by, crashed=crashed, result_lost=result_lost)


def encrypt_event(engine: Engine, event: Event) -> Event:
    """Encrypt an event's error if the app encrypts, and drop the summary that would give it away."""
    if event.error is None or engine.codec.cipher is None:
        return event
    return replace(event, why=None, error=engine.codec.encrypted(event.error))


def no_result_outcome(run_id: str, link: Link, action: str, error: BaseException, *, returned: bool = False) -> Outcome:
    """Return the outcome of a body that timed out, or `returned` a value that could not be stored."""
    if link.park_on_crash and link.revisit != "check":
        return _park_without_result(run_id, link, action, Failure.of(error).summary)
    return error_outcome("FAILURE", action, link, error, result_lost=returned)


def has_lost_result(engine: Engine, link: Link) -> bool:
    """Return whether a link has done its work, and failed only because its result could not be stored."""
    if link.state != "FAILURE" or link.result.lost is not None:
        return link.state == "FAILURE" and bool(link.result.lost)
    # Format 1 said so only in the error.
    failure = Failure.decode(link.error, engine.codec)
    return failure.type == "UnstorableValue" and "he result cannot be stored" in failure.message


def restore_outcome(run_id: str, link: Link) -> Outcome:
    """Return the outcome that parks a link which may have run in the time that the store has lost."""
    return _park_and_ask(run_id, link, "parked", "The store has gone back, so it may have run,")


def _park_without_result(run_id: str, link: Link, action: str, cause: str, *, crashed: bool = False) -> Outcome:
    return _park_and_ask(run_id, link, action, f"An attempt left no result ({cause[:1000]})", crashed=crashed)


def _park_and_ask(run_id: str, link: Link, action: str, why: str, *, crashed: bool = False) -> Outcome:
    parked = RunParked(
        f"{why} and ckpt_on_crash is 'park'. Check whether its work was done. "
        f"If so, call skip({link.name!r}, value=...); if not, rerun({link.name!r}). Pass attempt={link.attempts}.",
        run_id=run_id,
        link=link.name,
    )
    return error_outcome("PARKED", action, link, parked, parked_by="crash", crashed=crashed)


def crash_outcome(run_id: str, link: Link, cause: str) -> Outcome:
    """Return the outcome of an attempt that vanished: queue, fail or park, by the policy it was claimed under."""
    if link.park_on_crash and link.revisit != "check":
        return _park_without_result(run_id, link, "crashed", cause, crashed=True)
    if link.crashes + 1 >= link.crash_limit:
        failed = LinkFailed(
            f"It crashed {link.crashes + 1} time(s), which is its limit (last: {cause}). "
            "Fix the cause, then resume the run.",
            run_id=run_id,
            link=link.name,
        )
        return error_outcome("FAILURE", "crashed", link, failed, crashed=True)
    return Outcome(state="QUEUED", event=Event("crashed", link.worker or "", clean_text(cause)), crashed=True)


def failed_unsent(engine: Engine, run: RunRecord, link: Link, error: Exception) -> tuple[Link, Event]:
    """Return a queued link as failed, with no attempt, and its line of history."""
    link = stop_unsent(run, link, "FAILURE")
    event = encrypt_event(engine, error_outcome("FAILURE", "failed", link, error).event)
    event = replace(
        event, who=current_user(), link=link.name, attempt=link.attempts, state="FAILURE", task_id=link.task_id
    )
    return replace(link, error=event.error, outbox=OutboxEntry()), event


def with_member_result(engine: Engine, link: Link, outcome: Outcome, *, child_has_failed: bool = False) -> Outcome:
    """Give an outcome the result of the link's member, if it may end that and leave the run going."""
    if link.revisit or all(member.tolerate == 0 for member in link.plan.groups):
        return outcome
    if outcome.ends_run:
        return replace(outcome, ends_run=False, member_result=outcome.result)
    may_have_worked = (
        link.doubt or outcome.result_lost or link.result.lost or (link.plan.child and not child_has_failed)
    )
    if outcome.state not in ("FAILURE", "IGNORED") or may_have_worked:
        return outcome
    error = "Ignore" if outcome.state == "IGNORED" else Failure.decode(outcome.event.error, engine.codec).summary
    return replace(outcome, member_result=engine.codec.records.encode(Failed(link.name, error), "json", own=True)[0])

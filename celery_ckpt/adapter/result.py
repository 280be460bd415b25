"""Reads how a run has ended, as a value or as the exception that Celery's users expect."""

from dataclasses import dataclass
from typing import Any

from celery.exceptions import TaskRevokedError

from celery_ckpt.engine.core import decode_result
from celery_ckpt.errors import LinkFailed, RunStopped, RunUndone, UnreadableValue
from celery_ckpt.model.commands import Result
from celery_ckpt.model.graph import counted_links
from celery_ckpt.model.records import Link, RunRecord, Snapshot
from celery_ckpt.payload.codec import Codec, is_large
from celery_ckpt.payload.failures import Failure
from celery_ckpt.store.store import Store

_TO_REDO = " To start it again, call redo()."


@dataclass(frozen=True)
class RunResult:
    """A run with its value, or with its error. A run that is still going has neither."""

    run: RunRecord
    value: Any = None
    error: Exception | None = None
    traceback: str | None = None
    large: bool = False

    @property
    def value_or_error(self) -> Any:
        """What `AsyncResult.result` would be."""
        return self.value if self.error is None else self.error


def read_run_result(store: Store, codec: Codec, run_id: str) -> RunResult:
    """Read a run's result. The read is repeated if the run changes state meanwhile."""
    while True:
        run = store.read(run_id, ()).run
        if run.is_live:
            return RunResult(run)
        if run.state == "SUCCESS":
            if (stored := store.final_result(run)) is not None:
                return _success_result(codec, run, run.ended_by or run.last_link, stored)
        elif (snapshot := store.read(run_id)).run.state == run.state and not snapshot.run.is_live:
            return _stopped_result(codec, snapshot)


def redact_error(error: BaseException | None) -> Exception:
    """Return a stand-in for an encrypted error, for places that are not encrypted."""
    return LinkFailed(f"{type(error).__name__}, whose text is encrypted. Read it with Run or `celery ckpt show`.")


def stopped_link(snapshot: Snapshot) -> Link | None:
    """Return the first link that is in the same state as its run, and so explains it."""
    return next((link for link in counted_links(snapshot) if link.state == snapshot.run.state), None)


def cause_of_undo(codec: Codec, snapshot: Snapshot) -> str:
    """Return a clause that names the link whose failure has a run reversed, or nothing if that was asked for."""
    for link in snapshot.links if snapshot.run.undo == "failed" else ():
        if link.state in ("FAILURE", "IGNORED") and not link.is_tolerated and link.plan.undoes is None:
            how = "raised Ignore" if link.state == "IGNORED" else f"failed: {Failure.decode(link.error, codec).summary}"
            return f" because link {link.name!r} {how}".removesuffix(_TO_REDO).rstrip(".")
    return ""


def _success_result(codec: Codec, run: RunRecord, link: str, stored: Result) -> RunResult:
    try:
        return RunResult(run, value=decode_result(codec, stored), large=is_large(stored))
    except UnreadableValue as error:
        return RunResult(run, error=UnreadableValue(f"The result cannot be read: {error}", run_id=run.id, link=link))


def _stopped_result(codec: Codec, snapshot: Snapshot) -> RunResult:
    run, link = snapshot.run, stopped_link(snapshot)
    if run.state == "UNDONE":
        message = f"It was undone{cause_of_undo(codec, snapshot)}.{_TO_REDO}"
        if run.parent_link and run.undo == "asked":
            message = "It was undone by hand, so it needs a redo() of its own before its parent can go on."
        return RunResult(run, error=RunUndone(message, run_id=run.id))
    if link is None:
        why = " at its deadline" if run.on_deadline == "cancelled" else ""
        return RunResult(run, error=TaskRevokedError(f"run {run.id!r} was cancelled{why}. Resume it to go on."))
    error, traceback = error_of_link(codec, run.id, link)
    return RunResult(run, error=error, traceback=traceback)


def error_of_link(codec: Codec, run_id: str, link: Link) -> tuple[Exception, str | None]:
    """Return the exception and the traceback of a link that has failed, parked or raised `Ignore`."""
    if link.state == "IGNORED":
        return RunStopped("It raised Ignore. To run it again, rewind to it.", run_id=run_id, link=link.name), None
    failure = Failure.decode(link.error, codec)
    return failure.to_exception(run_id, link.name), failure.traceback or None

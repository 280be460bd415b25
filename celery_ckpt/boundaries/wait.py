"""Runs `sleep` and `wait_for`. The attempt ends, and a later one finds the deadline or the signal."""

from dataclasses import replace
from typing import Any

from celery_ckpt.boundaries.journal import Journal
from celery_ckpt.errors import UnstorableValue, WaitTimeout
from celery_ckpt.model.boundaries import Boundary, answers_to
from celery_ckpt.payload.digest import canonical


def sleep(journal: Journal, name: str, seconds: float) -> None:
    """Store a deadline on first use, and suspend the link until it has passed."""
    with journal.boundary(name, "sleep") as (stored, now):
        if stored is None or stored.kind != "sleep":
            asleep = Boundary(link=journal.link, name=name, kind="sleep", state="open")
            stored = journal.write(asleep, duration=seconds).found[asleep.key]
        if seconds and now < (stored.until or 0.0) and not journal.engine.publisher.skips_sleeps:
            journal.suspend(name, stored.until)


def wait_for(
    journal: Journal, name: str, signal: str, subject: Any, timeout: float | None, expects: type | None
) -> Any:
    """Return a signal's value, or suspend the link until it comes. Raise `WaitTimeout` if it comes too late."""
    awaited = journal.digest(name, [signal, subject])
    with journal.boundary(name, "wait") as (stored, _):
        # What answered another subject does not answer this one.
        if stored is None or stored.digest != awaited:
            if stored and stored.state == "done":
                # A rewind must still find the signal that it used.
                journal.write(replace(stored, name=stored.digest, data=None))
            hint = [expects.__name__] if expects else []
            try:
                data = journal.encode(name, [signal, subject, *hint])[0]
            except UnstorableValue:
                data = journal.encode(name, [signal, canonical(subject), *hint])[0]
            wait = Boundary(link=journal.link, name=name, kind="wait", state="open", digest=awaited, data=data)
            stored = journal.write(wait, duration=timeout).found[wait.key]
        if stored.state == "open":
            stored = _finish_wait(journal, stored)
        if stored.state == "timed out":
            message = f"The signal {signal!r} did not come in time. To wait again, rewind to this link."
            raise WaitTimeout(message, run_id=journal.attempt.run_id, link=journal.link)
        return journal.decode(name, stored.data)


def _finish_wait(journal: Journal, wait: Boundary) -> Boundary:
    for_run, for_link = answers_to(wait)
    # In this order: a link's own signal is stored only while the run has none, so it is always the earlier.
    read = journal.read_boundary(for_run)
    signal = journal.read_boundary(for_link).found.get(for_link) or read.found.get(for_run)
    # When the signal came decides, not how long a worker took to see it.
    if signal and (wait.until is None or signal.at <= wait.until):
        ended = replace(wait, state="done", data=signal.data)
    elif wait.until is not None and read.now >= wait.until:
        ended = replace(wait, state="timed out")
    else:
        journal.suspend(wait.name, wait.until)
    journal.write(ended, is_progress=True)
    return ended

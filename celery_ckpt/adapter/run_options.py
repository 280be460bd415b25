"""Checks the options by which a run is found, takes turns, reverses itself and has a deadline."""

from collections.abc import Callable
from datetime import datetime, timedelta

from celery_ckpt.adapter.protocols import Options
from celery_ckpt.errors import InvalidChain
from celery_ckpt.model.commands import RunOptions
from celery_ckpt.model.names import MAX_NAME, is_name
from celery_ckpt.model.tags import checked_tags, encode_tags

NAMES = ("exclusive", "if_busy", "undo_on_failure", "deadline", "on_deadline", "tags")
# A longer one is likely a timestamp.
_LONGEST = timedelta(days=3650)


def run_options_of(options: Options, now: Callable[[], float]) -> RunOptions:
    """Validate a run's options. `now` is asked for the store's time only if the deadline is a duration."""
    exclusive, if_busy, undoes, deadline, on_deadline, tags = map(options.get, NAMES)
    if exclusive is not None and not is_name(exclusive):
        raise InvalidChain(f"The option 'exclusive' is text of 1 to {MAX_NAME} characters, not {exclusive!r:.60}.")
    if not isinstance(undoes, bool | None):
        raise InvalidChain(f"The option 'undo_on_failure' must be True or False, not {undoes!r:.60}.")
    _check_choice("if_busy", if_busy, ("wait", "raise"), "exclusive", exclusive)
    _check_choice("on_deadline", on_deadline, ("warn", "cancel"), "deadline", deadline)
    return RunOptions(
        tags=None if tags is None else _encoded(tags),
        exclusive=exclusive,
        raise_if_busy=if_busy == "raise",
        undo_on_failure=bool(undoes),
        deadline=None if deadline is None else _time_of(deadline, now),
        cancel_on_deadline=on_deadline == "cancel",
    )


def _encoded(tags: object) -> bytes | None:
    try:
        return encode_tags(checked_tags(tags))
    except ValueError as error:
        raise InvalidChain(str(error)) from None


def _check_choice(name: str, given: object, choices: tuple[str, str], needs: str, needed: object) -> None:
    if given is not None and given not in choices:
        raise InvalidChain(f"The option {name!r} must be {choices[0]!r} or {choices[1]!r}, not {given!r:.60}.")
    if given == choices[1] and needed is None:
        raise InvalidChain(f"The option {name!r} needs {needs!r} too.")


def _time_of(deadline: object, now: Callable[[], float]) -> float:
    if isinstance(deadline, datetime):
        if deadline.utcoffset() is None:
            raise InvalidChain(f"The deadline {deadline.isoformat()} is naive: it has no time zone. Give it a tzinfo.")
        if not 1970 < deadline.year < 3000:
            raise InvalidChain(f"The deadline {deadline.isoformat()} is out of range. For none, leave it out.")
        return deadline.timestamp()
    seconds = deadline.total_seconds() if isinstance(deadline, timedelta) else deadline
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, int | float)
        or not 0 <= seconds <= _LONGEST.total_seconds()
    ):
        raise InvalidChain(
            f"A deadline is an aware datetime, or seconds or a timedelta from 0 to 10 years, not {deadline!r:.60}."
        )
    return now() + seconds

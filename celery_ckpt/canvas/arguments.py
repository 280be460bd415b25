"""Checks what a body passes to `self.ckpt`, before anything is recorded or called."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from celery_ckpt.adapter.options import MAX_DELAY
from celery_ckpt.errors import InvalidBoundary, InvalidSetting
from celery_ckpt.payload.versions import Migrations, Schema
from celery_ckpt.settings import TaskOptions, validate

Duration = float | timedelta
Keywords = Mapping[str, Any] | None
Errors = type[BaseException] | tuple[type[BaseException], ...]


class Call:
    def __init__(self, name: str, fn: Callable[..., Any], args: Sequence[Any], kwargs: Keywords) -> None:
        if not callable(fn):
            raise InvalidBoundary(f"{name!r} needs a function, not a {type(fn).__name__}. Pass it without calling it.")
        if inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
            raise InvalidBoundary(f"The function of {name!r} must do its work when it is called, not when awaited.")
        if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping | None):
            raise InvalidBoundary(f"For {name!r}, `args` must be a tuple or a list, and `kwargs` a dict.")
        self.arguments = (args, kwargs or {})
        self._fn = fn

    def __call__(self, *first: Any) -> Any:
        return self._fn(*first, *self.arguments[0], **self.arguments[1])


def seconds_of(what: str, duration: Duration) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds <= MAX_DELAY:
        raise InvalidBoundary(f"`{what}` is seconds or a timedelta, from 0 to 100 years, not {duration!r}.")
    return float(seconds)


def schema_of(name: str, version: int, migrations: Migrations | None) -> Schema:
    if version != 1 or migrations is not None:
        try:
            validate(TaskOptions, {"ckpt_version": version, "ckpt_migrations": migrations}, repr(name))
        except InvalidSetting as error:
            raise InvalidBoundary(str(error).replace("ckpt_", "")) from None
    return Schema(version, migrations or {})


def errors_of(given: Errors) -> tuple[type[BaseException], ...]:
    errors = tuple(given) if isinstance(given, list | tuple | set) else (given,)
    if not all(isinstance(error, type) and issubclass(error, BaseException) for error in errors):
        raise InvalidBoundary(f"`not_applied` is an exception class or a tuple of them, not {given!r}.")
    return errors

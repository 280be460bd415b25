"""Validates the `ckpt_` settings of an app and the `ckpt_` options of a task."""

import math
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from difflib import get_close_matches
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_core import ErrorDetails

from celery_ckpt.errors import InvalidSetting
from celery_ckpt.limits import Limit

PREFIX = "ckpt_"
IN_MEMORY = "sqlite:///eager mode?in_memory"
MIB = 1024 * 1024
MAX_VALUE = 256 * MIB
CENTURY = 100 * 365 * 86_400


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("give a number, not True or False")
    return value


def _seconds(value: object) -> object:
    return value.total_seconds() if isinstance(value, timedelta) else _number(value)


def _several(value: object) -> object:
    return [value] if isinstance(value, str | bytes | Limit) else value


def _no_url(value: object) -> object:
    if isinstance(value, str) and "://" in value:
        raise ValueError("give the app's own engine, or its path as in 'shop.db:engine', and not a URL")
    return value


def check_undo(value: object) -> object:
    """Return a value of `ckpt_undo`, or raise `ValueError`."""
    is_task = isinstance(value, Mapping) and "task" in value and not value.get("subtask_type")
    if not (value is False or is_task):
        raise ValueError("give the signature of one task, such as reverse.s(), or False")
    return value


Duration = Annotated[float, Field(gt=0, le=86_400, allow_inf_nan=False), BeforeValidator(_seconds)]
Period = Annotated[float, Field(ge=0, le=CENTURY, allow_inf_nan=False), BeforeValidator(_seconds)]
Version = Annotated[int, Field(ge=1, le=1_000_000, strict=True)]
# Keys are random, not passwords: nothing slows down a guess.
Keys = Annotated[tuple[Annotated[bytes, Field(min_length=32)], ...], BeforeValidator(_several)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
CrashLimit = Annotated[int, Field(ge=1, le=1_000_000), BeforeValidator(_number)]


class _Options(BaseModel):
    model_config = ConfigDict(frozen=True)


class Settings(_Options):
    """An app's settings, without their `ckpt_` prefix. docs/reference.md describes each."""

    store_url: str = Field(repr=False, min_length=1)
    store_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    namespace: str = Field(default="default", pattern=r"^[A-Za-z0-9_.:-]{1,64}$")
    auto_migrate: bool = True
    lease: Duration = 30.0
    sweep_interval: Duration = 2.0
    resend_after: Duration = 30.0
    max_crashes: CrashLimit = 3
    max_result_size: Annotated[int, Field(ge=1, le=MAX_VALUE), BeforeValidator(_number)] = 64 * MIB
    retention: Period | None = None
    task_retention: Period = 7 * 86_400.0
    blob_url: str | None = Field(default=None, repr=False, min_length=1)
    encryption_keys: Keys = Field(default=(), repr=False)
    per_message_headers: Annotated[frozenset[str], BeforeValidator(_several)] = frozenset()
    pipe_makes_run: Annotated[bool, Field(strict=True)] = False
    databases: dict[Name, Annotated[object, BeforeValidator(_no_url)]] = Field(default_factory=dict, repr=False)
    parked_state: str = Field(default="FAILURE", pattern=r"^[A-Za-z][A-Za-z0-9_]{0,49}$")

    @field_validator("parked_state")
    @classmethod
    def _can_be_overwritten(cls, state: str) -> str:
        if state == "SUCCESS":
            raise ValueError("a result backend never overwrites SUCCESS, so name another state")
        return state

    @property
    def heartbeat_interval(self) -> float:
        """The seconds between a worker's heartbeats."""
        return min(self.lease / 4, self.sweep_interval)

    @property
    def order_slack(self) -> float:
        """The seconds by which a message may seem to arrive out of order, as workers report at different times."""
        return min(2 * self.heartbeat_interval, self.resend_after / 2)

    @property
    def grace(self) -> float:
        """The seconds that a process gets to publish what it has queued, before a sweeper does."""
        return min(self.lease, self.resend_after)


class TaskOptions(_Options):
    """A task's options, without their `ckpt_` prefix. docs/reference.md describes each."""

    enabled: bool = True
    on_crash: Literal["retry", "park"] | None = None  # None leaves it to the plan, which retries unless told
    max_crashes: CrashLimit | None = None
    atomic: Any = None
    version: Version = 1
    migrations: dict[Version, Callable[[Any], Any]] = Field(default_factory=dict)
    inputs: Callable[..., Any] | None = None
    ttl: Period | None = None
    keep_result: bool = True
    call_apply_async: bool | None = None  # None warns of an override that is not called
    limits: Annotated[tuple[InstanceOf[Limit], ...], BeforeValidator(_several), Field(max_length=20)] = ()
    undo: Annotated[object, BeforeValidator(check_undo)] = None

    @field_validator("migrations")
    @classmethod
    def _lead_to_the_version(cls, migrations: dict[int, object], known: ValidationInfo) -> dict[int, object]:
        if max(migrations, default=0) >= known.data.get("version", math.inf):
            raise ValueError("each key is the version that its function reads, so it must be below ckpt_version")
        return migrations

    @field_validator("ttl")
    @classmethod
    def _has_no_writes(cls, ttl: float, known: ValidationInfo) -> float:
        if known.data.get("atomic") is not None:
            raise ValueError("a task that runs again when its result expires may not have ckpt_atomic")
        return ttl


OptionsT = TypeVar("OptionsT", bound=_Options)


def setting_names(model: type[_Options]) -> list[str]:
    """Return the `ckpt_` names of a model's fields."""
    return [PREFIX + name for name in model.model_fields]


def suggestion(name: str, known: Collection[str]) -> str:
    """Return a sentence that offers the known name nearest to a mistyped one, or lists them all."""
    close = get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are {', '.join(known)}."


def validate(model: type[OptionsT], values: Mapping[str, object], owner: str) -> OptionsT:
    """Build `model` from values keyed by their `ckpt_` names. `owner` says where they were found."""
    for name in values:
        if name not in setting_names(model):
            raise InvalidSetting(f"Unknown name {name!r} in {owner}. {suggestion(name, setting_names(model))}")
    try:
        return model(**{name.removeprefix(PREFIX): v for name, v in values.items() if v is not None})
    except ValidationError as error:
        problems = " ".join(_describe(problem, owner) for problem in error.errors())
    # Raised out here so that pydantic's error, which quotes the store's URL, is not chained to it.
    raise InvalidSetting(problems)


def _describe(problem: ErrorDetails, owner: str) -> str:
    name = f"{PREFIX}{problem['loc'][0]}"
    if problem["type"] == "missing":
        return f"{name} is not set in {owner}. Set it to a database URL, such as 'sqlite:///ckpt.db'."
    shown = (
        ""
        if name.startswith(("ckpt_store", "ckpt_blob", "ckpt_encryption", "ckpt_databases"))
        else f" {problem['input']!r}"
    )
    return f"Bad value{shown} for {name} in {owner}: {problem['msg']}."

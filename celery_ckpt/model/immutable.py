"""Defines `record`, the dataclass of the model's values."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from typing_extensions import dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(*, kw_only: bool = False) -> Callable[[type[T]], type[T]]:
    """Make a dataclass that is frozen for the type checker. One that is frozen at run time is slow to build."""
    return dataclass(kw_only=kw_only, slots=True, unsafe_hash=True)

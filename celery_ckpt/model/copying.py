"""Quick ways to make a frozen record. A dataclass sets its fields one by one, and a link has over fifty."""

from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")


def built(kind: type[T], fields: dict[str, Any]) -> T:
    """`fields` must hold every field, and is taken over."""
    record = object.__new__(kind)
    object.__setattr__(record, "__dict__", fields)
    return record


if TYPE_CHECKING:
    from dataclasses import replace as replace
else:

    def replace(record, /, **changes):
        """`dataclasses.replace`, for a dataclass with no slots and no `__post_init__`."""
        fields = record.__dict__ | changes
        if len(fields) != len(record.__dict__):
            raise TypeError(f"{type(record).__name__} has no field {min(changes.keys() - record.__dict__.keys())!r}")
        return built(type(record), fields)


def differences(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in after.items() if before[name] is not value and before[name] != value}

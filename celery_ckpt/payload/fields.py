"""The fields of the pydantic models in a type, written so that a new pydantic or Python does not change them."""

import dataclasses
import types
from enum import Enum
from functools import lru_cache
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel

# Each field's path, such as "lines.amount", and its type.
Fields = dict[str, str]
_MAX_FIELDS = 2000


@lru_cache(maxsize=1024)
def fields_of(annotation: Any) -> Fields:
    fields: Fields = {}
    _described(annotation, "", (), fields)
    return fields


def changed_field(stored: Fields, current: Fields) -> str | None:
    """A field that is only added, or only removed, cannot be misread. One of each is a rename."""
    for path, kind in stored.items():
        if current.get(path, kind) != kind:
            return f"{path} was {kind} and is now {current[path]}"
    gone, added = sorted(stored.keys() - current.keys()), sorted(current.keys() - stored.keys())
    return f"{gone[0]} is gone and {added[0]} is new" if gone and added else None


def _described(kind: Any, path: str, around: tuple[type, ...], fields: Fields) -> str:
    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _described(args[0], path, around, fields)
    if origin is Literal:
        return " | ".join(sorted({type(value).__name__ for value in args}))
    if origin in (Union, types.UnionType):
        several = sum(map(_is_model, args)) > 1
        paths = [f"{path}{arg.__name__}." if several and _is_model(arg) else path for arg in args]
        return " | ".join(
            sorted({_described(arg, where, around, fields) for arg, where in zip(args, paths, strict=True)})
        )
    if origin is not None:
        return f"{getattr(origin, '__name__', '?')}[{', '.join(_described(arg, path, around, fields) for arg in args)}]"
    if isinstance(kind, type) and issubclass(kind, Enum):
        return "enum"
    members = _members(kind, inside_model=bool(around))
    if members is None:
        return str(getattr(kind, "__name__", "?"))
    for name, member in members.items():
        if kind not in around and len(fields) < _MAX_FIELDS:
            fields[path + name] = _described(member, f"{path}{name}.", (*around, kind), fields)
    return "model"


def _is_model(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)


def _members(kind: Any, *, inside_model: bool) -> dict[str, Any] | None:
    if _is_model(kind):
        named = kind.model_fields.items()
        return {
            name if field.alias in (None, name) else f"{name}({field.alias})": field.annotation for name, field in named
        }
    if inside_model and (dataclasses.is_dataclass(kind) or hasattr(kind, "__total__")):  # or a TypedDict
        try:
            return get_type_hints(kind)
        except NameError:
            return dict.fromkeys(kind.__annotations__, Any)
    return None

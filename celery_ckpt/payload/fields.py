"""Lists the fields of the pydantic models in a type, in words that a new pydantic or Python keeps."""

import dataclasses
import re
import sys
import types
from collections.abc import Mapping
from enum import Enum
from typing import Annotated, Any, Literal, TypeGuard, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic.fields import FieldInfo

# Each field's path, such as "lines.amount", and its type.
Fields = dict[str, str]
_MAX_FIELDS = 2000


_known: dict[object, Fields] = {}


def fields_of(annotation: object) -> Fields:
    """Return the path and the type of each field of the models in an annotation."""
    fields = _known.get(annotation)
    if fields is None:
        _describe(annotation, "", (), fields := {})
        if not any("?" in kind for kind in fields.values()):  # a forward reference may yet be resolved
            _known[annotation] = fields
    return fields


def find_mismatch(value: Any, fields: Fields) -> str | None:
    """Describe how a migrated value fails to fit its model, or return None. Its own fields were never recorded."""
    spellings = [set(re.split(r"[(,)]", path)) - {""} for path in fields if "." not in path]
    if not (isinstance(value, dict) and spellings):
        return None
    unknown = [key for key in value if not any(key in names for names in spellings)]
    missing = [min(names) for names in spellings if names.isdisjoint(value)]
    return f"it has {unknown[0]} and lacks {missing[0]}" if unknown and missing else None


def changed_field(stored: Fields, current: Fields) -> str | None:
    """Describe a field that has changed its type or been renamed, or return None.

    A field that is only added, or only removed, cannot be misread. One of each counts as a rename.
    """
    for path, kind in stored.items():
        if current.get(path, kind) != kind and "?" not in kind + current[path]:
            return f"{path} was {kind} and is now {current[path]}"
    gone, added = sorted(stored.keys() - current.keys()), sorted(current.keys() - stored.keys())
    return f"{gone[0]} is gone and {added[0]} is new" if gone and added else None


def _describe(kind: object, path: str, around: tuple[object, ...], fields: Fields) -> str:
    if isinstance(kind, str) and around:  # Python 3.10 leaves the name in list["Line"] as text
        kind = getattr(sys.modules.get(around[-1].__module__), kind, kind)
    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _describe(args[0], path, around, fields)
    if origin is Literal:
        return " | ".join(sorted({type(value).__name__ for value in args}))
    if hasattr(kind, "__value__") and kind not in around:  # type X = ...
        return _describe(kind.__value__, path, (*around, kind), fields)
    if origin is not None:
        # Several models may each have a field of one name.
        several = sum(map(_has_model, args)) > 1
        inner = [_describe(arg, f"{path}{n}." if several else path, around, fields) for n, arg in enumerate(args)]
        if origin in (Union, types.UnionType):
            return " | ".join(sorted(set(inner)))
        return f"{getattr(origin, '__name__', '?')}[{', '.join(inner)}]"
    if isinstance(kind, type) and issubclass(kind, Enum):
        return "enum"
    members = _members(kind, inside_model=bool(around))
    if members is None:
        return str(getattr(kind, "__name__", "?"))
    for name, member in members.items():
        if kind not in around and len(fields) < _MAX_FIELDS:
            fields[path + name] = _describe(member, f"{path}{name}.", (*around, kind), fields)
    return "model"


def _is_model(kind: object) -> TypeGuard[type[BaseModel]]:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)


def _has_model(kind: object) -> bool:
    return _is_model(kind) or hasattr(kind, "__value__") or any(map(_has_model, get_args(kind)))


def _name_with_aliases(name: str, field: FieldInfo) -> str:
    aliases = {field.alias, field.serialization_alias, *map(str, getattr(field.validation_alias, "choices", ()))}
    aliases |= {field.validation_alias} if isinstance(field.validation_alias, str) else set()
    others = sorted(alias for alias in aliases if alias is not None and alias != name)
    return f"{name}({','.join(others)})" if others else name


def _members(kind: object, *, inside_model: bool) -> Mapping[str, object] | None:
    if _is_model(kind):
        kind.model_rebuild(raise_errors=False)
        return {_name_with_aliases(name, field): field.annotation for name, field in kind.model_fields.items()}
    if inside_model and (dataclasses.is_dataclass(kind) or hasattr(kind, "__total__")):  # or a TypedDict
        try:
            return get_type_hints(kind)
        except NameError:
            return dict.fromkeys(kind.__annotations__, Any)
    return None

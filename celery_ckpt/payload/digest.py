"""Hashes arguments. The digests are stored, so this encoding is a format."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from datetime import timedelta
from decimal import MAX_PREC, Context, Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any

from kombu.utils.json import JSONEncoder
from pydantic import BaseModel

from celery_ckpt.errors import UnstorableValue

_KOMBU = JSONEncoder()
_text = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest(value: Any) -> str:
    """Return a value's SHA-256. It is the same after a trip through JSON, and whatever the order of keys."""
    try:
        return hashlib.sha256(_text(canonical(value)).encode()).hexdigest()
    except (TypeError, ValueError, RecursionError) as error:
        raise UnstorableValue(
            f"they must be data ({error}). Pass ids and amounts, and let the function close over clients and models."
        ) from None


def canonical(value: Any) -> Any:
    """Reduce a value to JSON's types, in a form that equal values share."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    if isinstance(value, Mapping):
        plain = {_key(key): canonical(item) for key, item in value.items()}
        if len(plain) < len(value):
            raise ValueError("two keys of a dict are the same as text")
        return plain
    if isinstance(value, set | frozenset):
        return sorted(map(canonical, value), key=_text)
    return canonical(_simpler(value))


def _key(key: Any) -> str:
    plain = canonical(key)
    return plain if isinstance(plain, str) else _text(plain)


def _simpler(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Decimal) and value.is_finite():
        # 1.5 and 1.50 are one amount. The default context would round a long one.
        return _KOMBU.default(value.normalize(Context(prec=MAX_PREC)))
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, timedelta):
        return value.total_seconds()
    return str(value) if isinstance(value, PurePath) else _KOMBU.default(value)

"""The stored format's number, and how a record keeps the fields of a later release.

A record's `format` is the oldest that can work with it. A later release raises it only where it must, so that
workers of two releases can share a store.
"""

import base64
import json
from collections.abc import Collection, Mapping
from typing import Any

FORMAT = 2


def gather_unknown(stored: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Move the fields that are not `known` into the field `extra`, as JSON text."""
    unknown = {name: stored.pop(name) for name in stored.keys() - known}
    return stored | {"extra": json.dumps(unknown, sort_keys=True, default=_base64)} if unknown else stored


def spread_unknown(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Put the fields in `extra` back beside the others."""
    known = dict(fields)
    extra = known.pop("extra", None)
    return json.loads(extra) | known if extra else known


def _base64(data: bytes) -> dict[str, str]:
    """Bytes as an export writes them."""
    return {"base64": base64.b64encode(data).decode()}

"""Frames a stored value as one line of JSON that says how to read it, then its body. This is a format."""

import hashlib
import json
from typing import Any

from pydantic_core import from_json

from celery_ckpt.errors import UnreadableValue

FORMAT = 1
Header = dict[str, Any]

_compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_sorted = json.JSONEncoder(sort_keys=True, check_circular=False).encode


def pack(header: Header, body: bytes) -> bytes:
    """Join a header and a body, with a checksum of both."""
    return join(header | {"sum": _checksum(header, body)}, body)


def join(header: Header, body: bytes) -> bytes:
    """Join a header and a body as they are."""
    return b"%b\n%b" % (_compact(header).encode(), body)


def header_of(stored: bytes) -> Header:
    """Parse a stored value's header, without verifying its checksum."""
    try:
        header: Header = from_json(stored[: stored.index(b"\n")])
        found = header["format"]
    except (ValueError, TypeError, KeyError):
        raise UnreadableValue("it is missing or damaged. Rewind to the link that made it.") from None
    if found != FORMAT:
        raise UnreadableValue(f"it has format {found!r} and this process reads {FORMAT}. Upgrade celery_ckpt.")
    return header


def body_of(stored: bytes) -> bytes:
    """Return what follows a stored value's header."""
    return stored[stored.index(b"\n") + 1 :]


def verify(header: Header, body: bytes) -> None:
    """Raise `UnreadableValue` if the checksum is wrong."""
    if header.get("sum") != _checksum(header, body):
        raise UnreadableValue("it is damaged: its checksum is wrong. Restore it, or rewind to the link that made it.")


def authenticated_bytes(header: Header) -> bytes:
    """Return the part of a header that the checksum and the cipher cover. The blob's name may change."""
    return _sorted({name: value for name, value in header.items() if name not in ("sum", "blob")}).encode()


def _checksum(header: Header, body: bytes) -> str:
    hashed = hashlib.sha256(authenticated_bytes(header))
    hashed.update(body)
    return hashed.hexdigest()[:16]

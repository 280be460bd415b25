"""A stored value is one line of JSON that says how to read it, then its body. This is a stored format."""

import hashlib
import json
from typing import Any

from celery_ckpt.errors import UnreadableValue

FORMAT = 1
Header = dict[str, Any]

_compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_sorted = json.JSONEncoder(sort_keys=True, check_circular=False).encode
_parse = json.JSONDecoder().decode


def pack(header: Header, body: bytes) -> bytes:
    return join(header | {"sum": _checksum(header, body)}, body)


def join(header: Header, body: bytes) -> bytes:
    return b"%b\n%b" % (_compact(header).encode(), body)


def header_of(stored: bytes) -> Header:
    """Not yet checked against its sum."""
    try:
        header: Header = _parse(stored[: stored.index(b"\n")].decode())
        found = header["format"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise UnreadableValue("it is missing or damaged. Rewind to the link that made it.") from None
    if found != FORMAT:
        raise UnreadableValue(f"it has format {found!r} and this process reads {FORMAT}. Upgrade celery_ckpt.")
    return header


def body_of(stored: bytes) -> bytes:
    return stored[stored.index(b"\n") + 1 :]


def verify(header: Header, body: bytes) -> None:
    if header.get("sum") != _checksum(header, body):
        raise UnreadableValue("it is damaged: its checksum is wrong. Restore it, or rewind to the link that made it.")


def authenticated_bytes(header: Header) -> bytes:
    """What the checksum and the cipher vouch for. Where the body is kept may change."""
    return _sorted({name: value for name, value in header.items() if name not in ("sum", "blob")}).encode()


def _checksum(header: Header, body: bytes) -> str:
    hashed = hashlib.sha256(authenticated_bytes(header))
    hashed.update(body)
    return hashed.hexdigest()[:16]

"""Checks and encodes a run's tags, and names the terms under which a store indexes runs. Both are stored formats."""

import hashlib
import json
from collections.abc import Mapping
from typing import Literal

MAX_TAGS = 20
MAX_TAG = 200

# What runs are found by, and its name or digest.
Term = tuple[Literal["tag", "task", "parent"], str]


def checked_tags(tags: object) -> dict[str, str]:
    """Return a user's tags, or raise `ValueError` with what is wrong with them."""
    if not isinstance(tags, Mapping):
        raise ValueError(f"Tags are a dict of text, such as {{'merchant': '7'}}, not {type(tags).__name__}.")
    if len(tags) > MAX_TAGS:
        raise ValueError(f"There are {len(tags):,} tags, and the limit is {MAX_TAGS}.")
    for key, value in tags.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise ValueError(f"The tag {key!r:.60}: {value!r:.60} is not all text. Pass str(...) of it.")
        if not key or max(len(key), len(value)) > MAX_TAG:
            raise ValueError(f"The tag {key!r:.60} needs a key of 1 to {MAX_TAG} characters, and a value no longer.")
    return dict(tags)


def encode_tags(tags: Mapping[str, str]) -> bytes | None:
    """Encode tags as bytes, since no store holds every character as text."""
    return _encode(tags) if tags else None


def decode_tags(stored: bytes | None) -> dict[str, str]:
    """Decode a run's tags."""
    return dict(json.loads(stored.decode(errors="surrogatepass"))) if stored else {}


def tag_terms(tags: Mapping[str, str]) -> list[Term]:
    """Return the term of each tag."""
    return [tag_term(key, value) for key, value in tags.items()]


def tag_term(key: str, value: str) -> Term:
    """Return one tag's term."""
    return "tag", hashlib.sha256(_encode((key, value))).hexdigest()


def _encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")

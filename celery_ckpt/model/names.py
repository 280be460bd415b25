"""Checks run ids and link names, and derives idempotency keys from them. The keys are a stored format."""

import hashlib
import json
import re
import uuid

from celery_ckpt.errors import InvalidRunId

# The member that gives the result of a link which has added others.
OWN_RESULT_NAME = "own result"
MAX_NAME = 200
MAX_NOTE = 2000
KEY_NAMESPACE = uuid.UUID("5b1f6c0e-6f0d-4c43-9a57-0c3d8e2b7a91")

# PostgreSQL cannot hold NUL, and UTF-8 cannot hold a lone surrogate.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def is_name(name: object, limit: int = MAX_NAME) -> bool:
    """Return whether a value is text that every store can use as a name."""
    return isinstance(name, str) and 0 < len(name) <= limit and not _NOT_TEXT.search(name)


def validate_run_id(run_id: object) -> str:
    """Return a run id, or raise `InvalidRunId` with what is wrong with it."""
    if not isinstance(run_id, str):
        raise InvalidRunId(f"A run id is text, not {type(run_id).__name__}. Pass str(...) of it.")
    if len(run_id) > MAX_NAME:
        raise InvalidRunId(
            f"The run id {run_id[:40]!r}... has {len(run_id)} characters and the limit is {MAX_NAME}. "
            "Shorten it, or use a hash of it."
        )
    if not is_name(run_id):
        raise InvalidRunId(f"The run id {run_id!r} is empty or holds a NUL or a surrogate. Use plain text.")
    return run_id


def member_prefix(parent: str) -> str:
    """Return what the names in a link's replacement start with."""
    return f"{hashlib.sha256(parent.encode()).hexdigest()[:16] if len(parent) > MAX_NAME // 2 else parent}/"


def clean_text(text: str) -> str:
    """Shorten free text, and replace the characters that some store cannot hold."""
    return _NOT_TEXT.sub("\N{REPLACEMENT CHARACTER}", text[:MAX_NOTE])


def idempotency_key(namespace: str, run_id: str, link: str, effect: str | None = None, generation: int = 0) -> str:
    """Return the key of a link, or of one of its effects or blocks. No attempt or retry changes it."""
    return _key([namespace, run_id, link, effect, generation])


def run_key(namespace: str, run_id: str) -> str:
    """Return a UUID that stands for a run outside the store, where its id may not fit."""
    return _key([namespace, run_id])


def namespace_key(*names: str) -> str:
    """Return a UUID that stands for a namespace outside the store."""
    return _key([*names])


def blob_folder(namespace: str, run_id: str, store: str) -> str:
    """Return the folder of a run's blobs. Its copy in another store has another."""
    return _key([namespace, run_id, store])


def _key(parts: list[object]) -> str:
    return str(uuid.uuid5(KEY_NAMESPACE, json.dumps(parts, separators=(",", ":"), ensure_ascii=False)))

"""Fingerprints files, for a task's `ckpt_inputs`."""

import hashlib
import os


def file_digest(path: str | os.PathLike[str]) -> str:
    """Return the SHA-256 of a file's content, in hex.

    Use it as a task's `ckpt_inputs`, so that a resumed run notices that the file has changed.
    """
    hashed = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            hashed.update(block)
    return hashed.hexdigest()

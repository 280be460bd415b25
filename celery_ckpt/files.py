import hashlib
import os


def file_digest(path: str | os.PathLike[str]) -> str:
    """The SHA-256 of a file's content, for `ckpt_inputs`."""
    hashed = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            hashed.update(block)
    return hashed.hexdigest()

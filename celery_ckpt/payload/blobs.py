"""Keeps the bodies of large values in any file system that fsspec knows."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from celery_ckpt.errors import InvalidSetting, StoreUnavailable, UnreadableValue
from celery_ckpt.payload.filesystems import open_filesystem, survives_a_fork

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

# A name comes from the store or an import, and must not lead out of the folder.
_NAME = re.compile(r"[0-9a-f-]{36}/[0-9a-f]{32}")


class Blobs:
    """The folder at `ckpt_blob_url`. A blob is written once, under a new name."""

    def __init__(self, url: str) -> None:
        try:
            from fsspec.implementations.local import LocalFileSystem
        except ImportError:
            raise InvalidSetting(
                "ckpt_blob_url needs celery_ckpt's `blobs` extra. Install it, or run: pip install fsspec"
            ) from None
        self._url = url
        try:
            system, root = open_filesystem(url)
        except (ImportError, ValueError) as error:
            raise InvalidSetting(f"ckpt_blob_url cannot be used: {self._safe(error)}") from None
        self._local = isinstance(system, LocalFileSystem)
        # Fixed now, because a task may change the working directory.
        self._root = root.rstrip("/")
        # An object store's paths start with the bucket. It has no folders, and making one would create the bucket.
        self._bucket = "" if root.startswith("/") else root.partition("/")[0]

    def check_bucket(self) -> None:
        """Raise `InvalidSetting` if the service says that the bucket does not exist."""
        try:
            if self._bucket:
                open_filesystem(self._url)[0].cat_file(f"{self._root}/absent")
        except Exception as error:
            # By its text: fsspec has one error for this and for a missing file, and takes an empty bucket for none.
            if re.search("(bucket|container) does not exist", str(error)):
                raise InvalidSetting(
                    f"ckpt_blob_url names the bucket {self._bucket!r}, which does not exist."
                ) from None

    def known_bugs(self) -> list[str]:
        """Return a warning if the installed fsspec is older than the `blobs` extra asks for, and that matters."""
        if self._bucket and not survives_a_fork():
            return ["This fsspec hangs in a forked pool child. Upgrade it to 2025.3.2 or later."]
        return []

    def write(self, folder: str, body: bytes) -> str:
        """Write a blob durably in a run's folder, and return its name."""
        name = f"{folder}/{uuid.uuid4().hex}"
        with self._system() as system:
            if self._local:
                system.makedirs(f"{self._root}/{folder}", exist_ok=True)
                self._write_durably(name, body)
            else:
                if not self._bucket:
                    with suppress(OSError):  # the write says what is wrong
                        system.makedirs(f"{self._root}/{folder}", exist_ok=True)
                system.pipe_file(f"{self._root}/{name}", body)
        return name

    def read(self, name: object) -> bytes:
        """Return a blob's bytes. Raise `UnreadableValue` if it is missing."""
        with self._system() as system, suppress(FileNotFoundError):
            if isinstance(name, str) and _NAME.fullmatch(name):
                return bytes(system.cat_file(f"{self._root}/{name}"))
        raise UnreadableValue(f"its blob {name!r} is not at ckpt_blob_url. Restore it, or rewind to its link.")

    def delete(self, name: str) -> None:
        """Delete a blob, or a run's whole folder. Raise `StoreUnavailable` if any of it stays."""
        if not (_NAME.fullmatch(name) or _NAME.fullmatch(f"{name}/{'0' * 32}")):
            return
        with self._system() as system:
            system.invalidate_cache()
            with suppress(FileNotFoundError):
                system.rm(f"{self._root}/{name}", recursive=True)
            # S3's `rm` passes over what it may not delete, and `rm_file` says why.
            system.invalidate_cache()
            for left in system.find(f"{self._root}/{name}"):
                with suppress(FileNotFoundError):
                    system.rm_file(left)

    def names_in(self, folder: str) -> set[str]:
        """Return the names of the blobs in a run's folder."""
        with self._system() as system, suppress(FileNotFoundError):
            system.invalidate_cache()
            return {f"{folder}/{path.rpartition('/')[2]}" for path in system.ls(f"{self._root}/{folder}", detail=False)}
        return set()

    def _write_durably(self, name: str, body: bytes) -> None:
        path = f"{self._root}/{name}"
        with open(path, "xb") as file:
            file.write(body)
            file.flush()
            os.fsync(file.fileno())
        for folder in (os.path.dirname(path), self._root):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    @contextmanager
    def _system(self) -> Iterator["AbstractFileSystem"]:
        try:
            yield open_filesystem(self._url)[0]
        except Exception as error:
            raise StoreUnavailable(f"Cannot use ckpt_blob_url: {self._safe(error)}. Check it and its rights.") from None

    def _safe(self, error: Exception) -> str:
        return re.sub(r"://[^/\s]*@", "://***@", f"{type(error).__name__}: {error}")

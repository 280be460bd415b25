"""Keeps the bodies of large values in any file system that fsspec knows."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from celery_ckpt.errors import InvalidSetting, StoreUnavailable, UnreadableValue

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

# A name comes from the store or an import, and must not lead out of the folder.
_NAME = re.compile(r"[0-9a-f-]{36}/[0-9a-f]{32}")


class Blobs:
    """The folder at `ckpt_blob_url`. A blob is written once, under a new name."""

    def __init__(self, url: str) -> None:
        try:
            import fsspec
            from fsspec.implementations.local import LocalFileSystem
        except ImportError:
            raise InvalidSetting(
                "ckpt_blob_url needs celery_ckpt's `blobs` extra. Install it, or run: pip install fsspec"
            ) from None
        self._url, self._open = url, fsspec.core.url_to_fs
        try:
            system, root = self._open(url)
        except (ImportError, ValueError) as error:
            raise InvalidSetting(f"ckpt_blob_url cannot be used: {self._safe(error)}") from None
        self._local = isinstance(system, LocalFileSystem)
        # Fixed now, because a task may change the working directory.
        self._root = root.rstrip("/")

    def write(self, folder: str, body: bytes) -> str:
        """Write a blob durably in a run's folder, and return its name."""
        name = f"{folder}/{uuid.uuid4().hex}"
        with self._system() as system:
            if self._local:
                system.makedirs(f"{self._root}/{folder}", exist_ok=True)
                self._write_durably(name, body)
            else:
                with suppress(OSError):  # object stores have no folders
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
        """Delete a blob, or a run's whole folder."""
        with self._system() as system, suppress(FileNotFoundError):
            if _NAME.fullmatch(name) or _NAME.fullmatch(f"{name}/{'0' * 32}"):
                system.invalidate_cache()
                system.rm(f"{self._root}/{name}", recursive=True)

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
            # fsspec keeps one for each process, and one that crossed a fork would hang.
            yield self._open(self._url)[0]
        except Exception as error:
            raise StoreUnavailable(f"Cannot use ckpt_blob_url: {self._safe(error)}. Check it and its rights.") from None

    def _safe(self, error: Exception) -> str:
        return re.sub(r"://[^/\s]*@", "://***@", f"{type(error).__name__}: {error}")

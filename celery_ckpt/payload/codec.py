"""Turns a value into stored bytes and back: serialized, compressed, encrypted, and perhaps put in a blob."""

import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kombu import serialization

from celery_ckpt.errors import UnreadableValue, UnstorableValue
from celery_ckpt.model.commands import INLINE_LIMIT, Result
from celery_ckpt.payload import envelope
from celery_ckpt.payload.blobs import Blobs
from celery_ckpt.payload.cipher import Cipher, missing_key
from celery_ckpt.payload.envelope import Header, header_of
from celery_ckpt.settings import MAX_VALUE, MIB

LARGE = MIB
REDACTED = "(withheld: it is in the store)"


@dataclass(frozen=True)
class Codec:
    """Encodes and decodes values under an app's settings."""

    accept: Collection[str]  # content types, or serializer names
    max_size: int
    cipher: Cipher | None = None
    blobs: Blobs | None = None
    # Brings a link's result up to the code's version.
    upgrade: Callable[[Any, Header], Any] | None = None

    @cached_property
    def records(self) -> "Codec":
        """The codec for our own records, which are JSON whatever the app accepts."""
        return replace(RECORDS, cipher=self.cipher)

    @cached_property
    def for_display(self) -> "Codec":
        """A codec that runs none of the app's code and never unpickles, whatever the app accepts."""
        return replace(self, accept=("json", "application/x-msgpack", "text/plain"), upgrade=None)

    @cached_property
    def without_keys(self) -> "Codec":
        """A codec that cannot read what is encrypted."""
        return replace(self, cipher=None)

    def encode(self, value: Any, serializer: str, **metadata: object) -> tuple[bytes, Any]:
        """Return the bytes to store, and the value as every reader will see it. `metadata` goes in the header."""
        try:
            content_type, encoding, body = serialization.dumps(value, serializer)
            text = isinstance(body, str)
            body = body.encode() if text else bytes(body)
        except Exception as error:
            raise UnstorableValue(
                f"the {serializer} serializer refuses it ({error}). Use values that it knows, "
                "or register the type with kombu."
            ) from error
        if len(body) > self.max_size:
            raise UnstorableValue(
                f"it takes {len(body)} bytes and ckpt_max_result_size is {self.max_size}. "
                "Pass a reference to the data instead, or raise the limit."
            )
        header = {"format": envelope.FORMAT, "type": content_type, "encoding": encoding, "text": text, **metadata}
        try:
            value = self._deserialize(header, body)
        except UnreadableValue as error:
            raise UnstorableValue(f"it would not read back, because {error}") from error
        if len(body) > INLINE_LIMIT:
            header["size"] = len(body)
            # A sample first: compressing what is already dense costs much and saves nothing.
            if len(zlib.compress(body[:65_536], 1)) < 0.9 * min(len(body), 65_536):
                header["zip"], body = "zlib", zlib.compress(body, 1)
        return self._pack(header, body), value

    def decode(self, stored: bytes) -> Any:
        """Return a stored value, upgraded to its task's version. Raise `UnreadableValue` with the cause."""
        stored = self.inline(stored)
        header, body = header_of(stored), envelope.body_of(stored)
        envelope.verify(header, body)
        if "key" in header:
            if self.cipher is None:
                raise missing_key(header["key"])
            body = self.cipher.decrypt(header["key"], body, envelope.authenticated_bytes(header))
        value = self._deserialize(header, _decompress(body) if "zip" in header else body)
        return self.upgrade(value, header) if self.upgrade and "task" in header else value

    def encrypted(self, stored: bytes) -> bytes:
        """Encrypt one of our own records, if the app encrypts."""
        if self.cipher is None or "key" in (header := header_of(stored)):
            return stored
        return self._pack(header, envelope.body_of(stored))

    def for_log(self, text: object) -> str:
        """Return text that may quote the app's data, or a placeholder if the app encrypts."""
        return REDACTED if self.cipher else str(text)

    def offload(self, stored: bytes, folder: str) -> bytes:
        """Move a large value's body to a blob, and return what to keep in the store.

        Others are returned as they are.
        """
        if self.blobs is None or not is_large(stored) or "blob" in (header := header_of(stored)):
            return stored
        return envelope.join(header | {"blob": self.blobs.write(folder, envelope.body_of(stored))}, b"")

    def inline(self, stored: bytes) -> bytes:
        """Return a stored value with its body, fetched from its blob if it has one."""
        if not stored.endswith(b"\n") or "blob" not in (header := header_of(stored)):
            return stored
        if self.blobs is None:
            raise UnreadableValue("it is in a blob, and ckpt_blob_url is not set. Set it.")
        body = self.blobs.read(header.pop("blob"))
        return envelope.join(header, body)

    def _pack(self, header: Header, body: bytes) -> bytes:
        if self.cipher:
            header = header | {"key": self.cipher.key_id}
            body = self.cipher.encrypt(body, envelope.authenticated_bytes(header))
        return envelope.pack(header, body)

    def _deserialize(self, header: Header, body: bytes) -> Any:
        try:
            data = body.decode() if header["text"] else body
            accept = serialization.prepare_accept_content(RECORDS.accept if header.get("own") else self.accept)
            return serialization.loads(data, header["type"], header["encoding"], accept=accept)
        except Exception as error:
            raise UnreadableValue(
                f"it does not decode as {header.get('type')} ({error}). "
                "Check accept_content and the types registered with kombu."
            ) from error


def _decompress(body: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(body, MAX_VALUE + 1)
    except zlib.error:
        raise UnreadableValue("it is damaged: it does not decompress. Rewind to the link that made it.") from None


def headers_of(result: Result) -> list[Header]:
    """Return the header of each value in a result, skipping damaged ones. Decoding those says what is wrong."""
    if not isinstance(result, bytes):
        return [header for part in result for header in headers_of(part)]
    try:
        return [header_of(result)]
    except UnreadableValue:
        return []


def is_large(result: Result) -> bool:
    """Return whether a result takes more than 1 MiB before compression."""
    return sum(size for header in headers_of(result) if isinstance(size := header.get("size"), int)) > LARGE


# For our own records, which are JSON whatever the app accepts.
RECORDS = Codec(accept=("json",), max_size=256 * 1024)

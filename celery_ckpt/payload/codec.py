"""A stored value: one line of JSON that says how to read it, then the serializer's bytes."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from kombu import serialization

from celery_ckpt.errors import UnreadableValue, UnstorableValue

FORMAT = 1


@dataclass(frozen=True)
class Codec:
    accept: Collection[str]  # content types, or serializer names
    max_size: int

    def encode(self, value: Any, serializer: str, **marks: Any) -> tuple[bytes, Any]:
        """The bytes to store, and the value as every reader will see it. `marks_of` gives the marks back."""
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
        header = json.dumps({"format": FORMAT, "type": content_type, "encoding": encoding, "text": text, **marks})
        stored = b"%b\n%b" % (header.encode(), body)
        try:
            return stored, self.decode(stored)
        except UnreadableValue as error:
            raise UnstorableValue(f"it would not read back, because {error}") from error

    def decode(self, stored: bytes) -> Any:
        line, _, body = stored.partition(b"\n")
        try:
            header = json.loads(line)
            version = header["format"]
            if version == FORMAT:
                content_type, encoding, text = header["type"], header["encoding"], header["text"]
        except (ValueError, TypeError, KeyError):
            raise UnreadableValue("it is missing or damaged. Rewind to the link that made it.") from None
        if version != FORMAT:
            raise UnreadableValue(f"it has format {version!r} and this process reads {FORMAT}. Upgrade celery_ckpt.")
        try:
            data = body.decode() if text else body
            accept = serialization.prepare_accept_content(self.accept)
            return serialization.loads(data, content_type, encoding, accept=accept)
        except Exception as error:
            raise UnreadableValue(
                f"it does not decode as {content_type} ({error}). "
                "Check accept_content and the types registered with kombu."
            ) from error


def marks_of(stored: bytes) -> dict[str, Any]:
    """For a value that has been decoded, and so is known to have a header."""
    header: dict[str, Any] = json.loads(stored[: stored.index(b"\n")])
    return header


# For our own records, which are JSON whatever the app accepts.
RECORDS = Codec(accept=("json",), max_size=256 * 1024)

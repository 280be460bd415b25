"""Stores an error's type, arguments and traceback as data, never as a pickle."""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from celery_ckpt.errors import CheckpointError, LinkFailed, UnreadableValue
from celery_ckpt.model.formats import StoredForm
from celery_ckpt.payload.codec import RECORDS, Codec

_MAX_MESSAGE = 2000
_MAX_TRACEBACK = 12_000
_MAX_DETAIL = 16_000


class RemoteTraceback(Exception):
    """Shows where a stored error was raised."""


@dataclass(frozen=True)
class Failure:
    """An exception as it is stored."""

    module: str
    type: str
    message: str
    traceback: str
    # Encoded on their own, so that an argument which a reader cannot decode does not hide the rest.
    args: bytes | None = None
    attributes: bytes | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Describe an exception, with long texts cut short."""
        kind = type(error)
        parts = traceback.format_exception(error) if error.__traceback__ else []
        # Cut part by part, or one long message would push out every frame.
        text = "".join(part if len(part) <= _MAX_MESSAGE else f"{part[:_MAX_MESSAGE]}...\n" for part in parts)
        simple = {name: value for name, value in vars(error).items() if _try_encode(value) is not None}
        return cls(
            module=kind.__module__,
            type=kind.__qualname__,
            message=_message(error) or "",
            traceback=text[-_MAX_TRACEBACK:],
            args=_try_encode(_arguments(error)),
            attributes=_try_encode(simple),
        )

    @classmethod
    def decode(cls, stored: bytes | None, codec: Codec) -> "Failure":
        """Decode a stored error. One that cannot be read gives a failure that says so."""
        try:
            return _FORM.load(codec.records.decode(stored or b""))
        except (UnreadableValue, TypeError) as error:
            return cls.of(UnreadableValue(f"The stored error cannot be read: {error}"))

    def encode(self) -> bytes:
        """Encode the failure, without encryption."""
        return RECORDS.encode(_FORM.dump(self), "json")[0]

    @property
    def summary(self) -> str:
        """The error's type and message."""
        return f"{self.type}: {self.message}" if self.message else self.type

    def to_exception(self, run_id: str, link: str) -> Exception:
        """Rebuild the exception if its class is already imported, or else return a `LinkFailed`.

        Stored text never imports a module.
        """
        error = self._instance() or LinkFailed(
            f"It raised {self.module}.{self.summary}. Fix the cause, then resume the run.",
            run_id=run_id,
            link=link,
        )
        if self.traceback:
            # Its class may refuse assignment, as a frozen dataclass does.
            Exception.__setattr__(error, "__cause__", RemoteTraceback(f"in link {link!r}\n{self.traceback}"))
        return error

    def _instance(self) -> Exception | None:
        kind: object = sys.modules.get(self.module)
        for name in self.type.split("."):
            kind = getattr(kind, "__dict__", {}).get(name)
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            return None
        args = _try_decode(self.args)
        # A constructor may build its message from its arguments, so try without it too.
        makers: list[Callable[[], Exception]] = [
            lambda: kind(*args),
            lambda: kind.__new__(kind, *args),
            lambda: kind.__new__(kind, self.message),
        ]
        made: dict[str | None, Exception] = {}
        for make in makers:
            with suppress(Exception):
                error = make()
                vars(error).update(_try_decode(self.attributes) or {})
                made.setdefault(_message(error), error)
        return made.get(self.message, next(iter(made.values()), None))


_FORM = StoredForm(
    Failure,
    module="module",
    type="type",
    message="message",
    traceback="traceback",
    args="args",
    attributes="attributes",
)


def _message(error: BaseException) -> str | None:
    try:
        return str(error)[:_MAX_MESSAGE]
    except Exception:
        return None


def _arguments(error: BaseException) -> object:
    # Some keep more than `args`, as OSError does its file name.
    with suppress(Exception):
        recipe = error.__reduce__()
        if recipe[0] is type(error):
            return recipe[1]
    return error.args


def _try_encode(value: Any) -> bytes | None:
    try:
        stored = RECORDS.encode(value, "json")[0]
    except CheckpointError:
        return None
    return stored if len(stored) <= _MAX_DETAIL else None


def _try_decode(stored: bytes | None) -> Any:
    try:
        return stored and RECORDS.decode(stored)
    except UnreadableValue:
        return None

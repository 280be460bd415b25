"""Defines `Failed`, and teaches kombu's JSON to carry it."""

from dataclasses import asdict, dataclass

from kombu.utils.json import register_type


@dataclass(frozen=True)
class Failed:
    """What a tolerated link or member gives in place of its result. `error` is the exception's type and message."""

    link: str
    error: str


# The marker is a stored format.
register_type(Failed, "celery_ckpt.Failed", asdict, lambda fields: Failed(fields["link"], fields["error"]))

"""Encodes the ticket, the header that ties a message to a link. Messages in flight are a stored format."""

import json

from pydantic_core import from_json

from celery_ckpt.errors import UnreadableValue
from celery_ckpt.model.formats import StoredForm
from celery_ckpt.model.immutable import record
from celery_ckpt.model.names import is_name
from celery_ckpt.model.records import FORMAT

HEADER = "ckpt"
MAX_LANE = 1000
# In the ticket that a worker makes for a lone task, whose sender named no store.
ANY_STORE = ""
_DAMAGED = f"The message's {HEADER!r} header is damaged. Find what rewrites it."
_compact = json.JSONEncoder(separators=(",", ":")).encode


@record(kw_only=True)
class Ticket:
    """The right to claim one link. It is stale once the link's `epoch` or `task_id` has changed."""

    store: str
    namespace: str
    run: str
    link: str
    epoch: int
    task_id: str
    lane: str
    stamp: float  # the store's time just before the message was published
    fuse: bool = False  # its worker may go on to later links

    def encode(self) -> str:
        """Return the ticket as a header's text, because not every broker keeps nested headers."""
        return _compact({"format": FORMAT, **_FORM.dump(self)})

    @classmethod
    def decode(cls, header: str) -> "Ticket":
        """Read a header. Raise `UnreadableValue` if it is damaged, or from a later format."""
        try:
            found = from_json(header)
            if found["format"] not in range(1, FORMAT + 1):
                raise UnreadableValue(
                    f"The message has format {found['format']!r} and this worker reads up to {FORMAT}. "
                    "Upgrade celery_ckpt on this worker."
                )
            ticket = _FORM.load({name: found[name] for name in _FORM.names})
        except (ValueError, TypeError, KeyError):
            raise UnreadableValue(_DAMAGED) from None
        return ticket.checked()

    def checked(self) -> "Ticket":
        """Return the ticket, or raise `UnreadableValue` if a store would reject it, and with it a whole heartbeat."""
        if not (
            all(map(is_name, (self.store, self.namespace, self.run, self.link, self.task_id)))
            and is_name(self.lane, MAX_LANE)
            and isinstance(self.epoch, int)
            and isinstance(self.stamp, float)
            and isinstance(self.fuse, bool)
        ):
            raise UnreadableValue(_DAMAGED)
        return self


_FORM = StoredForm(
    Ticket,
    store="store",
    namespace="namespace",
    run="run",
    link="link",
    epoch="epoch",
    task_id="task_id",
    lane="lane",
    stamp="stamp",
    fuse="fuse",
)

"""Kombu's filesystem transport, made safe for several workers.

As shipped, it writes a message in the folder that workers poll. One that reads it half written exits. So does one
of two that take the same message, if the system's temporary folder is on another disk, where a move is a copy.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kombu.transport import filesystem


class Channel(filesystem.Channel):
    def _put(self, *args: Any, **kwargs: Any) -> None:
        inbox = Path(self.data_folder_in)
        with TemporaryDirectory(dir=inbox.parent) as drafts:
            self.data_folder_out = drafts
            filesystem.Channel._put(self, *args, **kwargs)
            for message in Path(drafts).iterdir():
                message.rename(inbox / message.name)

    def _get(self, *args: Any, **kwargs: Any) -> Any:
        with TemporaryDirectory(dir=Path(self.data_folder_in).parent) as taken:
            self.store_processed, self.processed_folder = True, taken
            return filesystem.Channel._get(self, *args, **kwargs)

    def _queue_bind(self, *args: Any) -> None:
        """Tasks go straight to their queue. The file of bindings is not needed, and has the same race."""


class Transport(filesystem.Transport):
    Channel = Channel

"""Where test tasks leave their effects, and the files by which a test steers them."""

import json
import os
import time
from pathlib import Path


class Destination:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._log = self.folder / "effects.jsonl"
        self._log.touch()

    def record(self, name, **details):
        line = json.dumps({"name": name, "pid": os.getpid(), "at": time.time(), **details}, default=repr)
        # One appending write, so lines from many processes do not mix and a kill loses none.
        descriptor = os.open(self._log, os.O_WRONLY | os.O_APPEND)
        os.write(descriptor, f"{line}\n".encode())
        os.close(descriptor)

    def effects(self, name=None):
        lines = self._log.read_text().split("\n")[:-1]
        return [effect for effect in map(json.loads, lines) if name in (None, effect["name"])]

    def names(self):
        return [effect["name"] for effect in self.effects()]

    def set(self, flag):
        (self.folder / f"{flag}.flag").touch()

    def is_set(self, flag):
        return (self.folder / f"{flag}.flag").exists()

    def take(self, flag):
        """True for one caller only."""
        try:
            (self.folder / f"{flag}.flag").unlink()
        except FileNotFoundError:
            return False
        return True

    def wait_for(self, flag):
        while not self.is_set(flag):
            time.sleep(0.02)

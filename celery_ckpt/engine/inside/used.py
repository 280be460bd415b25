from collections import defaultdict
from hashlib import blake2b


class UsedNames:
    """A set that takes 16 bytes for each name, because one attempt may use millions."""

    def __init__(self) -> None:
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)

    def add(self, name: str) -> None:
        bucket, mark = self._place(name)
        bucket += mark

    def __contains__(self, name: str) -> bool:
        bucket, mark = self._place(name)
        return mark in bucket

    def _place(self, name: str) -> tuple[bytearray, bytes]:
        hashed = blake2b(name.encode(), digest_size=18).digest()
        return self._buckets[int.from_bytes(hashed[:2], "big") % 4096], hashed[2:]

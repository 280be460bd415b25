"""Turns a statement's bytes into text."""

import codecs
import math

from charset_normalizer import from_bytes

# In order of preference. A statement has so few accents that the library's own ranking misreads Western ones.
CANDIDATES = ["utf_8", "utf_16", "cp1252", "cp852"]


def decode(data: bytes, encoding: str | None) -> tuple[str, str | None]:
    """Return the text, and the encoding that was assumed if none was given and it is not UTF."""
    data = data.removeprefix(codecs.BOM_UTF8)
    if encoding is not None:
        return data.decode(encoding), None
    # With a threshold, it would take a file that is full of codes and numbers for noise.
    matches = from_bytes(data, cp_isolation=CANDIDATES, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: CANDIDATES.index(match.encoding))
    return str(match), None if match.encoding.startswith("utf") else match.encoding

"""Puts an MT940 entry's text on one line.

mt940 has a processor for structured :86: fields, which is not used because it discards the text that it cannot place.
"""

import re
from collections.abc import Iterable

# The subfields of a structured :86: that make one text, in the order shown: name, kind of posting, purpose, parties.
_SUBFIELDS = ("3[23]", "00", r"2\d|6[0-5]", r"7\d")
_LINE_WIDTH, _SUBFIELD_WIDTH = 65, 27


def entry_text(fields: Iterable[tuple[str, str]], extras: Iterable[str]) -> str:
    """Join an entry's :86: and :NS: fields, and then those of the `extras` that they do not repeat."""
    words = " ".join(_details(value) if tag == "86" else value for tag, value in fields).split()
    for extra in map(str.split, extras):
        if f" {' '.join(extra)} " not in f" {' '.join(words)} ":
            words += extra
    return " ".join(words)


def _details(value: str) -> str:
    # Spaces past the last column are padding. Those before it may part two words.
    lines = [line[:_LINE_WIDTH] + line[_LINE_WIDTH:].rstrip() for line in value.split("\n")]
    if re.match(r"\d{3}\?\d\d", joined := "".join(lines).strip()):
        return _structured(joined)
    return "".join(line if len(line) == _LINE_WIDTH else f"{line} " for line in lines)


def _structured(value: str) -> str:
    # Any other question mark may be the payer's own, so it stays.
    code, *pieces = re.split(r"\?([01]0|[237]\d|6[0-5])", value)
    for place in reversed(range(2, len(pieces), 2)):
        if pieces[place] in pieces[:place:2]:  # as is one whose number has been used
            pieces[place - 1 : place + 2] = ["{}?{}{}".format(*pieces[place - 1 : place + 2])]
    texts, others = dict.fromkeys(_SUBFIELDS, ""), []
    for number, piece in zip(pieces[::2], pieces[1::2], strict=True):
        if key := next((key for key in _SUBFIELDS if re.fullmatch(key, number)), None):
            # A full subfield runs on into the next, often in mid-word.
            texts[key] += piece if len(piece) >= _SUBFIELD_WIDTH else f"{piece} "
        else:
            others.append(piece)
    name, posting, purpose, parties = texts.values()
    # What the payer wrote follows SVWZ+, and says more than the references before it.
    references, _, remittance = purpose.partition("SVWZ+")
    return " ".join([name, posting, remittance, references, parties, *others, code])

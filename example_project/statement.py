"""Reads an MT940 bank statement."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, TypedDict

import mt940

from example_project.decoding import decode
from example_project.entry_text import entry_text

MAX_BYTES = 10 * 1024 * 1024

Field = tuple[str, str]  # a tag without its colons, and its value
_TAG = re.compile(r"(?m)^:\n?((?:\d\d|NS)[A-Z]?):")

# It logs its regular expressions on a parse error, which we report ourselves.
logging.getLogger("mt940").setLevel(logging.CRITICAL)


class BadStatement(Exception):
    """The file cannot be reconciled. The message says why."""


class Entry(TypedDict):
    number: int
    amount: Decimal
    reference: str
    text: str


@dataclass(frozen=True)
class Statement:
    text: str
    entries: list[Entry]
    warnings: list[str]


# mt940 finds its processors, such as the one for 30 February, by the name of the class.
class _Statement(mt940.tags.StatementGLS):
    """A :61: field with references of any length, and supplementary details on any number of lines."""

    pattern = (
        mt940.tags.StatementGLS.pattern.partition("(?P<customer_reference>")[0]
        + r"""
        # Rabobank pads the reference to 16 characters, and puts a name after it.
        (?P<customer_reference>(?:(?!//).){14}[ ]{2}|(?:(?!//).)*)
        (//(?P<bank_reference>.*))?
        (?P<extra_details>[\s\S]*)
        """
    )


def read_statement(path: Path, encoding: str | None = None) -> Statement:
    text, assumed = _read_text(path, encoding)
    entries: list[Entry] = []
    warnings, currencies = [], set()
    if assumed:
        example = re.search(r"[^ :\n]{0,20}[^\0-\x7f][^ :\n]{0,20}", text)
        reading = f", which gives {example[0]!r}" if example else ""
        warnings.append(f"the file is not UTF, so {assumed} was assumed{reading}. If that is wrong, pass --encoding")
    for line, fields in _statements(text):
        where = f"the statement at line {line}"
        parsed = _parse(fields, where)
        amounts = [transaction.data["amount"] for transaction in parsed]
        opening, closing = (_balance(parsed.data, side, where) for side in ("opening", "closing"))
        if gap := closing.amount - opening.amount - sum(amount.amount for amount in amounts):
            warnings.append(f"the balances of {where} differ from its entries by {gap}")
        currencies |= {amount.currency or opening.currency for amount in amounts}
        for transaction, texts in zip(parsed, _text_fields(fields), strict=True):
            entries.append(_entry(len(entries) + 1, transaction.data, texts))
    if len(currencies) > 1:
        raise BadStatement(f"it mixes {' and '.join(sorted(currencies))}, which have no one net. Split it by currency.")
    return Statement(text, entries, warnings)


def _read_text(path: Path, encoding: str | None) -> tuple[str, str | None]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadStatement(f"it cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise BadStatement(f"it is larger than the limit of {MAX_BYTES // 1024 // 1024} MiB.")
    try:
        text, assumed = decode(data, encoding)
    except LookupError:
        raise BadStatement(f"{encoding!r} is not a known encoding. Use a name such as cp1250 or utf-8.") from None
    except UnicodeError as error:
        raise BadStatement(f"it is not in the encoding {encoding}: {error}.") from None
    # Files joined end to end have a byte-order mark in the middle, and some banks frame each statement.
    text = re.sub("[\ufeff\x01\x03\x1a]", "", text)
    if not text.strip():
        raise BadStatement("it is empty.")
    if "\0" in text:
        raise BadStatement("it is not an MT940 statement: it holds binary data.")
    text = re.sub(r"\r*\n|\r", "\n", text)
    # A tag counts only at the very start of a line.
    return re.sub(r"(?m)^(?:[ \t]+|\{1:.*\{4:)(?=:(?:\d\d[A-Z]?|NS):)", "", text), assumed


def _statements(text: str) -> list[tuple[int, list[Field]]]:
    """Return each statement's first line number and its fields."""
    if not re.search(r"(?m)^:20:", text):
        raise BadStatement("it is not an MT940 statement: no line starts with the tag :20:.")
    tags = list(_tags(text))
    statements: list[tuple[int, list[Field]]] = []
    line, counted = 1, 0
    for tag, end in zip(tags, [*(tag.start() for tag in tags[1:]), len(text)], strict=True):
        if tag[1] == "20":
            line, counted = line + text.count("\n", counted, tag.start()), tag.start()
            statements.append((line, []))
        elif statements:
            statements[-1][1].append((tag[1], text[tag.end() : end]))
        elif tag[1] == "61":
            raise BadStatement("it has entries before its first :20: tag, so its start is missing.")
    return statements


def _tags(text: str) -> Iterator[re.Match[str]]:
    """Yield the tags. Among entries, a line that starts like :25: is wrapped text, such as the end of 16:25:37."""
    among_entries = False
    for tag in _TAG.finditer(text):
        number = tag[1][:2]
        if among_entries and number == "60":
            line = 1 + text.count("\n", 0, tag.start())
            raise BadStatement(f"the entries before line {line} have no closing balance (:62F:), so they are cut off.")
        if number in ("61", "62"):
            among_entries = number == "61"
        if not among_entries or number in ("61", "86", "NS"):
            yield tag


def _text_fields(fields: list[Field]) -> list[list[Field]]:
    """Return each entry's :86: and :NS: fields. Those before the entries or after a balance are no entry's."""
    entries: list[list[Field]] = []
    current: list[Field] = []
    for tag, value in fields:
        if tag[:2] in ("86", "NS"):
            current.append((tag[:2], value))
        else:
            current = []
            if tag[:2] == "61":
                entries.append(current)
    return entries


def _parse(fields: list[Field], where: str) -> mt940.models.Transactions:
    """Parse the balances and the :61: fields."""
    numbers = [tag[:2] for tag, _ in fields]
    if "34" in numbers and "60" not in numbers:
        raise BadStatement(f"{where} is an interim report (MT942), with no balances. Use the day's MT940 statement.")
    # The indent keeps mt940 from taking a wrapped line for a tag.
    block = "".join(f":{tag}:" + value.replace("\n:", "\n :") for tag, value in fields if tag[:2] in ("60", "61", "62"))
    # Some closing balances have no currency, and mt940 would take three of the amount's digits for it.
    block = re.sub(r"(?m)^(:62[FM]?:[CD]\d{6})(?=\d)", r"\1XXX", block)
    # Without its options, a reversed credit counts as a second credit.
    parsed = mt940.models.Transactions(tags={_Statement.id: _Statement()}, options=mt940.Options.all())
    try:
        parsed.parse(block)
    except ArithmeticError:
        raise BadStatement(f"{where} has an amount that is not like 1234,56.") from None
    except (RuntimeError, ValueError, LookupError, TypeError) as error:
        cause = repr(error.args[-1][:80]) if isinstance(error, RuntimeError) else str(error)
        raise BadStatement(f"{where} has a field that is not valid MT940: {cause}.") from None
    # With no type code after it, mt940 cuts an amount short or merges the entry with the next.
    if numbers.count("61") != len(parsed) or not all(transaction.data.get("id") for transaction in parsed):
        raise BadStatement(f"{where} has a :61: line whose amount is not like 1234,56 followed by a type code.")
    return parsed


def _balance(data: dict[str, Any], side: str, where: str) -> Any:
    for prefix in ("final_", "intermediate_", ""):
        if balance := data.get(f"{prefix}{side}_balance"):
            return balance.amount
    tag = ":60F:" if side == "opening" else ":62F:"
    raise BadStatement(f"{where} has no {side} balance ({tag}), so it is cut off or is not MT940.")


def _entry(number: int, data: dict[str, Any], texts: list[Field]) -> Entry:
    customer, bank = ((data[name] or "").strip() for name in ("customer_reference", "bank_reference"))
    # What runs past the standard's 16 characters may be a name or a purpose.
    extras = [data["extra_details"], customer if len(customer) > 16 else ""]
    return Entry(
        number=number, amount=data["amount"].amount, reference=bank or customer, text=entry_text(texts, extras)
    )

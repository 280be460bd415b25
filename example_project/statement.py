"""Reads an MT940 bank statement."""

import codecs
import logging
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, TypedDict

import mt940

MAX_BYTES = 10 * 1024 * 1024

# Without `reversal_sign`, a reversed credit counts as a second credit.
_OPTIONS = mt940.Options(reversal_sign=True, case_insensitive_marks=True, unbounded_details=True)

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


def read_statement(path: Path) -> Statement:
    text = _read_text(path)
    starts = [found.start() for found in re.finditer(r"(?m)^:20:", text)]
    if not starts:
        raise BadStatement("it is not an MT940 statement: no line starts with the tag :20:.")
    if re.search(r"(?m)^:61:", text[: starts[0]]):
        raise BadStatement("it has entries before its first :20: tag, so its start is missing.")
    entries: list[Entry] = []
    warnings, currencies = [], set()
    line = 1 + text.count("\n", 0, starts[0])
    for start, end in zip(starts, [*starts[1:], len(text)], strict=True):
        where = f"the statement at line {line}"
        parsed = _parse(text[start:end], where)
        amounts = [transaction.data["amount"].amount for transaction in parsed]
        opening, closing = (_balance(parsed.data, side, where) for side in ("opening", "closing"))
        if gap := closing.amount - opening.amount - sum(amounts):
            warnings.append(f"the balances of {where} differ from its entries by {gap}")
        if amounts:
            currencies.add(opening.currency)
        entries += [_entry(number, found.data) for number, found in enumerate(parsed, len(entries) + 1)]
        line += text.count("\n", start, end)
    if len(currencies) > 1:
        raise BadStatement(f"it mixes {' and '.join(sorted(currencies))}, which have no one net. Split it by currency.")
    return Statement(text, entries, warnings)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadStatement(f"it cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise BadStatement(f"it is larger than the limit of {MAX_BYTES // 1024 // 1024} MiB.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except UnicodeDecodeError:
        # mt940 would guess code page 852. Windows-1252 is Latin-1 with the euro sign and quotes added.
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    # Files joined end to end have a byte-order mark in the middle, and some banks frame each statement.
    text = re.sub("[\ufeff\x01\x03\x1a]", "", text)
    if not text.strip():
        raise BadStatement("it is empty.")
    if "\0" in text:
        raise BadStatement("it is not an MT940 statement: it holds binary data.")
    text = re.sub(r"\r*\n|\r", "\n", text)
    # A tag counts only at the very start of a line.
    return re.sub(r"(?m)^(?:[ \t]+|\{1:.*\{4:)(?=:\d\d[A-Z]?:)", "", text)


def _parse(block: str, where: str) -> mt940.models.Transactions:
    parsed = mt940.models.Transactions(options=_OPTIONS)
    try:
        parsed.parse(block)
    except (RuntimeError, ValueError, ArithmeticError, LookupError, TypeError) as error:
        cause = repr(error.args[-1][:80]) if isinstance(error, RuntimeError) else str(error)
        raise BadStatement(f"{where} has a field that is not valid MT940: {cause}.") from None
    # With no type code after it, mt940 cuts an amount short or merges the entry with the next.
    lines = len(re.findall(r"(?m)^:61:", block))
    if lines != len(parsed) or not all(transaction.data.get("id") for transaction in parsed):
        raise BadStatement(f"{where} has a :61: line whose amount is not like 1234,56 followed by a type code.")
    return parsed


def _balance(data: dict[str, Any], side: str, where: str) -> Any:
    for prefix in ("final_", "intermediate_", ""):
        if balance := data.get(f"{prefix}{side}_balance"):
            return balance.amount
    tag = ":60F:" if side == "opening" else ":62F:"
    raise BadStatement(f"{where} has no {side} balance ({tag}), so it is cut off or is not MT940.")


def _entry(number: int, data: dict[str, Any]) -> Entry:
    parts = (data.get(name) for name in ("applicant_name", "posting_text", "purpose", "transaction_details"))
    return Entry(
        number=number,
        amount=data["amount"].amount,
        reference=data.get("bank_reference") or data.get("customer_reference") or "",
        text=" ".join(" ".join(filter(None, parts)).split()),
    )

import codecs
from decimal import Decimal
from pathlib import Path

import pytest

import example_project
from example_project.statement import MAX_BYTES, BadStatement, read_statement

OWN = Path(example_project.__file__).with_name("statement.sta").read_text()
ACCENTED = OWN.replace("Birchfield Cafe", "Café Müller & Söhne")


@pytest.fixture
def read(tmp_path):
    def read_bytes(data):
        path = tmp_path / "statement.sta"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_statement(path)

    return read_bytes


SAVED_AS = {
    "utf-8": ACCENTED.encode(),
    "latin-1": ACCENTED.encode("latin-1"),
    "utf-16": ACCENTED.encode("utf-16"),
    "bom and crlf": codecs.BOM_UTF8 + ACCENTED.replace("\n", "\r\n").encode(),
    "cr": ACCENTED.replace("\n", "\r"),
    "indented": ACCENTED.replace("\n:61:", "\n  :61:"),
    "in a swift envelope": "{1:F01TESTXXXXAXXX0000000000}{2:O940}{4:" + ACCENTED.rstrip() + "}\n",
    "under a title": f"Statement of account\n\n{ACCENTED}",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_however_it_was_saved_it_reads_the_same(read, form):
    statement = read(SAVED_AS[form])
    assert (len(statement.entries), statement.warnings) == (15, [])
    assert sum(entry["amount"] for entry in statement.entries) == Decimal("8280.79")
    assert statement.entries[1]["text"] == "Café Müller & Söhne: invoice 7734"


def test_reversals_have_the_opposite_sign(read):
    amounts = {entry["text"]: entry["amount"] for entry in read(OWN).entries}
    assert amounts["Dunmore Prints: credit reversed"] == Decimal("-460.00")
    assert amounts["Electricity: debit returned"] == Decimal("734.16")


def test_balances_that_do_not_add_up_give_a_warning(read):
    [warning] = read(OWN + OWN.replace("C1840,00", "C1830,00")).warnings
    assert "line 37" in warning
    assert "by 10.00" in warning


BAD = {
    "empty": b"",
    "binary data": b"%PDF-1.7\n\0\xff\xfe",
    "no line starts with the tag :20:": "date,amount\n2026-12-23,5.00\n",
    "no closing balance": OWN[: OWN.index(":61:2612231223D18")],
    "start is missing": OWN[OWN.index(":61:") :] + OWN,
    "amount is not like 1234,56": OWN.replace("C1840,00", "C1840.00"),
    "not valid MT940: 'oops": OWN.replace(":61:2612231223C1840", ":61:oops"),
    "month": OWN.replace(":61:2612231223C1840", ":61:2613231223C1840"),
    "mixes EUR and USD": OWN + OWN.replace("EUR", "USD"),
    "limit of 10 MiB": b" " * (MAX_BYTES + 1),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_names_the_cause(read, cause):
    with pytest.raises(BadStatement, match=cause):
        read(BAD[cause])

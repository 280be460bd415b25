import codecs
from decimal import Decimal
from pathlib import Path

import pytest

import example_project
from example_project.statement import MAX_BYTES, BadStatement, read_statement

OWN = Path(example_project.__file__).with_name("statement.sta").read_text()
ACCENTED = OWN.replace("Birchfield Cafe", "Café Müller & Söhne")
ASSUMED = "the file is not UTF, so cp1252 was assumed, which gives 'Café'. If that is wrong, pass --encoding"


def one_entry(rest, after=""):
    """A statement with a credit of 1.50, whose :61: field goes on with `rest` after the type code."""
    return f":20:A\n:25:1\n:28C:1\n:60F:C261222EUR5,\n:61:261223C1,50NTRF{rest}\n:62F:C261223EUR6,50\n{after}"


@pytest.fixture
def read(tmp_path):
    def read_bytes(data, encoding=None):
        path = tmp_path / "statement.sta"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_statement(path, encoding)

    return read_bytes


SAVED_AS = {
    "utf-8": ACCENTED.encode(),
    "latin-1": ACCENTED.encode("latin-1"),
    "latin-1 after a bom": codecs.BOM_UTF8 + ACCENTED.encode("latin-1"),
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
    assert (len(statement.entries), statement.warnings) == (15, [ASSUMED] if "latin-1" in form else [])
    assert sum(entry["amount"] for entry in statement.entries) == Decimal("8280.79")
    assert statement.entries[1]["text"] == "Café Müller & Söhne: invoice 7734"


@pytest.mark.parametrize(
    "words", ["Café", "Zürich", "Françoise", "ACME®", "5 €", "1º andar", "Hyvää päivää " * 4 + "!"]
)
def test_a_short_western_statement_is_read_as_western(read, words):
    assert read(one_entry(f"\n:86:{words}").encode("cp1252")).entries[0]["text"] == words


def test_code_page_852_is_assumed_where_windows_1252_does_not_fit(read):
    statement = read(one_entry("\n:86:Przelew środków Łódź").encode("cp852"))
    assert statement.entries[0]["text"] == "Przelew środków Łódź"
    assert "cp852 was assumed, which gives 'środków'" in statement.warnings[0]


def test_a_wrong_guess_is_shown(read):
    [warning] = read(one_entry("\n:86:Kraków").encode("cp852")).warnings
    assert "cp1252 was assumed, which gives 'Krak¢w'" in warning


@pytest.mark.parametrize("encoding", ["cp852", "windows-1250", "utf-16-le"])
def test_a_given_encoding_is_used_without_a_warning(read, encoding):
    statement = read(one_entry("\n:86:Dvořák, Kraków").encode(encoding), encoding)
    assert (statement.entries[0]["text"], statement.warnings) == ("Dvořák, Kraków", [])


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [("klingon", "'klingon' is not a known"), ("hex", "'hex' is not a known"), ("utf-8", "not in the encoding utf-8")],
)
def test_a_bad_encoding_names_the_cause(read, encoding, cause):
    with pytest.raises(BadStatement, match=cause):
        read(ACCENTED.encode("latin-1"), encoding)


IBAN = "NL00TEST0123456789"
DIALECTS = {
    "an iban as the reference": (f"{IBAN}\nj doe\n:86:{IBAN} j doe\n\nRent\n", IBAN, f"{IBAN} j doe Rent"),
    "a long reference and the bank's": (f"{'R' * 35}//B1\n:86:Rent", "B1", f"Rent {'R' * 35}"),
    "a long bank reference": (f"NONREF//{'B' * 30}\nCard", "B" * 30, "Card"),
    "a name after a padded reference": ("0123456789      J. Doe\n:86:Rent\n:86:May", "0123456789", "Rent May J. Doe"),
    "details on several lines": ("R\nCard 12\nat 16\n:25:37", "R", "Card 12 at 16 :25:37"),
    "numbered :NS:": ("R\n:NS:01Rent\n15J. Doe", "R", "01Rent 15J. Doe"),
    "an :NS: that starts with an amount": ("R\n:NS:1500 EUR rent", "R", "1500 EUR rent"),
    "free :NS:": ("R\n:NS:Rent for\n2026", "R", "Rent for 2026"),
    "a full line": (f"R\n:86:{'x' * 60} Invo\nice 7\npaid", "R", f"{'x' * 60} Invoice 7 paid"),
    "a wrapped line like :25:": ("R\n:86:At 16\n:25:37 in Ghent", "R", "At 16 :25:37 in Ghent"),
    "a wrapped line like :20:": ("R\n:86:106?20At 16\n:20:37 in Ghent", "R", "At 16:20:37 in Ghent 106"),
    "subfields": (
        "R\n:86:166?00CREDIT?109?20Rent?30BIC?31DE00?32Doe?35Roe?60and gas?70Ghent",
        "R",
        "Doe CREDIT Rent and gas Ghent 9 BIC DE00 Roe 166",
    ),
    "keywords": ("R\n:86:166?20First?21EREF+E1?22KREF+K1?23SVWZ+Rent", "R", "Rent First EREF+E1 KREF+K1 166"),
    "a full subfield": ("R\n:86:166?20Rent for the house in Novem?21ber", "R", "Rent for the house in November 166"),
    "like a repeated subfield": ("R\n:86:166?20Why?2024 rent", "R", "Why?2024 rent 166"),
    "a space at the wrap": ("R\n:86:166?20Rent \nMay?2\n1paid", "R", "Rent May paid 166"),
    "question marks": ("R\n:86:166?20Paid? Or not?99 due?", "R", "Paid? Or not?99 due? 166"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_dialect_keeps_its_reference_and_its_text(read, dialect):
    rest, reference, text = DIALECTS[dialect]
    statement = read(one_entry(rest))
    assert statement.entries == [{"number": 1, "amount": Decimal("1.50"), "reference": reference, "text": text}]
    assert statement.warnings == []


def test_a_remark_on_the_statement_is_no_entrys_text(read):
    text = one_entry("R\n:86:Rent", after=":86:New fees from May\n").replace(":60F:", ":NS:22J. Doe\n:60F:")
    assert [entry["text"] for entry in read(text * 2).entries] == ["Rent", "Rent"]


@pytest.mark.parametrize(
    ("usual", "odd"),
    [(":61:261223", ":61:260230"), ("EUR6,50", "6,50"), (":28C:1", ":28C:2026/12/1"), ("C1,50", "CR\n1,50")],
)
def test_odd_fields_leave_the_amounts_right(read, usual, odd):
    statement = read(one_entry("R").replace(usual, odd))
    assert ([entry["amount"] for entry in statement.entries], statement.warnings) == ([Decimal("1.50")], [])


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
    "before line 16 have no closing": OWN[: OWN.index(":61:2612231223D18")] + OWN,
    "interim report": ":20:A\n:25:1\n:34F:EUR0,\n:61:261223C1,50NTRFR\n:90C:1EUR1,50\n",
    "an amount that is not like": OWN.replace("C1840,00", "C1,840,00"),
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

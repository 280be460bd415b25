"""`python -m example_project`, with its real workers and its real kill."""

import codecs
import json
import os
import re
import subprocess
import sys

import pytest

from example_project.bank_server import Bank
from example_project.workers import Worker
from tests.example.test_statement import OWN
from tests.support.selection import THOROUGH
from tests.support.site import ROOT

PUBLIC = ROOT.parent / "shared" / "statements" / "sepa_mt9401.sta"


def example(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, "-m", "example_project", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, encoding="utf-8")


@pytest.mark.skipif(not PUBLIC.exists(), reason="the public sample statement is not beside the checkout")
@pytest.mark.parametrize("windows", [False, True], ids=["as published", "bom and crlf"])
def test_a_public_statement(tmp_path, windows):
    data = PUBLIC.read_bytes()
    (tmp_path / "in.sta").write_bytes(codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n") if windows else data)
    done = example("--statement", "in.sta", "--json", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == {"entries": 97, "net": "-9269135.90", "kills": 1, "duplicates": 0}
    assert [path.name for path in tmp_path.iterdir()] == ["in.sta"]


def test_it_compares_with_a_stock_chain_and_reads_latin_1(tmp_path):
    (tmp_path / "in.sta").write_bytes(
        OWN.replace("Transfer with no reference", "Überweisung à Genève").encode("latin-1")
    )
    done = example("--statement", tmp_path / "in.sta", PYTHONIOENCODING="utf-8")
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert {"Workers killed 1 1", "Journals and notices written twice 15 0", "Invoices paid twice 2 0"} <= {*lines}
    assert "read 1, match 1, post 1, approve 2" in done.stdout
    assert "15 entries, net 8280.79, 5 payouts." in lines
    assert "75.00 Überweisung à Genève" in lines
    assert "cp1252 was assumed" in done.stderr


def test_the_encoding_reaches_running_workers(tmp_path, monkeypatch):
    (tmp_path / "in.sta").write_bytes(OWN.replace("Transfer with no reference", "Dvořák").encode("cp1250"))
    with Bank().start() as bank:
        monkeypatch.setenv("EXAMPLE_FOLDER", str(tmp_path))
        monkeypatch.setenv("EXAMPLE_BANK_URL", bank.url)
        worker = Worker("running", tmp_path)
        try:
            options = ("--statement", tmp_path / "in.sta", "--encoding", "cp1250", "--running-workers")
            done = example(*options, PYTHONIOENCODING="utf-8")
        finally:
            worker.kill()
            bank.shutdown()
    assert (done.returncode, done.stderr) == (0, "")
    assert "75.00  Dvořák" in done.stdout


def test_a_statement_with_no_entries(tmp_path):
    (tmp_path / "in.sta").write_text(":20:QUIET\n:25:1\n:28C:1\n:60F:C261222EUR5,\n:62F:C261223EUR5,\n")
    done = example("--statement", tmp_path / "in.sta", "--json")
    assert json.loads(done.stdout) == {"entries": 0, "net": "0.00", "kills": 1, "duplicates": 0}


@pytest.mark.parametrize(("name", "cause"), [("README.md", "not an MT940 statement"), ("nothing", "No such file")])
def test_a_file_that_is_no_statement(name, cause):
    done = example("--statement", name, "--json")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert cause in done.stderr


def test_a_night_with_kills_balances_and_redoes_its_failure():
    done = example("night", "--merchants", 100, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr, report.pop("busiest_second") > 0) == (0, "", True)
    counts = {"merchants": 100, "paid": 100, "tolerated": 1, "reversed": 1, "kills": 3, "duplicates": 0}
    assert report == counts | {"balanced": True}


def test_a_night_shows_its_progress_and_a_summary():
    done = example("night", "--merchants", 5, PYTHONIOENCODING="utf-8")
    assert re.search(r"^Paid ━+ 100% .* 5/5$", done.stderr, re.MULTILINE)
    assert {"Merchants paid 5 of 5", "Paid twice 0"} <= {" ".join(line.split()) for line in done.stdout.splitlines()}


@pytest.mark.skipif(not THOROUGH, reason="it takes up to ten minutes")
@pytest.mark.timeout(1800)
def test_a_whole_night_on_postgres(new_store):
    done = example("night", "--merchants", 2000, "--database", new_store("postgres")["ckpt_store_url"])
    lines = {" ".join(line.split()) for line in done.stdout.splitlines()}
    assert {"Merchants paid 2,000 of 2,000", "Failed, reversed and redone 20", "Paid twice 0"} <= lines
    assert done.returncode == 0


def test_a_night_with_bad_options():
    assert "not in the range" in example("night", "--merchants", 0).stderr
    assert "The database cannot be used" in example("night", "--database", "nothing").stderr

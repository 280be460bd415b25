"""The example tests itself with celery_ckpt's pytest plugin."""

import shutil
import uuid
from pathlib import Path

import pytest

from example_project import books
from example_project.app import app
from example_project.bank_server import Bank
from example_project.statement import read_statement
from example_project.tasks import reconciliation


@pytest.fixture
def ckpt_app(statement):
    return app


@pytest.fixture
def bank(monkeypatch):
    with Bank().start() as server:
        monkeypatch.setenv("EXAMPLE_BANK_URL", server.url)
        yield server
        server.shutdown()


@pytest.fixture
def statement(tmp_path, monkeypatch):
    monkeypatch.setenv("EXAMPLE_FOLDER", str(tmp_path))
    app.conf.books_url = f"sqlite:///{tmp_path / 'books.db'}"
    books.engine.cache_clear()
    return Path(shutil.copy(Path(__file__).with_name("statement.sta"), tmp_path))


def new_night(statement):
    night = str(uuid.uuid4())
    books.make_up_ledger(night, read_statement(statement).entries)
    return reconciliation(night, statement)


def answer(trial, yes=True):
    trial.run.signal("approval", yes, subject="5 payouts, 1310.25 in all")


def test_no_crash_posts_or_pays_twice(ckpt_sandbox, bank, statement):
    for nights, trial in enumerate(ckpt_sandbox.crash_points(lambda: new_night(statement), then=answer), 1):
        assert trial.get()["payouts"] == 5
        assert (len(bank.payments), len(books.rows_of(books.journals, None))) == (5 * nights, 15 * nights)


def test_the_token_is_renewed_after_a_long_wait(ckpt_sandbox, bank, statement):
    trial = ckpt_sandbox.run(new_night(statement), twice=True)
    ckpt_sandbox.advance(3600)
    answer(trial)
    assert (trial.state, trial.ran.count("login"), trial.ran.count("post")) == ("SUCCESS", 2, 1)


def test_nothing_is_paid_once_the_statement_has_changed_or_the_payouts_are_rejected(ckpt_sandbox, bank, statement):
    rejected, edited = (ckpt_sandbox.run(new_night(statement)) for _ in range(2))
    answer(rejected, yes=False)
    statement.write_text(statement.read_text() + "\n")
    answer(edited)
    assert (rejected.state, edited.state, bank.payments) == ("IGNORED", "PARKED", {})

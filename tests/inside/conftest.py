import re

import pytest
import sqlalchemy as sa

from tests.support.bank import Bank
from tests.support.money_tasks import journals


class Books:
    """An app's own database."""

    def __init__(self, url):
        self.url = url
        self.engine = sa.create_engine(url)
        journals.create(self.engine)

    def entries(self):
        with self.engine.connect() as connection:
            return sorted(connection.scalars(sa.select(journals)))


@pytest.fixture
def make_books(request, new_store, tmp_path):
    def make(kind):
        url = f"sqlite:///{tmp_path / 'books.db'}" if kind == "sqlite" else new_store(kind)["ckpt_store_url"]
        books = Books(re.sub("^mysql:", "mysql+pymysql:", url))
        request.addfinalizer(books.engine.dispose)
        return books

    return make


@pytest.fixture
def make_bank(request):
    def make(*, honours_keys=False):
        bank = Bank(honours_keys=honours_keys)
        request.addfinalizer(bank.close)
        return bank

    return make

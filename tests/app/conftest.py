import pytest
import sqlalchemy as sa

from celery_ckpt.model.pending import PENDING_TABLE
from tests.night.conftest import Shop


@pytest.fixture
def shop(lab):
    return Shop(lab)


@pytest.fixture
def books(request, lab, make_books):
    """The lab's database named "books": on SQLite, unless the test is marked with `on_each_database`."""
    made = make_books(getattr(request, "param", "sqlite"))
    lab.app.conf.ckpt_databases = {"books": made.engine}
    return made


on_each_database = pytest.mark.parametrize("books", ["sqlite", "postgres", "mariadb", "mysql"], indirect=True)


def pending(books):
    with books.engine.connect() as connection:
        return connection.scalar(sa.text(f"SELECT count(*) FROM {PENDING_TABLE}"))

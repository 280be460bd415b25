import sqlalchemy as sa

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

"""What the samples take for granted."""

import sqlalchemy as sa


class Bank:
    class Declined(Exception):
        pass

    def __init__(self):
        self.transfers = {}
        self.loses = None  # the next "request", or the next "reply"

    @property
    def paid(self):
        return list(self.transfers.values())

    def transfer(self, key, *details):
        lost, self.loses = self.loses, None
        if lost != "request":
            self.transfers.setdefault(key, list(details))
        if lost:
            raise TimeoutError
        return self.transfers[key]

    def find_transfer(self, key):
        return self.transfers.get(key)


class Books:
    def __init__(self):
        self.engine = sa.create_engine("sqlite:///books.db", poolclass=sa.NullPool)
        self.journals = sa.Table("journals", sa.MetaData(), sa.Column("id", sa.Integer))
        self.journals.create(self.engine)

    def post(self, connection, number):
        connection.execute(self.journals.insert(), {"id": number})

    @property
    def posted(self):
        with self.engine.connect() as connection:
            return connection.scalars(self.journals.select()).all()

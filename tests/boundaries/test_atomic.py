"""`atomic` and `ckpt_atomic` on SQLAlchemy."""

from contextlib import suppress

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from celery_ckpt import InvalidAction, InvalidBoundary, InvalidSetting, atomic_table
from tests.support.money_tasks import journals, post

DATABASES = ["sqlite", "postgres", "mariadb"]


class Journal:
    pass


orm.registry().map_imperatively(Journal, journals, primary_key=[journals.c.entry])


def add(session, entry):
    session.add(Journal(entry=entry))
    return f"posted {entry}"


@pytest.mark.parametrize("database", [*DATABASES, "mysql", "pgbouncer"])
@pytest.mark.parametrize("sessions", [False, True])
def test_a_block_commits_once_wherever_it_is_cut_short(lab, make_books, database, sessions):
    books, amount = make_books(database), ["a"]
    using = orm.sessionmaker(books.engine) if sessions else books.engine

    @lab.task(ckpt_max_crashes=9)
    def book(self):
        return self.ckpt.atomic("post", add if sessions else post, amount, using=using)

    for point in ("after_intent", "in_transaction", "after_work", "after_record"):
        lab.crash_at(point, "post")
    run = lab.start(book.s())
    assert (run.get(), books.entries()) == ("posted a", ["a"])
    run.rewind("book")
    assert (run.get(), books.entries()) == ("posted a", ["a"])
    amount[0] = "b"
    run.rewind("book")
    assert (run.state, books.entries()) == ("PARKED", ["a"])
    run.rewind("book", forget=[("book", "post")])
    assert (run.get(), books.entries()) == ("posted b", ["a", "b"])


def commit(connection):
    post(connection, "a")
    with suppress(InvalidBoundary):
        connection.commit()


def roll_back_and_go_on(connection):
    connection.exec_driver_sql("ROLLBACK")


@pytest.mark.parametrize("database", DATABASES)
@pytest.mark.parametrize(
    "fault",
    [
        lambda connection: [post(connection, "a"), 1 / 0],
        commit,
        roll_back_and_go_on,
        lambda connection: {post(connection, "a")},
    ],
)
def test_a_block_that_fails_leaves_nothing_and_can_run_again(lab, make_books, database, fault):
    books, functions = make_books(database), [lambda connection: post(connection, "b"), fault]

    @lab.task
    def book(self):
        return self.ckpt.atomic("post", functions.pop(), using=books.engine)

    assert (lab.start(book.s()).state, books.entries()) == ("FAILURE", [])
    lab.run.resume()
    assert (lab.run.get(), books.entries()) == ("posted b", ["b"])


def test_a_block_that_commits_behind_sqlalchemys_back_and_then_fails_parks(lab, make_books):
    books = make_books("postgres")

    @lab.task
    def book(self):
        self.ckpt.atomic("post", lambda c: [post(c, "a"), c.exec_driver_sql("COMMIT"), 1 / 0], using=books.engine)

    assert "committed its own transaction" in lab.start(book.s()).status().reason
    lab.run.resolve("book", "post", happened=True, value=None)
    assert (lab.run.state, books.entries()) == ("SUCCESS", ["a"])


def test_a_sessions_own_commit_only_flushes(lab, make_books):
    books = make_books("sqlite")

    @lab.task
    def book(self):
        self.ckpt.atomic("post", lambda s: [add(s, "a"), s.commit(), 1 / 0], using=orm.sessionmaker(books.engine))

    assert (lab.start(book.s()).state, books.entries()) == ("FAILURE", [])


@pytest.mark.parametrize("database", DATABASES)
def test_a_whole_body_is_one_block(lab, make_books, database):
    books, bodies = make_books(database), []

    @lab.task(ckpt_atomic=orm.sessionmaker(books.engine))
    def book(self, entry):
        bodies.append(entry)
        add(self.ckpt.connection, entry)
        self.ckpt.progress(1)
        if entry == "first try":
            return self.retry(("kept",), throw=False)
        self.request.chain = None
        return entry

    lab.crash_at("after_work", "book")
    run = lab.start(book.s("first try"), book.s())
    assert (run.get(), bodies, books.entries()) == ("kept", ["first try", "kept"], ["kept"])
    assert (book("called"), books.entries()) == ("called", ["called", "kept"])


@pytest.mark.parametrize(("point", "entries"), [("in_transaction", []), ("after_work", ["a"])])
def test_an_unfinished_block_is_skipped_or_forgotten_only_if_it_has_not_committed(lab, make_books, point, entries):
    books = make_books("postgres")

    @lab.task(ckpt_on_crash="park")
    def book(self):
        return self.ckpt.atomic("post", post, ("a",), using=books.engine)

    lab.crash_at(point, "post")
    run = lab.start(book.s())
    if entries:
        for action in (lambda: run.skip("book", value=1), lambda: run.rewind("book", forget=[("book", "post")])):
            with pytest.raises(InvalidAction, match=r"has committed.*'posted a'"):
                action()
    else:
        run.skip("book", value=1)
    assert books.entries() == entries
    run.rewind("book")
    assert (run.get(), books.entries()) == ("posted a", ["a"])


def in_core(books, ckpt):
    with books.engine.begin() as connection:
        ckpt.step("a", lambda: post(connection, "a"))


def in_session(books, ckpt):
    with orm.Session(books.engine) as session:
        add(session, "a")
        ckpt.effect("a", pytest.fail)


def in_loop(books, ckpt):
    with books.engine.begin() as connection:
        for entry in ckpt.iterate("a", "ab", key=str):
            connection.exec_driver_sql(
                f"-- a comment\n/* and more */ with x as (select 1) insert into journals values ('{entry}')"
            )


def in_block(books, ckpt):
    ckpt.atomic("a", lambda connection: [post(connection, "a"), ckpt.step("b", str)], using=books.engine)


@pytest.mark.parametrize("misuse", [in_core, in_session, in_loop, in_block])
def test_a_boundary_inside_a_transaction_that_may_roll_back_is_an_error(lab, make_books, misuse):
    books = make_books("postgres")

    @lab.task
    def book(self):
        misuse(books, self.ckpt)

    assert isinstance(lab.start(book.s()).result, InvalidBoundary)
    assert books.entries() == []


def test_a_transaction_that_has_only_read_or_has_ended_is_in_nobodys_way(lab, make_books):
    books = make_books("postgres")

    @lab.task
    def book(self):
        with (
            orm.Session(books.engine) as session,
            books.engine.execution_options(isolation_level="AUTOCOMMIT").connect() as loose,
        ):
            add(session, "a")
            session.commit()
            post(loose, "b")
            return [row.entry for row in self.ckpt.iterate("rows", session.query(Journal), key=lambda row: row.entry)]

    assert lab.start(book.s()).get() == ["a", "b"]


@pytest.mark.parametrize("database", DATABASES)
def test_what_cannot_be_atomic_is_refused(lab, make_books, database):
    books = make_books(database)
    for message, using in {
        "AUTOCOMMIT": books.engine.execution_options(isolation_level="AUTOCOMMIT"),
        "not Session": orm.Session(books.engine),
        "`binds`": orm.sessionmaker(binds={Journal: books.engine}),
    }.items():

        @lab.task
        def book(self, using=using):
            self.ckpt.atomic("post", post, ("a",), using=using)

        assert message in str(lab.start(book.s(), run_id=message).result)
    assert books.entries() == []


def test_the_table_can_come_from_the_apps_own_migrations(lab, make_books):
    books, metadata = make_books("postgres"), sa.MetaData()
    lab.engine.store.identity()
    lab.engine.store.close()
    lab.app.conf.ckpt_auto_migrate = False

    @lab.task(ckpt_atomic=books.engine)
    def book(self):
        return post(self.ckpt.connection, "a")

    with pytest.raises(InvalidSetting, match="atomic_table"):
        lab.start(book.s()).get()
    atomic_table(metadata)
    metadata.create_all(books.engine)
    lab.run.resume()
    assert (lab.run.get(), books.entries()) == ("posted a", ["a"])


def test_a_block_is_barred_in_every_schema_that_it_may_be_in_and_cannot_be_declared_done(lab, make_books):
    books, engines = make_books("postgres"), []
    for schema in ("one", "two"):
        with books.engine.begin() as connection:
            connection.exec_driver_sql(f"CREATE SCHEMA {schema}")
        engines.append(
            sa.create_engine(books.url, connect_args={"options": f"-csearch_path={schema}"}, poolclass=sa.NullPool)
        )
        atomic_table(sa.MetaData()).create(engines[-1])

    @lab.task(ckpt_atomic=engines[1], ckpt_on_crash="park")
    def book(self):
        pass

    lab.crash_at("after_intent", "book")
    with pytest.raises(InvalidAction, match="has not committed"):
        lab.start(book.s()).resolve("book", "book", happened=True, value=1)
    lab.run.skip("book", value=1)
    with engines[1].connect() as connection:
        assert connection.exec_driver_sql("SELECT digest FROM ckpt_atomic_records").all() == [("tombstone",)]


def test_a_caught_timeout_cannot_be_made_good_in_a_block(lab, make_books):
    books = make_books("sqlite")

    @lab.task
    def pay(self):
        with suppress(ZeroDivisionError):
            self.ckpt.effect("transfer", lambda key: 1 / 0)
        self.ckpt.atomic("credit", post, ("a",), using=books.engine)

    assert (lab.start(pay.s()).state, books.entries()) == ("PARKED", [])

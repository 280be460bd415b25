"""`ckpt_databases`, as atomic blocks and operators use it."""

import gc

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import sessionmaker

from celery_ckpt import InvalidAction, InvalidSetting, RunParked
from tests.support.money_tasks import journals

engine = None  # what the dotted paths lead to


def post(connection, entry):
    connection.execute(journals.insert().values({next(iter(journals.c)): entry}))
    return entry


def cut_short(lab, using):
    """Leave a run whose block has committed, and that has parked before it could record that."""
    task = lab.task(lambda task: task.ckpt.atomic("post", post, ["a"], using=using), name="post", ckpt_on_crash="park")
    lab.crash_at("after_work", "post")
    with pytest.raises(RunParked):
        lab.start(task.s()).get()


@pytest.mark.parametrize("form", ["engine", "sessionmaker", f"{__name__}:engine", f"{__name__}.engine"])
@pytest.mark.parametrize("by_name", [True, False])
def test_a_named_database_is_reached_with_no_search(lab, books, monkeypatch, caplog, form, by_name):
    monkeypatch.setattr(f"{__name__}.engine", books.engine)
    given = {"engine": books.engine, "sessionmaker": sessionmaker(books.engine)}.get(form, form)
    lab.app.conf.ckpt_databases = {"books": given}
    monkeypatch.setattr(gc, "get_objects", lambda: pytest.fail("the heap was searched"))
    cut_short(lab, "books" if by_name else books.engine)
    with pytest.raises(InvalidAction, match="has committed"):
        lab.run.skip("post", value=None)
    lab.run.rerun("post")
    assert (lab.run.get(), books.entries()) == ("a", ["a"])
    assert lab.cli("prune", "--state", "SUCCESS", "--older-than", 0, "--yes", "--json")["pruned"] == ["run"]
    with books.engine.connect() as connection:
        assert connection.scalar(sa.text("SELECT count(*) FROM ckpt_atomic_records")) == 0
    assert "ckpt_databases" not in caplog.text


def test_ckpt_atomic_takes_a_name_in_a_link_and_in_a_call(lab, books):
    task = lab.task(lambda task, entry: post(task.ckpt.connection, entry), name="post", ckpt_atomic="books")
    assert (lab.start(task.s("a")).get(), task("b"), books.entries()) == ("a", "b", ["a", "b"])


def test_with_no_name_the_heap_is_searched_and_a_warning_names_the_setting(lab, books, caplog):
    lab.app.conf.ckpt_databases = None
    cut_short(lab, books.engine)
    for _ in range(2):
        with pytest.raises(InvalidAction, match="has committed"):
            lab.run.skip("post", value=None)
    assert caplog.text.count("Name that engine in ckpt_databases") == 1


@pytest.mark.parametrize("books", ["postgres"], indirect=True)
def test_a_block_on_a_tenants_schema_is_not_looked_for_in_the_named_one_alone(lab, books):
    with books.engine.begin() as connection:
        connection.exec_driver_sql("CREATE SCHEMA one; CREATE SCHEMA two")
    one, two = (books.engine.execution_options(schema_translate_map={None: name}) for name in ("one", "two"))
    journals.create(two)
    lab.app.conf.ckpt_databases = {"books": one}
    lab.engine.databases.open("books").prepare(eager=True)
    cut_short(lab, two)
    with pytest.raises(InvalidAction, match="has committed"):
        lab.run.skip("post", value=None)


def test_an_action_is_refused_where_the_name_is_not_set(lab, books):
    cut_short(lab, "books")
    lab.app.conf.ckpt_databases = {"book": books.engine}
    with pytest.raises(InvalidAction, match="ckpt_databases has no database 'books'"):
        lab.run.skip("post", value=None)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"books": "postgresql://ann:secret@host/shop"}, "not a URL"),
        ({"books": "no.such:engine"}, "No module named"),
        ({"books": "os:engine"}, "no attribute"),
        ({"books": "default"}, "no Django alias"),
        ({"books": 7}, "not int"),
        (["books"], "dictionary"),
    ],
    ids=range(6),
)
def test_a_bad_value_is_named(lab, given, cause):
    lab.app.conf.ckpt_databases = given
    with pytest.raises(InvalidSetting, match=f"ckpt_databases.*{cause}") as raised:
        lab.engine.databases.pending_tables()
    assert "secret" not in str(raised.value)
    lab.app.conf.ckpt_databases = None


def test_a_bad_value_stops_a_worker_from_starting(site):
    ended = site.command("worker", "-P", "solo", ckpt_databases={"books": "no.such:engine"})
    assert (ended.returncode, "'books' in ckpt_databases" in ended.errors) == (1, True)

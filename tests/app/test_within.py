"""`within=` on SQLAlchemy, in one process. A relay's sweep stands for a worker."""

import asyncio
import threading
import zlib
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from unittest import mock

import celery
import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from celery_ckpt import (
    CheckpointTask,
    InvalidChain,
    InvalidSetting,
    Limit,
    Run,
    RunConflict,
    RunPruned,
    StoreUnavailable,
    atomic_table,
    chain,
    chord,
    group,
)
from celery_ckpt.engine import breaker, relay
from celery_ckpt.maintenance.relay import BATCH, Relay
from celery_ckpt.model.pending import PendingRun
from tests.app.conftest import on_each_database, pending
from tests.app.test_databases import post
from tests.support.kinds import on_each_store
from tests.support.waiting import TIMEOUT


@pytest.fixture
def send(lab, shop, books):
    lab.cli("db", "upgrade")
    return lambda within, name="a", **options: chain(shop.pay.s(name)).apply_async(
        **{"run_id": name, "within": within} | options
    )


@contextmanager
def dying_after_commit(books):
    with mock.patch.object(relay, "_after_commit"), books.engine.begin() as connection:
        yield connection


def sweep(lab):
    [table] = lab.engine.databases.pending_tables()
    worker = Relay(lab.engine, table)
    while worker.sweep():
        pass


@on_each_database
@pytest.mark.parametrize("kind", ["connection", "session", "scoped session", "session on a connection"])
def test_a_run_starts_at_once_if_its_part_of_the_transaction_commits(lab, shop, books, send, kind):
    with books.engine.connect() as connection:
        sessions = sessionmaker(connection if kind == "session on a connection" else books.engine)
        within = {"connection": connection, "scoped session": scoped_session(sessions)}.get(kind) or sessions()
        send(within, "rolled back")
        within.rollback()
        post(within, "order")
        with within.begin_nested():
            send(within, "released")
        with suppress(ZeroDivisionError), within.begin_nested():
            with within.begin_nested():
                send(within, "savepoint")
            raise ZeroDivisionError
        run = send(within, "committed")
        sweep(lab)
        assert (run.status, shop.log) == ("PENDING", [])
        within.commit()
        assert (shop.log, pending(books)) == (["pay released", "pay committed"], 0)
        within.close()
    sweep(lab)
    assert (len(shop.log), Run("savepoint", lab.app).status, run.get()) == (2, "PENDING", "committed")


@pytest.mark.parametrize("books", ["postgres"], indirect=True)
def test_a_commit_that_the_server_turns_into_a_rollback_starts_nothing(shop, books, send):
    with books.engine.begin() as connection:
        send(connection)
        with suppress(sa.exc.DBAPIError):
            connection.exec_driver_sql("SELECT 1 / 0")
    assert shop.log == []


@pytest.mark.parametrize("books", ["mariadb"], indirect=True)
def test_an_engine_that_reads_uncommitted_rows_starts_none(lab, shop, books, send):
    dirty = sa.create_engine(books.url, isolation_level="READ UNCOMMITTED", pool_size=1, max_overflow=0, pool_timeout=1)
    lab.app.conf.ckpt_databases = {"books": dirty}
    with dirty.connect() as connection:
        assert send(connection).status == "PENDING"
        connection.commit()
    assert shop.log == ["pay a"]


@on_each_database
def test_the_table_is_made_outside_the_callers_transaction(lab, shop, books):
    statements = []
    with books.engine.connect() as connection:
        sa.event.listen(connection, "before_cursor_execute", lambda *call: statements.append(call[2].split()[0]))
        connection.exec_driver_sql("SELECT * FROM journals").all()
        shop.pay.apply_async(["a"], within=connection)
        connection.commit()
    assert (statements, shop.log) == (["SELECT", "INSERT"], ["pay a"])


def test_a_table_that_cannot_be_made_is_named(lab, shop, books):
    lab.app.conf.ckpt_databases = {"books": sa.create_engine(books.url, connect_args={"timeout": 0})}
    with books.engine.connect() as connection:
        post(connection, "order")
        with pytest.raises(InvalidSetting, match=r"locked.*ckpt db upgrade"):
            shop.pay.apply_async(["a"], within=connection)
        connection.commit()
        lab.app.conf.ckpt_auto_migrate = False
        with pytest.raises(InvalidSetting, match="no table ckpt_pending_runs"):
            shop.pay.apply_async(["a"], within=connection)
    sweep(lab)
    assert sa.inspect(books.engine).get_table_names() == ["journals"]


@pytest.mark.parametrize("books", ["postgres"], indirect=True)
def test_a_tenants_connection_writes_where_workers_look(lab, shop, books, send):
    with books.engine.begin() as connection:
        connection.exec_driver_sql(
            "CREATE SCHEMA tenant; CREATE TABLE tenant.ckpt_pending_runs (LIKE ckpt_pending_runs)"
        )
    with dying_after_commit(books) as connection:
        connection.exec_driver_sql("SET LOCAL search_path = tenant")
        send(connection.execution_options(schema_translate_map={None: "tenant"}))
    sweep(lab)
    assert shop.log == ["pay a"]


@on_each_store
def test_from_the_commit_on_every_way_of_reading_finds_the_run(lab, shop, books, send):
    ways = [Run.get, Run.ready, Run.history, Run.progress, Run.status, Run.resume, lambda run: run.result_of("pay")]
    ways += [lambda run: run.children, lambda run: lab.cli("show", run.id)]
    for number, read in enumerate(ways):
        with dying_after_commit(books) as connection:
            send(connection, str(number))
        read(Run(str(number), lab.app))
        assert len(shop.log) == number + 1
    sweep(lab)
    assert (len(shop.log), pending(books)) == (len(ways), 0)


def test_a_pending_run_is_the_run_that_sending_would_store(lab, shop, books, send):
    lab.app.conf.ckpt_encryption_keys = b"k" * 32
    child = chain(shop.approve.s("secret"), run_id="child")
    members = group(shop.post.s("a").set(ckpt_name="base64", queue="slow"), child).set(
        ckpt_concurrency=1, ckpt_tolerate=1
    )
    canvas = chord(members, shop.report.s()).on_error(shop.errback.s("run"))
    options = {"tags": {"a": "\0"}, "exclusive": "x", "undo_on_failure": True, "retention": 9, "task_id": "id"}
    written, encode = [], PendingRun.encode
    noting = mock.patch.object(PendingRun, "encode", lambda run: written.append(run) or encode(run))
    with noting, books.engine.begin() as connection:
        canvas.apply_async(within=connection, deadline=60, on_deadline="cancel", **options)
    assert PendingRun.decode(encode(written[0])).submission.options == written[0].submission.options
    assert PendingRun.decode(encode(written[0])).submission.plan.links == written[0].submission.plan.links
    assert b"secret" not in zlib.decompress(encode(written[0]))
    Run("child", lab.app).signal("approval", True, subject="secret")
    assert Run(written[0].submission.run_id, lab.app).get() == ["a", "secret"]


@on_each_store
def test_a_row_that_outlives_its_work_does_nothing_more(lab, shop, books, send):
    shop.closed.add("failed")
    with dying_after_commit(books) as connection:
        failed, pruned = send(connection, "failed"), send(connection, "pruned", run_id=None, retention=0)
        named = send(connection, "named and pruned", retention=0)
        replanned = chain(shop.approve.s("a"), shop.fetch.s()).apply_async(run_id="replanned", within=connection)
    assert (failed.state, pruned.state, named.state) == ("FAILURE", "SUCCESS", "SUCCESS")
    replanned.replan(chain(shop.approve.s("a"), shop.report.s()))
    lab.cli("prune")
    before = list(shop.log)
    sweep(lab)
    assert (shop.log, pending(books), failed.status().links[0].attempts) == (before, 0, 1)


def test_sending_a_failed_runs_id_resumes_it_once_for_each_commit(lab, shop, books, send):
    shop.closed.add("a")
    for options, attempts in (({}, 1), ({}, 2), ({"resume": False}, 2)):
        with dying_after_commit(books) as connection:
            run = send(connection, **options)
        [row] = relay.rows_of(lab.engine, lab.engine.databases.pending_tables()[0], "a")
        sweep(lab)
        relay.relay(lab.engine, row)
        assert run.status().links[0].attempts == attempts


def test_a_taken_id_is_refused_while_the_caller_can_roll_back(lab, shop, books, send):
    lab.start(shop.pay.s("other"), run_id="a")
    lab.start(shop.pay.s("b"), run_id="b", retention=0)
    lab.cli("prune")
    with books.engine.begin() as connection:
        with pytest.raises(RunConflict):
            send(connection, "a")
        with pytest.raises(RunPruned):
            send(connection, "b")
    assert pending(books) == 0


def test_rows_that_cannot_start_are_kept_and_reported_and_hold_up_no_other(lab, shop, books, send, caplog):
    with dying_after_commit(books) as connection:
        for number in range(BATCH + 1):
            send(connection, f"damaged {number}")
        connection.exec_driver_sql("UPDATE ckpt_pending_runs SET data = x'00'")
        send(connection, "first", run_id="a"), send(connection, "second", run_id="a"), send(connection, "b")
    sweep(lab)
    assert (shop.log, pending(books)) == (["pay first", "pay b"], BATCH + 2)
    assert "This id is taken by a different run" in caplog.text
    problems = lab.cli("check", "--json", code=1)["problems"]
    assert [problem["run"] for problem in problems] == [None] * (BATCH + 1) + ["a"]
    lab.cli("prune", "--state", "SUCCESS", "--older-than", 0, "--yes")
    sweep(lab)
    assert (pending(books), lab.cli("check", "--json", code=1)["problems"][-1]["run"]) == (BATCH + 2, "a")
    with books.engine.begin() as connection:
        connection.exec_driver_sql(problems[-1]["message"].partition("run there: ")[2])
    assert pending(books) == BATCH + 1


@pytest.mark.parametrize("books", ["postgres"], indirect=True)
def test_rows_that_cannot_be_deleted_hold_up_no_other_and_the_connection_is_replaced(lab, shop, books, send):
    with dying_after_commit(books) as connection:
        for number in range(BATCH + 1):
            send(connection, str(number))
    [table] = lab.engine.databases.pending_tables()
    table._run(lambda connection: connection.exec_driver_sql("SET default_transaction_read_only = on"))
    worker = Relay(lab.engine, table)
    with pytest.raises(StoreUnavailable, match="read-only"):
        worker.sweep()
    worker.sweep()
    assert (len(shop.log), pending(books)) == (BATCH + 1, BATCH)
    sweep(lab)
    assert (len(shop.log), pending(books)) == (BATCH + 1, 0)


def test_a_run_that_a_restored_store_has_lost_does_not_pay_again(lab, shop, books, send):
    with dying_after_commit(books) as connection:
        run = send(connection)
    assert run.get() == "a"
    lab.engine.store.erase("a")
    lab.cli("db", "restored")
    sweep(lab)
    assert (run.state, shop.log) == ("PARKED", ["pay a"])


def test_another_namespace_leaves_the_row(lab, shop, books, send):
    with dying_after_commit(books) as connection:
        send(connection)
    lab.app.conf.ckpt_namespace = "DEFAULT"
    sweep(lab)
    assert (shop.log, pending(books)) == ([], 1)


@pytest.mark.parametrize("point", ["in_transaction", "after_work", "after_record"])
def test_a_block_sends_once_whenever_it_crashes(lab, shop, books, send, point):
    def order(connection):
        return post(connection, "order") and send(connection, run_id=None).id

    task = lab.task(lambda task: task.ckpt.atomic("order", order, using="books"), name="order")
    lab.crash_at(point, "order")
    run = lab.start(task.s())
    run.rewind("order")
    assert (shop.log, books.entries(), Run(run.get(), lab.app).status().parent_run) == (["pay a"], ["order"], "run")


def test_a_body_that_retries_sends_once_whether_or_not_it_rolled_back(lab, shop, books, send):
    @lab.task
    def order(task):
        with books.engine.connect() as connection:
            send(connection, run_id=None)
            (connection.commit if task.request.retries else connection.rollback)()
        if task.request.retries < 2:
            raise task.retry()

    lab.start(order.s()).get()
    assert shop.log == ["pay a"]


def test_a_body_that_tries_its_transaction_again_needs_a_run_id(lab, shop, books, send):
    @lab.task
    def order(task, run_id):
        for is_deadlocked in (run_id not in tried, False):
            tried.add(run_id)
            with books.engine.connect() as connection:
                send(connection, str(run_id), run_id=run_id)
                if not is_deadlocked:
                    connection.commit()
                    break
        task.ckpt.wait_for("go")

    tried = set()
    for run_id in ("a", None):
        run = lab.start(order.s(run_id), run_id=f"order {run_id}")
        if run_id is None:
            assert "Give it a run_id" in str(run.result)
            run.resume()
        run.signal("go")
        run.get()
    assert shop.log == ["pay a", "pay None"]


def test_an_override_is_called_once_and_only_after_the_commit(lab, shop, books, send):
    class Audited(CheckpointTask):
        ckpt_call_apply_async = True

        def apply_async(self, args=None, kwargs=None, **options):
            shop.log.append("audited")
            return super().apply_async(args, kwargs, **options)

    audited = lab.task(lambda task: "done", name="audited", base=Audited, ckpt_limits=[Limit(concurrency=1)])
    with books.engine.begin() as connection:
        run = audited.apply_async(within=connection)
        assert shop.log == []
    assert (run.get(), shop.log) == ("done", ["audited"])


def test_a_store_that_hangs_is_waited_for_once_however_many_runs_are_sent(lab, shop, books, send, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)

    def hang(*_, **__):
        clock.now += 10
        raise StoreUnavailable("It did not answer.")

    with monkeypatch.context() as patch:
        patch.setattr(breaker, "time", clock)
        for method in ("now", "read_run"):
            patch.setattr(lab.engine.store.backend, method, hang)
        with books.engine.begin() as connection:
            for name in "abc":
                send(connection, name)
    sweep(lab)
    assert (clock.now, shop.names("pay")) == (10, "abc")


def test_what_is_no_run_refuses_it(lab, shop):
    lab.app.conf.task_always_eager = False
    plain = lab.task(lambda task: None, name="plain", base=celery.Task)
    for refused in (
        lambda: plain.apply_async(within="default"),
        lambda: lab.app.send_task("pay", ["a"], within="default"),
        lambda: lab.app.signature("elsewhere").apply_async(within="default"),
        lambda: shop.pay.starmap([["a"]]).apply_async(within="default"),
        lambda: shop.pay.chunks([["a"]], 1).apply_async(within="default"),
        lambda: (plain.si() | shop.pay.si("a")).apply_async(within="default"),
        lambda: celery.group(chain(shop.pay.si("a"))).apply_async(within="default"),
        lambda: celery.chain(plain.si(), chain(shop.pay.si("a")).set(within="default")).delay(),
    ):
        with pytest.raises(InvalidChain, match="`within`"):
            refused()


def test_an_asyncio_connection_that_begins_by_itself(lab, shop, books, send):
    engine = create_async_engine(books.url.replace("sqlite", "sqlite+aiosqlite", 1), poolclass=sa.NullPool)
    sa.event.listen(engine.sync_engine, "connect", lambda driver, _: setattr(driver, "isolation_level", None))
    sa.event.listen(engine.sync_engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))

    async def view():
        async with engine.begin() as connection:
            await connection.run_sync(send)
            assert shop.log == []

    asyncio.run(view())
    assert shop.log == ["pay a"]


def test_aget_finds_a_pending_run_and_a_slow_database_holds_up_no_other_waiter(lab, shop, books, send, monkeypatch):
    with dying_after_commit(books) as connection:
        slow = send(connection)
    asked, answered, rows_of = threading.Event(), threading.Event(), relay.rows_of
    monkeypatch.setattr(relay, "rows_of", lambda *given: asked.set() or (answered.wait(TIMEOUT) and rows_of(*given)))

    async def views():
        waiting = asyncio.create_task(slow.aget())
        await asyncio.to_thread(asked.wait, TIMEOUT)
        assert (await lab.start(shop.fetch.s("b")).aget(), waiting.done()) == ("b", False)
        answered.set()
        return await waiting

    assert asyncio.run(views()) == "a"


def test_the_store_may_be_the_same_sqlite_file(lab, shop, books, send):
    lab.app.conf.ckpt_store_url = books.url
    with books.engine.begin() as connection:
        post(connection, "order")
        send(connection)
    assert shop.log == ["pay a"]


def test_a_connection_with_no_transaction_sends_at_once(shop, books, send):
    with books.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        send(connection)
        assert shop.log == ["pay a"]


def test_in_the_sandbox_on_a_database_in_memory(lab, shop, ckpt_sandbox):
    engine, metadata = sa.create_engine("sqlite://", poolclass=sa.StaticPool), sa.MetaData()
    atomic_table(metadata)
    metadata.create_all(engine)
    lab.app.conf.ckpt_databases = {"books": engine}
    ckpt_sandbox.run(shop.fetch.s("a"))
    for name, end in (("no", Session.rollback), ("yes", Session.commit)):
        with Session(engine) as session:
            run = chain(shop.pay.s(name), within=session).clone().delay()
            assert run.status == "PENDING"
            end(session)
    assert (run.get(), shop.log) == ("yes", ["fetch a", "pay yes"])


def test_what_cannot_be_honoured_is_refused(lab, shop, books, send, tmp_path):
    link, unnamed = shop.pay.s("a"), sa.create_engine(f"sqlite:///{tmp_path / 'other.db'}")
    with books.engine.begin() as connection, unnamed.connect() as elsewhere:
        for refused, cause in (
            (lambda: send(connection, exclusive="x", if_busy="raise"), "if_busy"),
            (lambda: send(books.engine), "not Engine"),
            (lambda: send("books"), "Pass a session"),
            (lambda: send("default"), "ckpt_databases"),
            (lambda: send(elsewhere), "ckpt_databases"),
            (lambda: send(Session()), "binds"),
            (lambda: chain(link.clone().set(within="default")).delay(), "whole run"),
            (lambda: chain(chain(link, run_id="child", within=connection)).delay(), "outermost"),
            (lambda: chain(link).apply_async_on_commit(within=connection), "Pass it to apply_async"),
        ):
            with pytest.raises((InvalidChain, InvalidSetting), match=cause):
                refused()
    assert (pending(books), shop.log) == (0, [])

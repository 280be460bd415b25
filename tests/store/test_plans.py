"""What a database reads for sweeps, heartbeats and metrics does not grow with the runs that have finished."""

from itertools import count

import pytest
import sqlalchemy as sa

from celery_ckpt.store.sql import tables
from tests.store.driving import LONG, beat, create, mark_sent, run_link

pytestmark = pytest.mark.parametrize("store_conf", ["sqlite", "postgres", "mariadb", "mysql"], indirect=True)
DOUBLINGS = 12


def fill(store):
    """Finish one run, double the store's runs and links again and again, and give the planner its statistics."""
    create(store, graph={"a": ""})
    store.backend.add_lanes(["lane"])
    mark_sent(store, "a")
    run_link(store, "a")
    runs, links = tables.runs, tables.links
    with store.backend.database.transaction("write") as connection:
        for offset in (2**power for power in range(DOUBLINGS)):
            for table, own in [
                (runs, {"pk": runs.c.pk + offset, "id": sa.cast(runs.c.pk + offset, sa.String(10))}),
                (links, {"pk": links.c.pk + offset, "run_pk": links.c.run_pk + offset}),
            ]:
                copies = sa.select(*(own.get(column.name, column) for column in table.c))
                connection.execute(table.insert().from_select(list(table.c), copies))
    with store.backend.database.transaction("write") as connection:
        is_mysql = connection.dialect.name in ("mysql", "mariadb")
        connection.exec_driver_sql("ANALYZE TABLE ckpt_runs, ckpt_links" if is_mysql else "ANALYZE")


def work_so_far(connection):
    """A function that gives the rows that the connection has read, or on SQLite its instructions."""
    if connection.dialect.name == "sqlite":
        steps = count()
        connection.connection.set_progress_handler(lambda: next(steps) < 0, 1)
        return lambda: next(steps)
    query = (
        "SELECT relname, seq_tup_read + coalesce(idx_tup_fetch, 0) FROM pg_stat_xact_user_tables"
        if connection.dialect.name == "postgresql"
        else "SHOW SESSION STATUS LIKE 'Handler_read%'"
    )
    return lambda: sum(int(number) for _, number in connection.execute(sa.text(query)))


def test_background_work_reads_no_finished_runs(store):
    fill(store)
    backend, queries = store.backend, []

    @sa.event.listens_for(backend.database.engine, "before_cursor_execute")
    def note(connection, cursor, statement, parameters, context, executemany):
        if statement.startswith("SELECT") and "FROM ckpt_" in statement:
            queries.append((statement, parameters))

    found = [
        backend.overdue_lanes(),
        backend.overdue("lane", None, 50, ()),
        backend.expired("lease_until", 50, ()),
        backend.expired("send_at", 50, ()),
        backend.with_notices(50, ()),
        backend.shelved("run", LONG, 50, ()),
    ]
    assert not any(found)
    assert len(queries) >= len(found)
    beat(store)
    backend.counts()
    backend.compact()

    with backend.database.transaction("write") as connection:
        work = work_so_far(connection)
        for statement, parameters in list(queries):
            before = work()
            connection.exec_driver_sql(statement, parameters).all()
            assert work() - before < 2**DOUBLINGS / 10, statement

"""Does to one run what a careless person at the database's prompt would."""

from contextlib import contextmanager

import sqlalchemy as sa

from celery_ckpt.store.redis.backend import RedisBackend
from celery_ckpt.store.sql import tables


def _rows_of(store, run_id):
    runs = tables.runs
    is_it = (runs.c.id == run_id) & (runs.c.namespace == store.backend._namespace)
    return {runs: is_it, tables.links: tables.links.c.run_pk == sa.select(runs.c.pk).where(is_it).scalar_subquery()}


def damage(store, run_id, link=None):
    """Leaves JSON of the wrong shape in a run's record, or in one link's. Returns a function that repairs it."""
    backend = store.backend
    if isinstance(backend, RedisBackend):
        key, field = backend.keys.run(run_id), f"link:{link}" if link else "run"

        def swap(value):
            with backend.server.client() as client:
                before = client.hget(key, field)
                client.hset(key, field, value)
                return before

        sound = swap("[5]" if link else '{"continuations":5,"notices":5}')
        return lambda: swap(sound)

    table, column = (tables.links, "successors") if link else (tables.runs, "notices")
    where = _rows_of(store, run_id)[table] & (table.c.name == link if link else sa.true())

    def swap(value):
        with backend.database.transaction("write") as connection:
            before = connection.scalar(sa.select(table.c[column]).where(where))
            connection.execute(table.update().where(where).values({column: value}))
            return before

    sound = swap(5)
    return lambda: swap(sound)


@contextmanager
def refused(store, run_id):
    """Has a trigger on PostgreSQL reject every change to a run's links."""
    with store.backend.database.transaction("write") as admin:
        key = admin.scalar(sa.select(tables.runs.c.pk).where(_rows_of(store, run_id)[tables.runs]))
        admin.exec_driver_sql("CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''held''; END'")
        when = f"FOR EACH ROW WHEN (old.run_pk = {key})"
        admin.exec_driver_sql(f"CREATE TRIGGER hold BEFORE UPDATE ON ckpt_links {when} EXECUTE FUNCTION hold()")
    try:
        yield
    finally:
        with store.backend.database.transaction("write") as admin:
            admin.exec_driver_sql("DROP FUNCTION hold CASCADE")


@contextmanager
def locked(store, run_id, *, links=True):
    """Holds a run's rows in an open transaction."""
    with store.backend.database.engine.connect() as prompt:
        prompt.exec_driver_sql("BEGIN")
        for table, where in _rows_of(store, run_id).items():
            if links or table is tables.runs:
                # By key, since MySQL locks every row that it looks at.
                keys = prompt.scalars(sa.select(table.c.pk).where(where)).all()
                assert all(prompt.scalar(sa.select(table.c.pk).filter_by(pk=key).with_for_update()) for key in keys)
        try:
            yield
        finally:
            prompt.exec_driver_sql("ROLLBACK")

"""A send from a thread that holds the write lock of the store's SQLite file."""

import pytest
import sqlalchemy as sa

from celery_ckpt import StoreUnavailable, chain


def test_it_is_told_what_to_use_and_works_once_it_has_committed(local, tmp_path):
    steps = chain(local.tasks.count.s(0))
    run = steps.delay()
    same, other = (sa.create_engine(f"sqlite:///{tmp_path / name}") for name in ("ckpt.db", "other.db"))
    for engine in (other, same):
        with engine.begin() as connection:
            connection.exec_driver_sql("create table orders (id integer)")
            connection.exec_driver_sql("insert into orders values (1)")
            if engine is other:
                steps.delay()
                continue
            for write in (steps.delay, run.cancel):
                with pytest.raises(StoreUnavailable, match="apply_async_on_commit"):
                    write()
    with same.begin() as connection:
        connection.exec_driver_sql("select * from orders").all()
        steps.delay()
    assert len(local.store.runs(None, 9)) == 3
    same.dispose(), other.dispose()

"""An app whose orders start runs, on SQLAlchemy or, if the environment has its settings, on Django."""

import json
import os
from contextlib import contextmanager
from contextvars import ContextVar

import sqlalchemy as sa
from celery import Celery, signals
from sqlalchemy.orm import Session

from celery_ckpt import CheckpointTask
from tests.support.destination import Destination

ON_DJANGO = "DJANGO_SETTINGS_MODULE" in os.environ
app = Celery("shop")
app.conf.update(json.loads(os.environ["TEST_CONF"]))
app.conf.ckpt_databases = {"books": "default" if ON_DJANGO else f"{__name__}:engine"}
engine = sa.create_engine(os.environ["TEST_BOOKS"], poolclass=sa.NullPool)
out = Destination(os.environ["TEST_FOLDER"])
tenant = ContextVar("tenant", default=None)


@signals.before_task_publish.connect
def add_tenant(headers, **_):
    headers["tenant"] = tenant.get()


@app.task(base=CheckpointTask, bind=True)
def ship(self, order):
    out.record("shipped", order=order, tenant=self.request.get("tenant"))


@contextmanager
def transaction(outer=None):
    """A transaction, or a savepoint in `outer`. It gives what to send `within`."""
    if ON_DJANGO:
        from django.db.transaction import atomic

        with atomic():
            yield "default"
    elif outer:
        with outer.begin_nested():
            yield outer
    else:
        with Session(engine) as session, session.begin():
            yield session


def place_order(within, order):
    statement = f"INSERT INTO journals VALUES ('{order}')"
    if ON_DJANGO:
        from django.db import connection

        connection.cursor().execute(statement)
    else:
        within.execute(sa.text(statement))
    tenant.set(f"of {order}")
    return ship.apply_async([order], run_id=order, within=within, deadline=3600)

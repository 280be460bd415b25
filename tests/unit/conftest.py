from types import SimpleNamespace

import pytest

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.engine.core import decode_arguments
from celery_ckpt.model.commands import Inputs
from tests.support.destination import Destination
from tests.support.tasks import make_app


@pytest.fixture
def local(tmp_path):
    """An app with a real store, and a broker in memory that no worker reads."""
    out = Destination(tmp_path)
    app, tasks = make_app({"broker_url": "memory://", "ckpt_store_url": f"sqlite:///{tmp_path / 'ckpt.db'}"}, out)
    engine = engine_of(app)

    def stored(run):
        """Each link's name, arguments and keyword arguments."""
        names = [link.name for link in run.status().links]
        calls = engine.store.values(run.id, "call", names)
        return [(name, *decode_arguments(engine.codec, Inputs(calls[name], ()))) for name in names]

    yield SimpleNamespace(app=app, tasks=tasks, out=out, engine=engine, store=engine.store, stored=stored)
    engine.store.close()
    app.close()

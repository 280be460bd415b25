import uuid

import pytest

from celery_ckpt.settings import Settings, validate
from celery_ckpt.store.factory import open_store
from tests.support.kinds import SQL_STORES, STORES


@pytest.fixture(scope="session")
def databases():
    return {}


@pytest.fixture(params=STORES)
def store_conf(request, new_store, databases):
    kind = request.param
    if "conformance" not in request.path.name or kind == "sqlite" or kind not in SQL_STORES:
        return new_store(kind)
    # A namespace is as good as a database to these tests, and takes no time to make.
    if kind not in databases:
        databases[kind] = new_store(kind)
    return databases[kind] | {"ckpt_namespace": uuid.uuid4().hex}


@pytest.fixture
def make_store(request, store_conf):
    """Opens the test's one store again, as another process would."""

    def make(**conf):
        store = open_store(validate(Settings, store_conf | conf, "the test"))
        request.addfinalizer(store.close)
        return store

    return make


@pytest.fixture
def store(make_store):
    return make_store()

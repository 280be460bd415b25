import pytest

from celery_ckpt.settings import Settings, validated
from celery_ckpt.store.opening import open_store
from tests.support.kinds import STORES


@pytest.fixture(params=STORES)
def store_conf(request, new_store):
    return new_store(request.param)


@pytest.fixture
def make_store(request, store_conf):
    """Opens the test's one store again, as another process would."""

    def make(**conf):
        store = open_store(validated(Settings, store_conf | conf, "the test"))
        request.addfinalizer(store.close)
        return store

    return make


@pytest.fixture
def store(make_store):
    return make_store()

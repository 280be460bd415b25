import pytest

from celery_ckpt.settings import Settings
from celery_ckpt.store.opening import open_store


@pytest.fixture
def make_store(request, store_url):
    """Opens the test's one store again, as another process would."""

    def make(**settings):
        store = open_store(Settings(store_url=store_url, **settings))
        request.addfinalizer(store.close)
        return store

    return make


@pytest.fixture
def store(make_store):
    return make_store()

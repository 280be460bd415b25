import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import servers
from tests.support.site import Site

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Celery lets these override an app's settings, which would send the tests to someone's real broker.
for _name in [name for name in os.environ if name.startswith("CELERY_")]:
    del os.environ[_name]


@pytest.fixture(scope="session")
def postgres():
    with servers.Postgres() as server:
        yield server


@pytest.fixture
def store_url_of(request, tmp_path):
    """Makes an empty store of the given kind."""

    def make(kind):
        if kind == "sqlite":
            return f"sqlite:///{tmp_path / 'ckpt.db'}"
        return request.getfixturevalue(kind).new_database()

    return make


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, store_url_of):
    return store_url_of(request.param)


@pytest.fixture
def make_site(request, tmp_path, store_url_of):
    """Makes an app with a store, a Redis broker and result backend, and no worker yet."""

    def make(store="sqlite", **conf):
        broker = servers.Redis()
        request.addfinalizer(broker.close)
        broker.start()
        site = Site(tmp_path, broker, {"ckpt_store_url": store_url_of(store), **conf})
        request.addfinalizer(site.close)
        return site

    return make


@pytest.fixture
def site(make_site):
    return make_site()

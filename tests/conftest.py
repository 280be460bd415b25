import gc
import os
import re
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from tests.support.bank import Bank
from tests.support.books import Books
from tests.support.lab import Lab
from tests.support.proxy import Proxy
from tests.support.selection import is_edge, is_wanted, on_other_stores
from tests.support.servers import rabbitmq, redis, sql
from tests.support.servers.aws import Aws
from tests.support.site import NO_RESENDS, Site

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Celery lets these override an app's settings, which would send the tests to someone's real broker.
for _name in [name for name in os.environ if name.startswith("CELERY_")]:
    del os.environ[_name]

# Tests kill processes, not the machine, so their servers need not wait for a disk.
if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 4 << 30:
    tempfile.tempdir = "/dev/shm"

SERVERS = {
    "postgres": sql.Postgres,
    "mariadb": sql.MariaDb,
    "mysql": sql.MySql,
    "redis": redis.DurableRedis,
    "redis-tls": redis.TlsRedis,
    "redis-sentinel": redis.Replicated,
    "redis-cluster": redis.Cluster,
    "rabbitmq": rabbitmq.RabbitMq,
    "aws": Aws,
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    wanted, unwanted = [], []
    left = set()
    for fixture, played in (("make_site", 1), ("lab", 2)):
        ids = (item.nodeid for item in items if fixture in item.fixturenames and is_wanted(item.nodeid))
        left |= on_other_stores(ids, played)
    for item in items:
        (wanted if is_wanted(item.nodeid) and item.nodeid not in left else unwanted).append(item)
    config.hook.pytest_deselected(items=unwanted)
    items[:] = wanted
    for item in items:
        if is_edge(item.nodeid):
            item.add_marker("edge")


def pytest_collection_finish():
    gc.freeze()  # everything has been imported, and need not be scanned again
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def shared_server(request):
    """Starts a server on first use. A test that stops one starts it again before it ends."""
    started = {}

    def get(kind):
        if kind not in started:
            server = sql.PgBouncer(get("postgres")) if kind == "pgbouncer" else SERVERS[kind]()
            started[kind] = server.__enter__()
            request.addfinalizer(server.close)
        return started[kind]

    return get


@pytest.fixture
def own(request):
    """Starts a server for this test alone."""

    def start(server):
        request.addfinalizer(server.close)
        server.start()
        return server

    return start


@pytest.fixture
def aws(shared_server, monkeypatch):
    server = shared_server("aws")
    server.point_clients_here(monkeypatch)
    return server


@pytest.fixture
def new_store(shared_server, tmp_path):
    """The settings of an empty store of the given kind."""

    def make(kind):
        if kind == "sqlite":
            return {"ckpt_store_url": f"sqlite:///{tmp_path / 'ckpt.db'}"}
        if kind == "pgbouncer-psycopg2":
            return shared_server("pgbouncer").new_store("psycopg2")
        return shared_server(kind).new_store()

    return make


@pytest.fixture
def make_site(request, tmp_path_factory, new_store, shared_server, own):
    """Makes an app with a store and a broker, and no worker yet. A Redis broker is the result backend too."""

    def make(store="sqlite", broker="redis", *, fuse=False, **conf):
        if request.node.get_closest_marker("no_resends"):
            conf |= NO_RESENDS
        if broker == "redis":
            server = own(redis.Redis())
            brokering = server.conf()
        elif broker == "sqs":
            server = request.getfixturevalue("aws")
            brokering = server.conf()
        else:
            server = shared_server("rabbitmq")
            brokering = server.conf(queue_type=broker)
        site = Site(
            tmp_path_factory.mktemp("site"), server, {**brokering, **(new_store(store) if store else {}), **conf}
        )
        site.fuse = fuse
        request.addfinalizer(site.close)
        return site

    return make


@pytest.fixture
def site(make_site):
    return make_site()


@pytest.fixture
def proxy_for(request):
    def make(site):
        proxy = Proxy(site.conf["ckpt_store_url"])
        request.addfinalizer(proxy.close)
        return proxy

    return make


@pytest.fixture
def lab(request, new_store):
    """On SQLite, unless the test is marked with `on_each_store`."""
    made = Lab(new_store(getattr(request, "param", "sqlite")))
    yield made
    made.close()


@pytest.fixture
def make_books(request, new_store, tmp_path):
    def make(kind):
        url = f"sqlite:///{tmp_path / 'books.db'}" if kind == "sqlite" else new_store(kind)["ckpt_store_url"]
        books = Books(re.sub("^mysql:", "mysql+pymysql:", url))
        request.addfinalizer(books.engine.dispose)
        return books

    return make


@pytest.fixture
def make_bank(request):
    def make(*, honours_keys=False):
        bank = Bank(honours_keys=honours_keys)
        request.addfinalizer(bank.close)
        return bank

    return make
